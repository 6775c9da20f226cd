"""Splitting a chat reply, as it arrives, into reasoning, text and tool calls."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from openllm.text.replies.calls import read_calls
from openllm.text.replies.cursor import Cursor, Reading, Sink, discard
from openllm.text.replies.formats import CallFormat, Framing
from openllm.text.replies.reply import Reply, Tools
from openllm_core.schemas import ChatOutput


class ReplyFormat(NamedTuple):
    """What one request's replies look like."""

    framing: Framing = Framing()
    calls: Sequence[CallFormat] = ()
    tools: Tools = MappingProxyType({})
    parallel: bool = True
    starts_thinking: bool = False
    """The prompt has opened the thoughts already."""
    is_continued: bool = False
    """The prompt ends within the text or the thoughts."""
    must_call: bool = False
    has_answer_format: bool = False
    """A constraint holds the text, so all of it is the answer."""
    may_call_in_thoughts: bool = True

    @property
    def calls_in_thoughts(self) -> list[CallFormat]:
        """Only a model whose own format is such a one starts calls there. Any other just thinks about them."""
        is_prone = self.may_call_in_thoughts and self.calls and self.calls[0].ends_thoughts
        return [form for form in self.calls if form.ends_thoughts] if is_prone else []

    @property
    def notations(self) -> list[str]:
        return [*self.framing.notations, *(notation for form in self.calls for notation in form.notations)]


class Parser(Protocol):
    """Parses one choice."""

    is_over: bool
    """Whether something other than a call has followed the calls. Models invent their results."""

    @property
    def has_calls(self) -> bool: ...

    def feed(self, text: str, *, last: bool = False, is_cut: bool = False) -> ChatOutput:
        """`is_cut` says that a limit has ended the reply."""

    def ends_with_answer(self, text: str) -> bool:
        """Whether this text, which was fed last, belongs to the answer."""


class ReplyParser:
    def __init__(self, reply_format: ReplyFormat) -> None:
        self._format = reply_format
        self._cursor = Cursor()
        self._reply = Reply(reply_format.tools, parallel=reply_format.parallel, is_forced=reply_format.must_call)
        self._reading = self._read()
        self._is_in_text = False
        self.is_over = False

    @property
    def has_calls(self) -> bool:
        return self._reply.num_calls > 0

    def feed(self, text: str, *, last: bool = False, is_cut: bool = False) -> ChatOutput:
        self._cursor.unread += text
        self._cursor.ended, self._cursor.is_cut = last, is_cut
        next(self._reading, None)
        return self._reply.take(last=last)

    def ends_with_answer(self, text: str) -> bool:
        answer = self._reply.answer
        return self._is_in_text and bool(answer) and (answer + self._cursor.unread).endswith(text)

    def _read(self) -> Reading[None]:
        cursor, reply, framing = self._cursor, self._reply, self._format.framing
        is_thinking, may_think = self._format.starts_thinking, bool(framing.thought_open)
        space = None
        while not reply.num_calls:  # Once for each section.
            space = self._kept((yield from cursor.space()), is_first=space is None)
            if is_thinking and self._format.is_continued:
                reply.reasoning(space)
            if not cursor.unread:
                reply.text("" if is_thinking else space)
                return
            if not is_thinking and (yield from cursor.take(framing.section, framing.ending)):
                continue
            if may_think and ((yield from cursor.take(framing.thought_open.lstrip())) or is_thinking):
                is_thinking, may_think = False, bool(framing.text_opens)
                yield from cursor.space()
                yield from self._read_until([framing.thought_close], self._format.calls_in_thoughts, reply.reasoning)
                reply.end_reasoning()
            elif not (yield from read_calls(cursor, reply, self._format.calls)):
                yield from self._read_text(space)
        yield from cursor.space()
        self.is_over = bool(cursor.unread)

    def _kept(self, space: str, *, is_first: bool) -> str:
        """What of the space before a section belongs to it."""
        if is_first:
            return space
        return space.lstrip("\n") if self._format.has_answer_format else ""

    def _read_text(self, space: str) -> Reading[None]:
        framing, is_exact = self._format.framing, self._format.has_answer_format
        # A reply that was cut before its forced call began is not text either.
        sink = discard if self._format.must_call else self._reply.text
        if not (yield from self._cursor.take(*map(str.lstrip, framing.text_opens))):
            sink(space)
        within = [] if is_exact or framing.text_opens else [form for form in self._format.calls if form.lead]
        self._is_in_text = True
        yield from self._read_until([] if is_exact else [framing.text_close, framing.section], within, sink)
        self._is_in_text = False

    def _read_until(self, ends: Sequence[str], formats: Sequence[CallFormat], sink: Sink) -> Reading[None]:
        """Calls end it too."""
        markers = [marker for marker in (*ends, *(form.lead for form in formats)) if marker]
        while (marker := (yield from self._cursor.until(markers, sink))) and marker not in ends:
            self._cursor.put_back(marker)
            if (yield from read_calls(self._cursor, self._reply, formats)):
                return
            sink((yield from self._cursor.character()))
