"""The one value from which a service is made."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs

from openllm import store
from openllm.backends import default_backend
from openllm.backends.gguf_choice import gguf_backend
from openllm.backends.gpu_support import usable_machine
from openllm.machine import devices
from openllm.settings import ModelSettings, ServerSettings
from openllm_core.auto import AutoConfig
from openllm_core.configuration import LLMConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.settings import Settings
from openllm_core.suggestions import did_you_mean

FORMAT_VERSION = 1


@attrs.frozen(repr=False)
class ServiceSettings:
    """The settings that were given, by name. The rest come from the environment of the process that serves."""

    groups: ClassVar[tuple[type[Settings], ...]] = (ModelSettings, EngineConfig, ServerSettings, GenerationConfig)
    given: Mapping[str, Any]

    @classmethod
    def of(cls, /, **settings: Any) -> Self:
        """Check any mix of model, engine, server and generation settings."""
        known = frozenset().union(*(group.keywords() for group in cls.groups))
        for name in settings.keys() - known:
            raise ValidationError(f"{name!r} is not a setting of the server.{did_you_mean(name, known)}", param=name)
        given: dict[str, Any] = {}
        for group in cls.groups:
            checked = group.checked(share_of(group, settings))
            group.from_env(**checked)  # A bad variable, or a contradiction, shows now and not in a worker.
            given |= checked
        return cls(given)

    @classmethod
    def from_json(cls, text: str) -> Self:
        stored = json.loads(text)
        if stored.get("version") != FORMAT_VERSION:
            message = f"These service settings have format {stored.get('version')}, and this OpenLLM reads"
            raise ValidationError(f"{message} {FORMAT_VERSION}: use the OpenLLM that wrote them.")
        return cls.of(**stored["settings"])

    def to_json(self) -> str:
        """Everything that was given, an `api_key` too."""
        return json.dumps({"version": FORMAT_VERSION, "settings": dict(self.given)})

    @property
    def family_config(self) -> LLMConfig:
        """What the model's name alone tells."""
        return AutoConfig.from_id(ModelSettings.from_env(**share_of(ModelSettings, self.given)).model_id)

    @property
    def server(self) -> ServerSettings:
        given, family = share_of(ServerSettings, self.given), self.family_config.family
        defaults = {"server_timeout": family.timeout, "workers_per_resource": family.workers_per_resource}
        return ServerSettings(**defaults | ServerSettings.read_environment(skip=frozenset(given)) | given)

    @property
    def engine(self) -> EngineConfig:
        return EngineConfig.from_env(**share_of(EngineConfig, self.given))

    def placements(self, machine: devices.Machine) -> list[devices.Placement]:
        """One for each worker."""
        server, engine = self.server, self.engine
        per_resource = server.workers_per_resource
        if per_resource == 1 and engine.tensor_parallel_size is not None:
            per_resource = 1 / (engine.tensor_parallel_size * engine.pipeline_parallel_size)
        elif per_resource == 1 and engine.pipeline_parallel_size > 1:
            per_resource = "conserved"
        return devices.assign(
            self.usable(machine),
            device=engine.device,
            num_workers=server.api_workers,
            workers_per_resource=per_resource,
        )

    def usable(self, machine: devices.Machine) -> devices.Machine:
        """Without the GPUs that the model's backend cannot use, so that no worker is counted for them."""
        model, engine = ModelSettings.from_env(**share_of(ModelSettings, self.given)), self.engine
        if engine.runner == "fused" and not devices.is_named(engine.device):
            return attrs.evolve(machine, gpus=())
        # The files may not be here yet, but by custom a repository of GGUF files says so in its name.
        model_id = AutoConfig.resolve_id(model.model_id)
        if store.names_gguf(model_id) or model_id.lower().endswith("gguf"):
            backend = model.backend or gguf_backend(None, engine, model.changed_fields())
            if backend == "pt" and not devices.is_named(engine.device):
                return attrs.evolve(machine, gpus=())
        else:
            backend = model.backend or default_backend(None, self.family_config.default_implementation())
        return usable_machine(backend, machine, engine.device)

    def llm_keywords(self, placement: devices.Placement) -> dict[str, Any]:
        """What to make the `LLM` with, in a process to which the placement has been applied."""
        keywords = {name: value for name, value in self.given.items() if name not in ServerSettings.keywords()}
        engine = self.engine
        keywords["threads"] = engine.threads or placement.num_threads
        if placement.gpus:
            # A backend that cannot use a GPU refuses one that was named, and otherwise takes the CPU.
            places = [str(place) for place in range(len(placement.gpus))]
            keywords["device"] = places if devices.is_named(engine.device) else "all"
            keywords["gpu_memory_utilization"] = engine.gpu_memory_utilization * placement.gpu_share
        return keywords


def share_of(group: type[Settings], values: Mapping[str, Any]) -> dict[str, Any]:
    keywords = group.keywords()
    return {name: value for name, value in values.items() if name in keywords}
