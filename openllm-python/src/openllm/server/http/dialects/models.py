"""OpenAI's /v1/models, where each alias and adapter is listed as a model, and our routes that manage models."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field
from typing_extensions import TypedDict

from openllm.embedding import Kind
from openllm.server.catalog.catalog import Catalog
from openllm.server.catalog.offers import OfferedModel
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.body import Body
from openllm.server.http.route import GET, Route
from openllm.settings import read_duration
from openllm.store.progress import Progress
from openllm_core.exceptions import ValidationError


def _read_keep_alive(value: object) -> float:
    try:
        return read_duration(value)
    except ValueError:
        message = "keep_alive must be seconds, or a duration such as 30s, 5m or 1h30m."
        raise ValidationError(message, param="keep_alive") from None


KeepAlive = Annotated[float, BeforeValidator(_read_keep_alive, json_schema_input_type=float | str)]


class ModelPath(Body):
    model: str


class NamedModel(Body):
    model: Annotated[str, Field(min_length=1)]


class LoadRequest(NamedModel):
    keep_alive: KeepAlive | None = None
    """How long it may be idle. With a negative one, it stays until its room is needed."""


class ImageLimits(TypedDict):
    max_count: int
    """In one request, with those of earlier turns."""
    max_bytes: int
    """Of one request's image files together, and not of their base64."""
    max_pixels: int
    """Of each image."""


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int
    alias_of: str | None
    kind: Kind
    images: ImageLimits | None
    """Null for a model that takes none."""
    state: Literal["stored", "loading", "loaded"]
    size: int
    memory: int
    expires_at: int | None
    requests_running: int
    requests_waiting: int
    leaving: bool
    problem: str | None


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


class PullEvent(TypedDict):
    file: str
    completed: int
    total: int


class Deleted(TypedDict):
    id: str
    object: Literal["model"]
    deleted: bool


async def list_models(exchange: Exchange, body: None) -> ModelList:
    """The names that a request's `model` may have."""
    models = [status.model for status in await exchange.catalog.statuses()]
    named = [(model, name) for model in models for name in model.listed_names]
    return {"object": "list", "data": [_describe(exchange.catalog, model, name) for model, name in named]}


async def show_model(exchange: Exchange, body: ModelPath) -> Model:
    """One of those."""
    model, adapter, name = await exchange.catalog.find(body.model)
    return _describe(exchange.catalog, model, adapter or name)


async def load_model(exchange: Exchange, body: LoadRequest) -> Model:
    """Load a model now, so that its first request need not wait."""
    await exchange.use(body.model, None, keep_alive=body.keep_alive)
    return await show_model(exchange, ModelPath(model=body.model))


async def unload_model(exchange: Exchange, body: NamedModel) -> Model:
    """Let a model finish its requests, and unload it."""
    model = await exchange.catalog.unload(body.model)
    return _describe(exchange.catalog, model, model.name)


async def pull_model(exchange: Exchange, body: NamedModel) -> sse.Events:
    """Download a hub model into the store, and stream the progress. It needs --allow-pull."""
    return _pull_events(exchange.catalog.pull(body.model))


async def delete_model(exchange: Exchange, body: NamedModel) -> Deleted:
    """Delete a model from the store. It needs --allow-pull."""
    await exchange.catalog.delete(body.model)
    return {"id": body.model, "object": "model", "deleted": True}


async def _pull_events(steps: AsyncGenerator[Progress, None]) -> sse.Events:
    async with contextlib.aclosing(steps):
        async for progress in steps:
            yield sse.event(progress._asdict())
    yield sse.DONE


def _describe(catalog: Catalog, model: OfferedModel, name: str) -> Model:
    status, is_adapter = catalog.status_of(model), name in model.adapters
    caps = catalog.image_caps
    limits = ImageLimits(max_count=caps.max_count, max_bytes=caps.max_bytes, max_pixels=caps.max_pixels)
    return {
        "id": name,
        "object": "model",
        "created": int(model.created.timestamp()),
        "owned_by": "openllm",
        "parent": model.name if is_adapter else None,
        "max_model_len": catalog.context_length_of(model),
        "alias_of": None if is_adapter or name == model.name else model.name,
        "kind": model.kind,
        "images": limits if catalog.takes_images(model) else None,
        "state": status.state,
        "size": model.size,
        "memory": status.memory,
        "expires_at": int(status.expires_at.timestamp()) if status.expires_at else None,
        "requests_running": status.num_running,
        "requests_waiting": status.num_waiting,
        "leaving": status.is_leaving,
        "problem": status.problem,
    }


ROUTES = (
    Route("/v1/models", list_models, GET, reply=ModelList),
    Route("/v1/models/load", load_model, body=LoadRequest, reply=Model),
    Route("/v1/models/unload", unload_model, body=NamedModel, reply=Model),
    Route("/v1/models/pull", pull_model, body=NamedModel, event=PullEvent),
    Route("/v1/models/delete", delete_model, body=NamedModel, reply=Deleted),
    Route("/v1/models/{model:path}", show_model, GET, body=ModelPath, reply=Model),
)
