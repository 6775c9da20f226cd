"""/api/embed, and /api/embeddings, which it replaced."""

import math
import time
from typing import Annotated

from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.server.exchange import Exchange
from openllm.server.http.body import Integer, Items
from openllm.server.http.dialects.ollama.replies import OLLAMA_ERRORS, nanoseconds
from openllm.server.http.dialects.ollama.requests import ModelRequest
from openllm.server.http.encoding import json_response, lazily
from openllm.server.http.route import Route
from openllm_core.schemas import EmbeddingsOutput


class EmbedRequest(ModelRequest):
    input: str | Items[str] = ""
    """With none, the model is only loaded."""
    dimensions: Annotated[Integer, Field(ge=0)] = 0


class EmbedPromptRequest(ModelRequest):
    prompt: str = ""


class Vectors(TypedDict):
    model: str
    embeddings: list[list[float]]
    total_duration: int
    load_duration: int
    prompt_eval_count: int


class Vector(TypedDict):
    embedding: list[float]


async def embed(exchange: Exchange, body: EmbedRequest) -> Response:
    """Turn texts into vectors of length 1."""
    start = time.monotonic()
    output = await _embed(exchange, body, "input", body.input, body.dimensions or None)
    reply: Vectors = {
        "model": exchange.model_name,
        "embeddings": lazily(map(_normalized, output.embeddings)),
        "total_duration": nanoseconds(time.monotonic() - start),
        "load_duration": nanoseconds(exchange.load_seconds),
        "prompt_eval_count": output.num_tokens,
    }
    return await json_response(reply)


async def embed_prompt(exchange: Exchange, body: EmbedPromptRequest) -> Vector:
    """Turn one text into a vector, as the model gives it."""
    output = await _embed(exchange, body, "prompt", body.prompt, None)
    return {"embedding": output.embeddings[0] if output.embeddings else []}


async def _embed(
    exchange: Exchange, body: ModelRequest, field: str, texts: str | list[str], dimensions: int | None
) -> EmbeddingsOutput:
    if not texts:
        body.check_is_empty(field)
    await body.use(exchange, "embeds")
    if not texts:
        return EmbeddingsOutput([], 0)
    return await exchange.embed(
        [texts] if isinstance(texts, str) else texts, truncate=body.truncate, dimensions=dimensions
    )


def _normalized(vector: list[float]) -> list[float]:
    length = math.hypot(*vector) or 1.0
    return [value / length for value in vector]


ROUTES = (
    Route("/api/embed", embed, body=EmbedRequest, reply=Vectors, errors=OLLAMA_ERRORS),
    Route("/api/embeddings", embed_prompt, body=EmbedPromptRequest, reply=Vector, errors=OLLAMA_ERRORS),
)
