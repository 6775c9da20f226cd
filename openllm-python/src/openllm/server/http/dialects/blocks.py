"""A chat reply as Responses and Anthropic tell it: blocks, one after another, that open, grow and close."""

import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import attrs
from pydantic_core import from_json

from openllm.llm.streams import ChatStream
from openllm_core.schemas import ChatOutput, TextToken

Kind = Literal["reasoning", "text", "call"]


@attrs.define
class ContentBlock:
    index: int
    kind: Kind
    call_id: str = ""
    name: str = ""
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
    pieces: list[str] = attrs.Factory(list)
    logprobs: list[TextToken] = attrs.Factory(list)

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)

    def arguments_object(self) -> dict[str, Any]:
        """A call that was cut keeps its whole values, and one that is no object keeps its text."""
        with contextlib.suppress(ValueError):
            value = from_json(self.text or "{}", allow_inf_nan=False, allow_partial=self.status == "incomplete")
            if isinstance(value, dict):
                return value
        return {"INVALID_JSON": self.text}


class Change(NamedTuple):
    step: Literal["open", "grow", "close"]
    block: ContentBlock
    text: str = ""
    logprobs: Sequence[TextToken] = ()


class BlockReader:
    """Reads a chat of one choice. There is always a block, if only an empty text, since clients take the first."""

    def __init__(self, stream: ChatStream) -> None:
        self.usage = stream.usage
        self.blocks: list[ContentBlock] = []
        self.last = ChatOutput()
        """The latest delta, which in the end says why the reply ended."""
        self.num_reasoning_tokens = 0
        self._stream = stream
        self._num_tokens = 0

    async def changes(self) -> AsyncGenerator[Change, None]:
        async for delta in self._stream:
            self.last = delta
            for change in self._read(delta):
                yield change
        for change in self.ensure_block():
            yield change
        self.blocks[-1].status = "incomplete" if self.last.finish_reason == "length" else "completed"
        yield Change("close", self.blocks[-1])

    def ensure_block(self) -> Iterator[Change]:
        """Open an empty text, if nothing has come yet. A reply that begins with text goes on in it."""
        if not self.blocks:
            yield from self._open("text")

    async def read_all(self) -> None:
        async for _ in self.changes():
            pass

    def _read(self, delta: ChatOutput) -> Iterator[Change]:
        calls = list(delta.tool_calls)
        # One delta may end a call, and go on with text and the next call.
        if calls and self.blocks and calls[0].id == self.blocks[-1].call_id:
            yield from self._grow(calls.pop(0).arguments)
        if delta.text_logprobs and not delta.text:  # The last token of a text, which waited for its own end.
            yield from self._grow("", delta.text_logprobs)
        if delta.reasoning:
            yield from self._continue("reasoning")
            yield from self._grow(delta.reasoning)
        if delta.text:
            yield from self._continue("text")
            yield from self._grow(delta.text, delta.text_logprobs)
        for call in calls:
            yield from self._open("call", call.id, call.name)
            yield from self._grow(call.arguments)
        self._num_tokens += len(delta.token_ids)
        if delta.reasoning or (self.blocks and self.blocks[-1].kind == "reasoning"):
            self.num_reasoning_tokens = self._num_tokens

    def _continue(self, kind: Kind) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self.blocks:
            self.blocks[-1].status = "completed"
            yield Change("close", self.blocks[-1])
        self.blocks.append(ContentBlock(len(self.blocks), kind, call_id, name))
        yield Change("open", self.blocks[-1])

    def _grow(self, text: str, logprobs: Sequence[TextToken] = ()) -> Iterator[Change]:
        if text or logprobs:
            block = self.blocks[-1]
            block.pieces.append(text)
            block.logprobs += logprobs
            yield Change("grow", block, text, logprobs)
