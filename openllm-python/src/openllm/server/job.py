"""One request's work on the model, over any transport: its caps, its metrics, and an end to all that it began."""

import functools
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self, TypeVar

from pydantic_core import to_json

from openllm.lanes import in_lane, size_of
from openllm.llm.chat_stream import ChatStream
from openllm.llm.salts import cache_scope
from openllm.llm.streams import GenerationStream
from openllm.server import limits, metrics
from openllm.server.errors import Failure
from openllm.server.reply_size import open_within_cap
from openllm.server.served import ServedModel
from openllm_core.exceptions import ContextLengthError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import EmbeddingsOutput, RerankOutput, Usage

T = TypeVar("T")
Stream = TypeVar("Stream", GenerationStream, ChatStream)
Options = Mapping[str, Any]
"""Keywords for the `LLM`. A dialect builds them from names that it knows, never straight from the wire."""


class Job:
    """An async context manager. Leaving it aborts every stream that it opened, read or not."""

    def __init__(self, served: ServedModel, request_id: str, caller: str, cache_salt: object = None) -> None:
        """Only requests of one `caller` with one salt share cached prefixes. A salt among the options counts too."""
        self.served = served
        self.llm = served.llm
        self.id = request_id
        self.failure_events: Callable[[Failure], bytes] | None = None
        """How a stream tells of its failure, if that depends on what it has sent."""
        self.num_prompts = 1
        """How many will share the cap on the reply's size."""
        self._salts = (caller, cache_salt)
        self._start = time.monotonic()
        self._streams: list[tuple[GenerationStream | ChatStream, int]] = []
        self._num_encoded_tokens = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for stream, num_choices in self._streams:
            await stream.aclose()
            self._time(stream, num_choices)
        if self._streams or self._num_encoded_tokens:
            metrics.count_tokens(self.usage)
            self.served.sampler.wake()

    @property
    def usage(self) -> Usage:
        """The counts so far, over all its prompts."""
        usages = [stream.usage for stream, _ in self._streams]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages) + self._num_encoded_tokens,
            completion_tokens=sum(usage.completion_tokens for usage in usages),
            cached_tokens=sum(usage.cached_tokens for usage in usages),
        )

    def num_choices(self, options: Options) -> int:
        asked = GenerationConfig.checked({name: options.get(name) for name in ("n", "num_return_sequences")})
        return int(asked.get("n", self.llm.config.generation_config.n))

    async def generate(self, prompt: str | list[int], adapter: str | None, options: Options) -> GenerationStream:
        """Queue a prompt. Any refusal is raised here."""
        limits.check_options(options)
        self.check_prompt(prompt)
        return await self._open(self.llm.open_generation, prompt, adapter, options)

    async def chat(self, messages: Sequence[Mapping[str, Any]], adapter: str | None, options: Options) -> ChatStream:
        """Queue a conversation in OpenAI's shape. Any refusal is raised here."""
        self.check_chat(messages, options)
        return await self._open(self.llm.open_chat, messages, adapter, options)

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

    async def read_chat(
        self, read: Callable[..., T], messages: Sequence[Mapping[str, Any]], adapter: str | None, options: Options
    ) -> T:
        """`read` is the `LLM`'s `render_chat` or `tokenize_chat`."""
        self.check_chat(messages, options)
        return await in_lane(size_of(messages, options), lambda: read(messages, adapter_name=adapter, **options))

    def check_prompt(self, prompt: str | list[int]) -> None:
        if isinstance(prompt, str):
            self._check_size("prompt", len(prompt))

    def check_chat(self, messages: Sequence[Mapping[str, Any]], options: Options) -> None:
        limits.check_options(options)
        limits.check_cap("messages", len(messages), limits.MAX_MESSAGES, " items")
        self._check_size("messages", len(to_json(messages)))

    def _check_size(self, param: str, size: int) -> None:
        context_length = self.llm.context_length
        if size > max(limits.MAX_INPUT_CHARS, limits.MAX_CHARS_PER_TOKEN * context_length):
            message = f"The {param} has {size} characters, far more than fit in {context_length} tokens: shorten it."
            raise ContextLengthError(message, param=param)

    async def _open(
        self, open_stream: Callable[..., Awaitable[Stream]], prompt: object, adapter: str | None, options: Options
    ) -> Stream:
        keywords = dict(options)
        request_id = f"{self.id}-{len(self._streams)}" if self._streams else self.id
        with cache_scope(*self._salts, keywords.pop("cache_salt", None)):
            open_stream = functools.partial(open_stream, prompt, adapter_name=adapter, request_id=request_id)
            stream = await open_within_cap(self.llm, open_stream, keywords, self.num_prompts)
        self._streams.append((stream, self.num_choices(options)))
        self.served.sampler.wake()
        return stream

    def _time(self, stream: GenerationStream | ChatStream, num_choices: int) -> None:
        if (first := stream.first_token_time) is not None:
            metrics.FIRST_TOKEN.observe(first - self._start)
            if (num_gaps := stream.usage.completion_tokens / num_choices - 1) >= 1:
                metrics.PER_TOKEN.observe((time.monotonic() - first) / num_gaps)
