"""One request's work on a model, over any transport: its caps, its metrics, and an end to all that it began."""

import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self, TypeVar

import attrs
from pydantic_core import to_json

from openllm.embedding import Kind
from openllm.lanes import in_lane, size_of
from openllm.llm.hooks import SIZE_FIELDS
from openllm.llm.images.prepared import in_lane_for
from openllm.llm.llm import LLM, pipeline_of, traits_of
from openllm.llm.request import GenerationRequest, Keywords, P, Prompt, cache_scope, salted
from openllm.llm.streams import ChatStream, GenerationStream
from openllm.server import images, limits
from openllm.server.access import Record
from openllm.server.catalog.catalog import Catalog
from openllm.server.errors import Failure, describe
from openllm.server.served import ServedModel
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.messages import Message
from openllm_core.exceptions import ContextLengthError, UnsupportedError, ValidationError
from openllm_core.schemas import EmbeddingsOutput, RerankOutput, Usage

T = TypeVar("T")
Stream = TypeVar("Stream", GenerationStream, ChatStream)


class Exchange:
    """An async context manager. Leaving it aborts every stream that it opened, read or not, and frees its model.

    `options` are keywords of `LLM`. A dialect builds them from names that it knows, never straight from the wire.
    """

    def __init__(self, catalog: Catalog, record: Record, cache_salt: object = None) -> None:
        """Only requests of one caller with one salt share cached prefixes. A salt among the options counts too."""
        self.catalog = catalog
        self.id = record.id
        self.caller = record.caller
        self.model_name = ""
        """For the reply, once a model is in use."""
        self.load_seconds = 0.0
        """How long `use` waited for room and for the model to load."""
        self.failure_events: Callable[[Failure], bytes] | None = None
        """How a stream tells of its failure, if that depends on what it has sent."""
        self.idle_events: Callable[[], bytes] | None = None
        """What a stream sends when it has long had nothing to say, if its clients' timers overlook comments."""
        self.num_choices = 1
        """For each prompt, once it is queued."""
        self._record = record
        self._held = contextlib.AsyncExitStack()
        self._served: ServedModel | None = None
        self._has_failed_engine = False
        self._salts = (record.caller, cache_salt)
        self._start = time.monotonic()
        self._streams: list[GenerationStream | ChatStream] = []
        self._num_encoded_tokens = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        async with self._held:
            for stream in self._streams:
                await stream.aclose()
                self._time(stream)
            self._record.usage = self.usage
            if self._streams or self._num_encoded_tokens:
                self.served.metrics.count_tokens(self.usage)
                self.served.metrics.wake()
            self._has_failed_engine = self._served is not None and not self._served.is_healthy

    async def use(
        self, name: str | None, kind: Kind | None = "generates", *, keep_alive: float | None = None
    ) -> str | None:
        """Wait for the model of this name, and hold it to the end. Return the adapter, if the name is one's.

        `kind` is what the model must do, or None. `keep_alive` is how long it may then be idle, if not negative.
        """
        start = time.monotonic()
        model, adapter, self.model_name = await self.catalog.find(name, kind)
        self._record.model = model.name
        self._served = await self._held.enter_async_context(self.catalog.hold(model, keep_alive))
        self.load_seconds = time.monotonic() - start
        return adapter

    @property
    def served(self) -> ServedModel:
        assert self._served, "A handler calls `use` before it needs a model."
        return self._served

    @property
    def llm(self) -> LLM:
        return self.served.llm

    def describe(self, error: Exception) -> Failure:
        """Once the exchange has ended. A failure that leaves the engine dead is one to try again, or elsewhere."""
        failure = describe(error, self.id)
        if failure.status == 500 and self._has_failed_engine:
            return Failure(503, "not_ready", failure.message)
        # A copy has no traceback. An idle connection keeps its last record, which would keep the model.
        return Failure(failure.status, failure.code, failure.message, param=failure.param)

    @property
    def usage(self) -> Usage:
        """The counts so far, over all its prompts."""
        usages = [stream.usage for stream in self._streams]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages) + self._num_encoded_tokens,
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
        )

    async def generate(
        self, prompts: Sequence[Prompt], adapter: str | None, options: Keywords, *, is_limit_a_ceiling: bool = False
    ) -> list[GenerationStream]:
        """Queue prompts, which share the caps. Any refusal is raised here."""
        limits.check_options(options)
        pipeline = await pipeline_of(self.llm, read_first=SIZE_FIELDS)
        request = pipeline.read(prompts[0], {**options, "adapter_name": adapter}, self._salts)
        limits.check_cap("prompt", len(prompts) * request.config.n, limits.MAX_SEQUENCES, " choices over all prompts")
        for prompt in prompts:
            self.check_prompt(prompt)
        request = self._within_caps(attrs.evolve(request, is_limit_a_ceiling=is_limit_a_ceiling), len(prompts))
        return [
            await self._open(pipeline.generate, attrs.evolve(request, prompt=each), len(prompts)) for each in prompts
        ]

    async def read_conversation(self, messages: Sequence[Message], options: Keywords) -> Conversation:
        """The messages are in OpenAI's shape, with `SentImage`s. The options are those of `Conversation.read`."""
        return await self._read_chat(Conversation.read, messages, options)

    async def chat(
        self, conversation: Conversation, adapter: str | None, options: Keywords, *, is_limit_a_ceiling: bool = False
    ) -> ChatStream:
        """Queue a conversation. Any refusal is raised here."""
        limits.check_options(options)
        pipeline = await pipeline_of(self.llm, read_first=SIZE_FIELDS)
        request = pipeline.read(conversation, {**options, "adapter_name": adapter}, self._salts)
        request = attrs.evolve(request, is_limit_a_ceiling=is_limit_a_ceiling)
        return await self._open(pipeline.chat, self._within_caps(request))

    async def embed(self, inputs: Sequence[str] | Sequence[Sequence[int]], **options: Any) -> EmbeddingsOutput:
        limits.check_inputs("input", inputs)
        output = await self.llm.aembeddings(inputs, **options)
        self._num_encoded_tokens += output.num_tokens
        return output

    async def rerank(self, query: str, documents: Sequence[str], *, truncate: bool) -> RerankOutput:
        limits.check_inputs("documents", documents)
        # The query is tokenized with each document.
        limits.check_cap("query", len(query) * len(documents), limits.MAX_BODY_BYTES, " characters over all documents")
        limits.check_inputs("query", [query])
        output = await self.llm.arerank(query, documents, truncate=truncate)
        self._num_encoded_tokens += output.num_tokens
        return output

    async def render_chat(
        self, render: Callable[..., T], messages: Sequence[Message], adapter: str | None, options: Keywords
    ) -> T:
        """`render` is the `LLM`'s `render_chat` or `tokenize_chat`."""
        return await self._read_chat(render, messages, {**options, "adapter_name": adapter})

    def cache_scope(self) -> contextlib.AbstractContextManager[None]:
        """Images that are prepared within, to count their tokens, are kept for this caller's salt alone."""
        return cache_scope(salted(*self._salts))

    def check_prompt(self, prompt: Prompt) -> None:
        if isinstance(prompt, str):
            self._check_size("prompt", len(prompt))

    async def _read_chat(self, read: Callable[..., T], messages: Sequence[Message], options: Keywords) -> T:
        limits.check_options(options)
        limits.check_cap("messages", len(messages), limits.MAX_MESSAGES, " items")
        self._check_size("messages", len(to_json(messages, fallback=lambda image: "")))
        messages = await self._open_images(messages)
        work = functools.partial(read, messages, image_caps=self.catalog.image_caps, **options)
        with self.cache_scope():
            return await in_lane_for(images.images_in(messages), size_of(messages, options), work)

    async def _open_images(self, messages: Sequence[Message]) -> Sequence[Message]:
        if not (sent := images.images_in(messages)):
            return messages
        if self.served.takes_images:
            size, caps = sum(image.size for image in sent), self.catalog.image_caps
            return await in_lane(size, lambda: images.open_images(messages, caps), road="uploads")
        if images.images_in(messages := images.without_tools_images(messages)):
            if self.catalog.image_caps.max_count:
                await in_lane(0, traits_of(self.llm).check_sees, road="uploads")
            raise UnsupportedError(f"{self.model_name} is served without images: send only text.", param="messages")
        return messages

    def _check_size(self, param: str, size: int) -> None:
        context_length = self.llm.context_length
        if size > max(limits.MAX_INPUT_CHARS, limits.MAX_CHARS_PER_TOKEN * context_length):
            message = f"The {param} has {size} characters, far more than fit in {context_length} tokens: shorten it."
            raise ContextLengthError(message, param=param)

    def _within_caps(self, request: GenerationRequest[P], num_prompts: int = 1) -> GenerationRequest[P]:
        """Choices, length and logprobs multiply, so their product has a cap too.

        As with the context, a default limit shrinks to the room that there is, and a request's own must fit.
        """
        config, context_length = request.config, self.llm.context_length
        for name in sorted(request.given & {"logprobs", "prompt_logprobs"}):
            limits.check_cap(name, getattr(config, name), limits.MAX_LOGPROBS)
        num_choices = num_prompts * max(config.n, config.best_of or 1)
        room, limit = _room(num_choices, config.logprobs), config.max_new_tokens or context_length
        if room >= min(limit, context_length):
            return request
        is_unlimited = request.is_limit_a_ceiling and limit >= context_length
        must_fit = "max_new_tokens" in request.given and not is_unlimited
        if (length := limit if must_fit else config.min_new_tokens) > room:
            raise _too_large("max_tokens", length, num_choices, config.logprobs)
        return request.with_ceiling(room)

    async def _open(
        self,
        open_stream: Callable[[GenerationRequest[P]], Awaitable[Stream]],
        request: GenerationRequest[P],
        num_prompts: int = 1,
    ) -> Stream:
        request_id = f"{self.id}-{len(self._streams)}" if self._streams else self.id
        stream = await open_stream(attrs.evolve(request, id=request_id))
        # Only now is the prompt's length known. Its logprobs are repeated in each choice.
        num_top, num_echoes = request.config.prompt_logprobs, num_prompts * request.config.n
        if num_top is not None and stream.usage.prompt_tokens > _room(num_echoes, num_top):
            await stream.aclose()
            raise _too_large("prompt", stream.usage.prompt_tokens, num_echoes, num_top)
        self.num_choices = request.config.n
        self._streams.append(stream)
        self.served.metrics.wake()
        return stream

    def _time(self, stream: GenerationStream | ChatStream) -> None:
        if (first := stream.first_token_time) is not None:
            self.served.metrics.first_token.observe(first - self._start)
            if (num_gaps := stream.usage.completion_tokens / self.num_choices - 1) >= 1:
                self.served.metrics.per_token.observe((time.monotonic() - first) / num_gaps)


def _room(num_choices: int, num_top: int | None) -> int:
    return limits.MAX_REPLY_ENTRIES // (num_choices * (1 + (num_top or 0)))


def _too_large(param: str, length: int, num_choices: int, num_top: int | None) -> ValidationError:
    return ValidationError(
        f"The reply would be over this server's limit of {limits.MAX_REPLY_ENTRIES} tokens and logprobs: it has "
        f"{num_choices} choices of {length} tokens, with {num_top or 0} logprobs beside each. Keep {param} to "
        f"{_room(num_choices, num_top)} tokens, or ask for fewer choices or logprobs.",
        param=param,
    )
