"""A generation's deltas, and a chat's. A plain reply is always the collected stream."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, Self

import attrs

from openllm.text.replies.choice import ChoiceText
from openllm.text.replies.parser import Parser
from openllm.text.replies.text_tokens import TextTokens
from openllm_core.backend import Request, TokenStream
from openllm_core.exceptions import GenerationError
from openllm_core.schemas import ChatOutput, CompletionChunk, GenerationOutput, ToolCall, Usage


class GenerationStream(ABC):
    """Only the first delta has the prompt's token ids and logprobs."""

    usage: Usage
    """The counts so far."""

    @property
    @abstractmethod
    def first_token_time(self) -> float | None:
        """By `time.monotonic`."""

    def __aiter__(self) -> Self:
        return self

    @abstractmethod
    async def __anext__(self) -> GenerationOutput: ...

    @abstractmethod
    async def aclose(self) -> None:
        """Abort whatever still runs."""

    async def collect(self) -> GenerationOutput:
        first = None
        chunks: defaultdict[int, list[CompletionChunk]] = defaultdict(list)
        async with aclosing(self):
            async for delta in self:
                first = first or delta
                for chunk in delta.outputs:
                    chunks[chunk.index].append(chunk)
        if first is None:
            raise GenerationError("The stream was read or closed already.")
        return attrs.evolve(first, finished=True, outputs=[_join(chunks[index]) for index in sorted(chunks)])


def _join(chunks: Sequence[CompletionChunk]) -> CompletionChunk:
    return attrs.evolve(
        chunks[-1],
        text="".join(chunk.text for chunk in chunks),
        token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
        logprobs=[row for chunk in chunks for row in chunk.logprobs or ()] or None,
    )


class LiveStream(GenerationStream):
    """A delta for each of the backend's events."""

    def __init__(
        self, events: TokenStream, request: Request, prompt: str, new_choice: Callable[[], ChoiceText]
    ) -> None:
        self.usage = Usage(prompt_tokens=len(request.token_ids))
        self._events = events
        self._request = request
        self._prompt = prompt
        self._new_choice = new_choice
        self._running = {index: new_choice() for index in range(request.config.n)}
        self._first_token_time: float | None = None

    @property
    def first_token_time(self) -> float | None:
        return self._first_token_time

    async def __anext__(self) -> GenerationOutput:
        choice = None
        while choice is None:  # A choice that a stop string ended may have more events on their way.
            if not self._running:
                raise StopAsyncIteration
            event = await anext(self._events)
            choice = self._running.get(event.index)
        chunk = choice.feed(event)
        self.usage.completion_tokens += len(chunk.token_ids)
        if chunk.finish_reason:
            del self._running[event.index]
            if not event.finish_reason:
                self._events.stop(event.index)
        delta = GenerationOutput(self._prompt, not self._running, [chunk], request_id=self._request.id)
        if self._first_token_time is None:
            self._first_token_time = time.monotonic()
            self.usage.cached_tokens = event.num_cached_tokens
            delta.prompt_token_ids = list(self._request.token_ids)
            delta.prompt_logprobs = event.prompt_logprobs
        delta.num_cached_tokens = self.usage.cached_tokens
        return delta

    async def aclose(self) -> None:
        self._running.clear()
        await self._events.aclose()


class WholeStream(GenerationStream):
    """A result that is complete already, as one final delta."""

    def __init__(self, output: GenerationOutput) -> None:
        num_tokens = sum(len(chunk.token_ids) for chunk in output.outputs)
        self.usage = Usage(len(output.prompt_token_ids or ()), num_tokens, output.num_cached_tokens)
        self._unread = [output]
        self._time = time.monotonic()

    @property
    def first_token_time(self) -> float | None:
        return self._time

    async def __anext__(self) -> GenerationOutput:
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.pop()

    async def aclose(self) -> None:
        self._unread.clear()


class RevisedStream(GenerationStream):
    """One final delta, made from the whole of another stream."""

    def __init__(
        self, source: GenerationStream, revise: Callable[[GenerationOutput], Awaitable[GenerationOutput]]
    ) -> None:
        self.usage = source.usage
        self._source = source
        self._revise = revise
        self._done = False

    @property
    def first_token_time(self) -> float | None:
        return self._source.first_token_time

    async def __anext__(self) -> GenerationOutput:
        if self._done:
            raise StopAsyncIteration
        self._done = True
        return await self._revise(await self._source.collect())

    async def aclose(self) -> None:
        self._done = True
        await self._source.aclose()


class ChatStream:
    """Each delta belongs to one choice. A choice's last has `finish_reason` and `parsed`, and the very last `usage`."""

    def __init__(
        self,
        source: GenerationStream,
        new_parser: Callable[[], Parser],
        parse: Callable[[str], Any] | None,
        token_bytes: Callable[[int], bytes],
    ) -> None:
        self.usage = source.usage
        self._source = source
        self._parse = parse
        self._parsers: defaultdict[int, Parser] = defaultdict(new_parser)
        self._tokens: defaultdict[int, TextTokens] = defaultdict(lambda: TextTokens(token_bytes))
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._ready: deque[ChatOutput] = deque()

    @property
    def first_token_time(self) -> float | None:
        return self._source.first_token_time

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatOutput:
        while not self._ready:
            output = await anext(self._source)
            self._ready.extend(map(self._delta, output.outputs))
            if output.finished and self._ready:
                self._ready[-1].usage = self.usage
        return self._ready.popleft()

    async def aclose(self) -> None:
        self._ready.clear()
        await self._source.aclose()

    async def collect(self) -> list[ChatOutput]:
        deltas: defaultdict[int, list[ChatOutput]] = defaultdict(list)
        async with aclosing(self):
            async for delta in self:
                deltas[delta.index].append(delta)
        return [attrs.evolve(join_deltas(deltas[index]), usage=self.usage) for index in sorted(deltas)]

    def _delta(self, chunk: CompletionChunk) -> ChatOutput:
        parser = self._parsers[chunk.index]
        delta = parser.feed(chunk.text, last=chunk.finish_reason is not None, is_cut=chunk.finish_reason == "length")
        delta.index, delta.token_ids, delta.logprobs = chunk.index, chunk.token_ids, chunk.logprobs
        if chunk.logprobs is not None:
            is_over = bool(chunk.finish_reason or delta.tool_calls or (delta.reasoning and not delta.text))
            tokens = self._tokens[chunk.index]
            delta.text_logprobs = tokens.take(chunk.token_ids, chunk.logprobs, delta.text, is_over=is_over)
        if self._parse:
            self._texts[chunk.index].append(delta.text)
        if chunk.finish_reason:
            is_whole = chunk.finish_reason == "stop"
            delta.finish_reason = "tool_calls" if is_whole and parser.has_calls else chunk.finish_reason
            delta.stop_reason = chunk.stop_reason
            if self._parse and delta.finish_reason == "stop" and not chunk.stop_reason:
                delta.parsed = _parsed(self._parse, "".join(self._texts[chunk.index]))
        return delta


def _parsed(parse: Callable[[str], Any], text: str) -> Any:
    try:
        return parse(text)
    except ValueError as error:  # A validator can ask for more than the schema says.
        raise GenerationError(f"The reply does not fit response_format: {' '.join(str(error).split())}") from error


def join_deltas(deltas: Sequence[ChatOutput]) -> ChatOutput:
    pieces: defaultdict[int, list[ToolCall]] = defaultdict(list)
    for delta in deltas:
        for piece in delta.tool_calls:
            pieces[piece.index].append(piece)
    return attrs.evolve(
        deltas[-1],
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning or "" for delta in deltas) or None,
        tool_calls=[
            attrs.evolve(call[0], arguments="".join(piece.arguments for piece in call)) for call in pieces.values()
        ],
        token_ids=[token_id for delta in deltas for token_id in delta.token_ids],
        logprobs=[row for delta in deltas for row in delta.logprobs or ()] or None,
        text_logprobs=[token for delta in deltas for token in delta.text_logprobs],
    )
