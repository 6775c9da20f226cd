"""Splitting a chat reply, as it arrives, into reasoning, text and tool calls."""

import re
import secrets
import string
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from openllm.text.replies.cursor import Cursor, Reading, discard
from openllm_core.schemas import ChatOutput, ToolCall

CALL_ID_LENGTH = 9
"""Mistral's templates take ids of nine letters and digits only, and every other takes those too."""

Tools = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, as a JSON schema, by its name."""


class ThinkingTags(NamedTuple):
    open: str
    close: str
    answer: str = ""
    """What opens the answer, in a format whose every part has a header."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The tags alone, without the words between them."""
        return tuple(_TAG.findall("".join(self)))


_TAG = re.compile(r"<[^<>]+>|\[[^][]+\]")
_HEADER_STARTS, _HEADER_END = ("<|start|>", "<|channel|>"), "<|message|>"
THINKING_TAGS = (
    ThinkingTags("<think>", "</think>"),
    ThinkingTags("[THINK]", "[/THINK]"),
    ThinkingTags("<|channel>thought", "<channel|>"),
    ThinkingTags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant<|channel|>final<|message|>"),
)


class Reply:
    """Gathers what a parser finds into the next delta. Space that only sets the parts apart is dropped."""

    def __init__(self, tools: Tools, *, parallel: bool) -> None:
        self.tools = tools
        self.num_calls = 0
        self._parallel = parallel
        self._delta = ChatOutput()
        self._call: ToolCall | None = None
        self._space = ""
        self._has_text = False

    def text(self, text: str) -> None:
        if self.num_calls and not self._has_text:
            text = text.lstrip()
        if text := self._hold_space(text):
            self._has_text = True
            self._delta.text += text

    def reasoning(self, text: str) -> None:
        if text := self._hold_space(text):
            self._delta.reasoning = (self._delta.reasoning or "") + text

    def end_reasoning(self) -> None:
        self._space = ""

    def begin_call(self, name: str) -> None:
        self._space = ""
        self._call = None
        if self._parallel or not self.num_calls:
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
            self._call = ToolCall(self.num_calls, call_id, name, "")
            self._delta.tool_calls.append(ToolCall(self.num_calls, call_id, name, ""))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if not text or not (call := self._call):
            return
        if not self._delta.tool_calls:
            self._delta.tool_calls.append(ToolCall(call.index, call.id, call.name, ""))
        self._delta.tool_calls[-1].arguments += text

    def take(self, *, last: bool) -> ChatOutput:
        delta, self._delta = self._delta, ChatOutput()
        if last and not self.num_calls:
            delta.text += self._space
        return delta

    def _hold_space(self, text: str) -> str:
        words = text.rstrip()
        if not words:
            self._space += text
            return ""
        space, self._space = self._space, text[len(words) :]
        return space + words


ReadBody = Callable[[Cursor, Reply], Reading[None]]
"""Reads all of a reply that follows its reasoning."""


def read_text(cursor: Cursor, reply: Reply) -> Reading[None]:
    yield from cursor.until((), reply.text)


class ReplyFormat(NamedTuple):
    """What one request's replies look like."""

    read_body: ReadBody = read_text
    tools: Tools = MappingProxyType({})
    parallel: bool = True
    thinking: ThinkingTags | None = None
    starts_thinking: bool = False
    """The prompt has opened the thinking already."""


class ReplyParser:
    """Parses one choice."""

    def __init__(self, reply_format: ReplyFormat) -> None:
        self._cursor = Cursor()
        self._reply = Reply(reply_format.tools, parallel=reply_format.parallel)
        self._reading = _read_reply(self._cursor, self._reply, reply_format)

    @property
    def has_calls(self) -> bool:
        return self._reply.num_calls > 0

    def feed(self, text: str, *, last: bool) -> ChatOutput:
        self._cursor.unread += text
        self._cursor.ended = last
        next(self._reading, None)
        return self._reply.take(last=last)


def _read_reply(cursor: Cursor, reply: Reply, reply_format: ReplyFormat) -> Reading[None]:
    if tags := reply_format.thinking:
        space = yield from cursor.space()
        if (yield from cursor.take(tags.open)) or reply_format.starts_thinking:
            yield from cursor.space()
            yield from cursor.until([tags.close], reply.reasoning)
            reply.end_reasoning()
            yield from cursor.space()
        else:
            reply.text(space)
        if tags.answer and (yield from cursor.peek(*_HEADER_STARTS)):
            yield from cursor.until([_HEADER_END], discard)
    yield from reply_format.read_body(cursor, reply)
