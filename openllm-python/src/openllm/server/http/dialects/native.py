"""OpenLLM's own routes. The native form of /v1/embeddings stands with OpenAI's, which shares its path."""

import asyncio
from collections.abc import Iterator
from typing import Any, Self

import attrs
from pydantic import Field, model_validator
from starlette.responses import PlainTextResponse, Response
from typing_extensions import TypedDict

from openllm.embedding import Kind
from openllm.llm.streams import GenerationStream
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.body import Body, Items
from openllm.server.http.dialects.conversation import ConversationBody
from openllm.server.http.encoding import has_many_logprobs, json_response, lazily
from openllm.server.http.route import GET, Route
from openllm_core.backend import Logprobs
from openllm_core.exceptions import NotFoundError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import GenerationOutput
from openllm_core.suggestions import did_you_mean

_SETTINGS = GenerationConfig.keywords() | {"generation_config", "response_format"}


class GenerationInput(Body):
    prompt: str
    llm_config: dict[str, Any] = Field(default_factory=dict)
    """Generation settings, some or all, flat or under `generation_config`."""
    stop: str | Items[str] | None = None
    adapter_name: str | None = None
    model: str | None = None

    @model_validator(mode="after")
    def _refuse_misplaced_settings(self) -> Self:
        for name in self.model_extra or ():
            if name in _SETTINGS:
                raise ValidationError(f"{name} is a generation setting: put it in llm_config.", param=name)
        return self


class MessagesInput(ConversationBody):
    adapter_name: str | None = None
    model: str | None = None
    """It names an adapter as on OpenAI's routes, so that a chat's body may be sent as it is."""


class AgentInput(Body):
    inputs: str
    model: str | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)


class ModelInput(Body):
    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _take_anything(cls, data: object) -> object:
        """Older clients post an empty string."""
        return data if isinstance(data, dict) else {}


class Chunk(TypedDict):
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    stop_reason: str | None


class Generation(TypedDict):
    prompt: str
    finished: bool
    outputs: list[Chunk]
    prompt_token_ids: list[int] | None
    prompt_logprobs: list[Logprobs | None] | None
    request_id: str
    num_cached_tokens: int


class Metadata(TypedDict):
    model_id: str
    model_name: str
    backend: str
    timeout: float
    configuration: str
    supports_embeddings: bool
    tag: str
    runner: str
    supports_images: bool


class Adapter(TypedDict):
    name: str
    type: str


class AgentOutput(TypedDict):
    generated_text: str


async def generate(exchange: Exchange, body: GenerationInput) -> object:
    """Continue a prompt."""
    output = await (await _open(exchange, body)).collect()
    return await json_response(_dump_lazily(output)) if has_many_logprobs(output) else output.model_dump()


async def generate_stream(exchange: Exchange, body: GenerationInput) -> sse.Events:
    """Continue a prompt, as a stream of deltas."""
    return _events(await _open(exchange, body))


async def metadata(exchange: Exchange, body: ModelInput) -> object:
    """What is served, and with which defaults."""
    await exchange.use(body.model, None)
    return exchange.served.metadata().model_dump()


async def render_messages(exchange: Exchange, body: MessagesInput) -> Response:
    """The prompt that the chat template makes of a conversation."""
    adapter = await _use(exchange, body, None)
    prompt = await exchange.render_chat(
        exchange.llm.render_chat, body.message_dicts(), adapter, body.conversation_options()
    )
    return PlainTextResponse(prompt)


async def adapters(exchange: Exchange, body: None) -> list[Adapter]:
    """The adapters that requests may name."""
    catalog = exchange.catalog
    models = [status.model for status in await catalog.statuses() if status.model.adapters and not status.problem]

    def describe() -> Iterator[Adapter]:
        for model in models:
            for name, kind in catalog.llm_of(model).adapters.items():
                yield {"name": name, "type": kind}

    return await asyncio.to_thread(list, describe())


async def agent(exchange: Exchange, body: AgentInput) -> list[AgentOutput]:
    """Continue a prompt, in the shape of Hugging Face's inference API."""
    parameters = dict(body.parameters)
    prefix = body.inputs if parameters.pop("return_full_text", False) else ""
    adapter = await exchange.use(body.model)
    [stream] = await exchange.generate([body.inputs], adapter, generation_options(exchange, parameters))
    return [{"generated_text": prefix + chunk.text} for chunk in (await stream.collect()).outputs]


async def _use(exchange: Exchange, body: GenerationInput | MessagesInput, kind: Kind | None) -> str | None:
    """Return the adapter. Its name is enough to tell its model."""
    adapter = body.adapter_name
    if adapter is not None and not any(adapter in model.adapters for model in exchange.catalog.offers.models):
        raise NotFoundError(f"No adapter is named {adapter[:200]!r}: /v1/adapters lists them.")
    named = await exchange.use(body.model or adapter, kind)
    return adapter or named


async def _open(exchange: Exchange, body: GenerationInput) -> GenerationStream:
    adapter = await _use(exchange, body, "generates")
    options = generation_options(exchange, body.llm_config)
    if body.stop is not None:
        options["stop"] = body.stop
    [stream] = await exchange.generate([body.prompt], adapter, options)
    return stream


def generation_options(exchange: Exchange, config: dict[str, Any]) -> dict[str, Any]:
    flat = {name: value for name, value in config.items() if value is not None}
    nested = flat.pop("generation_config", {})
    if not isinstance(nested, dict):
        raise ValidationError("generation_config must be an object.", param="generation_config")
    options = nested | flat
    known = GenerationConfig.keywords() | {"response_format", "cache_salt", *exchange.llm.config.own_fields}
    for name in options:
        if name not in known:
            name = name[:100]
            raise ValidationError(f"{name!r} is not a generation setting.{did_you_mean(name, known)}", param=name)
    return options


async def _events(stream: GenerationStream) -> sse.Events:
    async for delta in stream:
        yield await sse.large_event(_dump_lazily(delta)) if has_many_logprobs(delta) else sse.event(delta.model_dump())
    yield sse.DONE


def _dump_lazily(output: GenerationOutput) -> dict[str, Any]:
    chunks = [
        attrs.asdict(chunk, recurse=False) | {"logprobs": chunk.logprobs and lazily(chunk.logprobs)}
        for chunk in output.outputs
    ]
    prompt_logprobs = output.prompt_logprobs and lazily(output.prompt_logprobs)
    return attrs.asdict(output, recurse=False) | {"outputs": chunks, "prompt_logprobs": prompt_logprobs}


ROUTES = (
    Route("/v1/generate", generate, body=GenerationInput, reply=Generation),
    Route("/v1/generate_stream", generate_stream, body=GenerationInput, event=Generation),
    Route("/v1/metadata", metadata, ("GET", "POST"), body=ModelInput, reply=Metadata),
    Route("/v1/helpers/messages", render_messages, body=MessagesInput, reply=str, takes_images=True),
    Route("/v1/adapters", adapters, GET, reply=list[Adapter]),
    Route("/hf/agent", agent, body=AgentInput, reply=list[AgentOutput]),
)
