"""The routes that manage a server's models, which the public client leaves out."""

from collections.abc import Generator, Mapping
from typing import Any

from openllm_client import HTTPClient
from openllm_client.blocking import blocking_stream, finish
from openllm_core.exceptions import OpenLLMException

Model = Mapping[str, Any]
"""An item of /v1/models."""


class CatalogClient(HTTPClient):
    _events = blocking_stream(lambda twin, operation, body: twin._stream(operation, body))

    @property
    def has_key(self) -> bool:
        return self._options.api_key is not None

    def models(self, wanted: str, /, **types: type) -> list[Model]:
        """Other servers have this route too, so the caller gives the `types` of the fields that it needs."""
        match finish(self._twin._call("models")):
            case {"data": list(models)} if all(_has_fields(model, types) for model in models):
                return models
        raise OpenLLMException(f"{self.address} tells no {wanted}. Is it an OpenLLM server?")

    def own_models(self) -> list[Model]:
        """Each once, by its own name."""
        models = self.models("model's state", alias_of=object, parent=object)
        return [model for model in models if not (model["alias_of"] or model["parent"])]

    def unload(self, name: str) -> Model:
        model: Model = finish(self._twin._call("unload", {"model": name}))
        return model

    def pull(self, hub_id: str) -> Generator[Mapping[str, Any], None, None]:
        return self._events("pull", {"model": hub_id})


def _has_fields(model: object, types: Mapping[str, type]) -> bool:
    return isinstance(model, dict) and all(name in model and isinstance(model[name], types[name]) for name in types)
