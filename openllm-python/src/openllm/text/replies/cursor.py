"""Reading a text that is still arriving.

A parser is a generator that reads with `yield from`, as if the whole text were there. A read that needs more text
yields, and is resumed when some has come. So what a parser finds cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

from openllm.text.replies.stops import find_beginning, find_first

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

_SCALAR_END = (",", "}", "]", " ", "\n")
_STRUCTURE = re.compile(r'["\\{}\[\]]')


def discard(text: str) -> None:
    """The sink for text that nobody needs."""


class Cursor:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.is_cut = False
        """Whether a limit has ended the text."""

    def peek(self, *literals: str) -> Reading[str | None]:
        """The literal that comes next, if one does. An empty one never does."""
        literals = tuple(filter(None, literals))
        while True:
            for literal in literals:
                if self.unread.startswith(literal):
                    return literal
            if self.ended or not any(literal.startswith(self.unread) for literal in literals):
                return None
            yield

    def take(self, *literals: str) -> Reading[str | None]:
        """Read the literal that comes next, if one does."""
        if literal := (yield from self.peek(*literals)):
            self._advance(len(literal))
        return literal

    def take_after_space(self, *literals: str) -> Reading[str | None]:
        yield from self.space()
        return (yield from self.take(*literals))

    def match(self, pattern: "regex.Pattern[str]") -> Reading["regex.Match[str] | None"]:
        """Read what matches next, if anything does. A whole match must be one that more text cannot change."""
        while (found := pattern.match(self.unread, partial=not self.ended)) and found.partial:
            yield
        if found:
            self._advance(found.end())
        return found

    def character(self) -> Reading[str]:
        while not self.unread and not self.ended:
            yield
        return self._advance(1)

    def put_back(self, text: str) -> None:
        self.unread = text + self.unread

    def space(self) -> Reading[str]:
        space = ""
        while True:
            space += self._advance(len(self.unread) - len(self.unread.lstrip()))
            if self.unread or self.ended:
                return space
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str | None]:
        """Pass text to the sink up to the next marker, and read that too. None means that the text has ended."""
        while not (found := find_first(self.unread, markers)):
            sink(self._advance(len(self.unread) if self.ended else find_beginning(self.unread, markers)))
            if self.ended:
                return None
            yield
        start, marker = found
        sink(self._advance(start))
        return self._advance(len(marker))

    def text_until(self, *markers: str) -> Reading[tuple[str, str | None]]:
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def json_value(self, sink: Sink) -> Reading[None]:
        """Pass one JSON value to the sink. Only its quotes and brackets are looked at."""
        if not (yield from self.peek("{", "[", '"')):
            after = yield from self.until(_SCALAR_END, sink)
            self.put_back(after or "")
            return
        depth, in_string = 0, False
        while True:
            sign = yield from self._through_structure(sink)
            if sign == '"':
                in_string = not in_string
            elif sign == "\\":
                sink((yield from self.character()))
            elif sign and not in_string:
                depth += 1 if sign in "{[" else -1
            if not sign or not (depth or in_string):
                return

    def _through_structure(self, sink: Sink) -> Reading[str | None]:
        while not (sign := _STRUCTURE.search(self.unread)):
            sink(self._advance(len(self.unread)))
            if self.ended:
                return None
            yield
        sink(self._advance(sign.end()))
        return sign[0]

    def _advance(self, num_characters: int) -> str:
        text, self.unread = self.unread[:num_characters], self.unread[num_characters:]
        return text
