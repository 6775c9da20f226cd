"""OpenAI's /v1/models. Each adapter is listed as a model."""

from typing import Literal

from typing_extensions import TypedDict

from openllm.server.exchange import Exchange
from openllm.server.http.body import Body
from openllm.server.http.route import GET, Route
from openllm.server.served import ServedModel


class ModelPath(Body):
    model: str


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    parent: str | None
    max_model_len: int


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[Model]


async def list_models(exchange: Exchange, body: None) -> ModelList:
    """The names that a request's `model` may have."""
    served = exchange.served
    return {"object": "list", "data": [_describe(served, name) for name in (*served.names, *served.adapters)]}


async def show_model(exchange: Exchange, body: ModelPath) -> Model:
    """One of those."""
    return _describe(exchange.served, body.model or exchange.served.names[0])


def _describe(served: ServedModel, name: str) -> Model:
    return {
        "id": name,
        "object": "model",
        "created": served.created,
        "owned_by": "openllm",
        "parent": served.find_adapter(name) and served.names[0],
        "max_model_len": served.llm.context_length,
    }


ROUTES = (
    Route("/v1/models", list_models, GET, reply=ModelList),
    Route("/v1/models/{model:path}", show_model, GET, body=ModelPath, reply=Model),
)
