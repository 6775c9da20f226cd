"""A generation's deltas, parsed into a chat reply's."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import aclosing
from typing import Any, Self

import attrs

from openllm.llm.streams import GenerationStream
from openllm.text.replies.reply import ReplyFormat, ReplyParser
from openllm_core.exceptions import GenerationError
from openllm_core.schemas import ChatOutput, CompletionChunk, ToolCall


class ChatStream:
    """Each delta belongs to one choice. A choice's last has `finish_reason` and `parsed`, and the very last `usage`."""

    def __init__(self, source: GenerationStream, reply_format: ReplyFormat, parse: Callable[[str], Any] | None) -> None:
        self.usage = source.usage
        self._source = source
        self._parse = parse
        self._parsers: defaultdict[int, ReplyParser] = defaultdict(lambda: ReplyParser(reply_format))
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
        delta = parser.feed(chunk.text, last=chunk.finish_reason is not None)
        delta.index, delta.token_ids, delta.logprobs = chunk.index, chunk.token_ids, chunk.logprobs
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
    )
