"""The one value from which the service of `openllm serve` is made."""

from typing import Any, ClassVar, Self

import attrs

from openllm.machine import devices
from openllm.server.addresses import is_loopback
from openllm.server.config import ServiceSettings, share_of
from openllm.settings import FOR_ONE_MODEL, CatalogSettings, ServerSettings
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.settings import Settings


@attrs.frozen(repr=False)
class ServeSettings(ServiceSettings):
    groups: ClassVar[tuple[type[Settings], ...]] = (CatalogSettings, EngineConfig, ServerSettings, GenerationConfig)

    @classmethod
    def of(cls, /, **settings: Any) -> Self:
        checked = super().of(**settings)
        server = checked.server
        for name in sorted(FOR_ONE_MODEL & (checked.given.keys() | ServerSettings.read_environment().keys())):
            message = f"{name} is a setting of `openllm start`, which serves one model: leave it out for `serve`."
            raise UnsupportedError(message, param=name)
        is_private = is_loopback(server.host) and not server.cors and not server.allowed_host
        if checked.catalog.allow_pull and not server.api_key and not is_private:
            raise ValidationError(
                "--allow-pull lets callers fill the disk and delete models, and --host, --allowed-host or --cors lets "
                "others call: set --api-key.",
                param="allow_pull",
            )
        return checked

    @property
    def catalog(self) -> CatalogSettings:
        return CatalogSettings.from_env(**share_of(CatalogSettings, self.given))

    @property
    def shared_keywords(self) -> dict[str, Any]:
        """What all models get, unless the file or their kind says otherwise."""
        engine = EngineConfig.read_environment() | share_of(EngineConfig, self.given)
        return engine | share_of(GenerationConfig, self.given)

    def placements(self, machine: devices.Machine) -> list[devices.Placement]:
        """One worker has the whole machine, since one budget and one team cannot span processes."""
        return [devices.Placement()]
