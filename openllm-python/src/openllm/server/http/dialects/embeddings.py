"""/v1/embeddings. An object is OpenAI's request, and a bare array of strings the native one."""

import base64
import struct
from collections.abc import Sequence
from typing import Annotated, Literal, cast

from pydantic import Discriminator, Field, Tag
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.server.exchange import Exchange
from openllm.server.http.body import Body, Integer, Items
from openllm.server.http.encoding import json_response, lazily
from openllm.server.http.route import Route
from openllm_core.exceptions import ValidationError


class EmbeddingRequest(Body):
    refused = (("truncate_prompt_tokens", (-1,)),)

    input: str | Items[str] | Items[int] | Items[Items[int]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[Integer, Field(ge=1)] | None = None
    prompt_name: str | None = None
    """One of the checkpoint's prompts, such as `query`."""
    truncate: bool = False
    """Cut an input that is too long, where otherwise it is refused."""
    truncate_prompt_tokens: Literal[-1] | None = None
    """vLLM's way to say `truncate`."""


EitherRequest = Annotated[
    Annotated[EmbeddingRequest, Tag("<openai>")] | Annotated[Items[str], Tag("<native>")],
    Discriminator(lambda body: "<native>" if isinstance(body, list) else "<openai>"),
]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class NativeEmbeddings(TypedDict):
    embeddings: list[list[float]]
    num_tokens: int


async def embed(exchange: Exchange, body: EmbeddingRequest | list[str]) -> Response:
    """Turn texts, or lists of token ids, into vectors."""
    await exchange.use(None if isinstance(body, list) else body.model, "embeds")
    if isinstance(body, list):
        output = await exchange.embed(_as_batch(body))
        return await json_response(NativeEmbeddings(embeddings=lazily(output.embeddings), num_tokens=output.num_tokens))
    output = await exchange.embed(
        _as_batch(body.input),
        prompt_name=body.prompt_name,
        truncate=body.truncate or body.truncate_prompt_tokens is not None,
        dimensions=body.dimensions,
    )
    as_text = body.encoding_format == "base64"
    data: list[Embedding] = lazily(
        {"object": "embedding", "index": index, "embedding": _base64(vector) if as_text else vector}
        for index, vector in enumerate(output.embeddings)
    )
    usage: EmbeddingUsage = {"prompt_tokens": output.num_tokens, "total_tokens": output.num_tokens}
    return await json_response(EmbeddingList(object="list", model=exchange.model_name, data=data, usage=usage))


def _as_batch(inputs: str | list[str] | list[int] | list[list[int]]) -> Sequence[str] | Sequence[Sequence[int]]:
    if inputs == []:
        raise ValidationError("There is nothing to embed: give one input or more.", param="input")
    is_one = isinstance(inputs, str) or isinstance(inputs[0], int)
    return cast("Sequence[str] | Sequence[Sequence[int]]", [inputs] if is_one else inputs)


def _base64(vector: Sequence[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


ROUTES = (Route("/v1/embeddings", embed, body=EitherRequest, reply=EmbeddingList | NativeEmbeddings),)
