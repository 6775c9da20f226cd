"""Reads GBNF as llama.cpp does. Beyond that, a name may have underscores, and a rule may be left-recursive."""

import re
from collections.abc import Callable, Iterator
from typing import NoReturn

import attrs


@attrs.define(eq=False)
class Characters:
    """One character out of sorted, inclusive ranges of code points."""

    ranges: list[tuple[int, int]]


@attrs.define(eq=False)
class Token:
    id: int
    is_negated: bool


@attrs.define(eq=False)
class Sequence:
    parts: list["Node"]


@attrs.define(eq=False)
class Choice:
    """A group, or a rule. A reference is the rule itself, so a recursive grammar has cycles."""

    parts: list["Node"]
    name: str | None = None


@attrs.define(eq=False)
class Repeat:
    part: "Node"
    least: int
    most: int | None


Node = Characters | Token | Sequence | Choice | Repeat

_SPACE = r"(?:[ \t]|#[^\r\n]*)*+"
_SPACE_AND_LINES = r"(?:[ \t\r\n]|#[^\r\n]*)*+"
_NAME = r"[\w-]+"
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[trn\\\"\[\]-]|[^\\]"
_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}
_SCALARS = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def is_gbnf(source: str) -> bool:
    return re.match(rf"{_SPACE_AND_LINES}{_NAME}{_SPACE_AND_LINES}::=", source) is not None


def read_gbnf(source: str, token_id: Callable[[str], int]) -> Node:
    """The rule `root`. Raises `ValueError`, with the cause."""
    return _Parser(source, token_id).grammar()


class _Parser:
    def __init__(self, source: str, token_id: Callable[[str], int]) -> None:
        self._source = source
        self._token_id = token_id
        self._at = 0
        self._rules: dict[str, Choice] = {}

    def grammar(self) -> Node:
        root = self._rule("root")
        while self._take(_SPACE_AND_LINES + r"\Z") is None:
            self._take(_SPACE_AND_LINES)
            rule = self._rule(self._expect(_NAME, "a rule's name"))
            self._expect(f"{_SPACE}::=", "::=")
            rule.parts = self._alternatives(_SPACE)
            _unroll_tail(rule)
            self._expect(r"[\r\n]|\Z", "the end of the rule")
        if missing := [name for name, rule in self._rules.items() if not rule.parts]:
            raise ValueError(f"it has no rule named {missing[0]}.")
        return root

    def _rule(self, name: str) -> Choice:
        return self._rules.setdefault(name, Choice([], name))

    def _alternatives(self, space: str) -> list[Node]:
        """`space` is what may lie between two items. A line's end does so only in brackets."""
        alternatives: list[Node] = []
        while not alternatives or self._take(r"\|"):
            self._take(_SPACE_AND_LINES)
            items = []
            while item := self._item():
                self._take(space)
                while counts := self._counts(space):
                    item = _repeated(item, *counts)
                    self._take(space)
                items.append(item)
            alternatives.append(items[0] if len(items) == 1 else Sequence(items))
        return alternatives

    def _item(self) -> Node | None:
        if self._take('"'):
            text: list[Node] = []
            while not self._take('"'):
                text.append(self._characters([(self._character(),) * 2]))
            return Sequence(text)
        if opening := self._take(r"\[\^?"):
            ranges = []
            while not self._take(r"\]"):
                first = self._character()
                ranges.append((first, self._character() if self._take(r"-(?!\])") else first))
            return self._characters(list(_gaps(ranges)) if "^" in opening else ranges) if ranges else Sequence([])
        if self._take(r"\("):
            group = Choice(self._alternatives(_SPACE_AND_LINES))
            self._expect(r"\)", ")")
            return group
        if self._take(r"\."):
            return Characters(list(_SCALARS))
        if self._take("(?=[!<])") is not None:
            is_negated = bool(self._take("!"))
            token = self._expect(r"<\[[0-9]+\]>|<(?!\[)[^>]*>", "a token, such as <think> or <[42]>")
            return Token(int(token[2:-2]) if token[1] == "[" else self._token_id(token), is_negated)
        name = self._take(_NAME)
        return self._rule(name) if name else None

    def _character(self) -> int:
        written = self._expect(_CHARACTER, "a character, a known escape, or a closing quote or bracket")
        return int(written[2:], 16) if len(written) > 2 else ord(_ESCAPES.get(written[1:], written[-1]))

    def _characters(self, ranges: list[tuple[int, int]]) -> Characters:
        clipped = [(max(first, low), min(last, high)) for first, last in ranges for low, high in _SCALARS]
        if not (kept := sorted((first, last) for first, last in clipped if first <= last)):
            self._fail("something that a character can match")
        return Characters(kept)

    def _counts(self, space: str) -> tuple[int, int | None] | None:
        if sign := self._take(r"[*+?]"):
            return _SIGNS[sign]
        if not self._take(r"\{" + space):
            return None
        most: int | None
        least = most = int(self._expect("[0-9]+", "a count"))
        if self._take(f"{space},{space}"):
            most = int(digits) if (digits := self._take("[0-9]+")) else None
        if most is not None and most < least:
            self._fail(f"a count of {least} or more")
        self._expect(space + r"\}", "}")
        return least, most

    def _take(self, pattern: str) -> str | None:
        if found := re.compile(pattern).match(self._source, self._at):
            self._at = found.end()
        return found[0] if found else None

    def _expect(self, pattern: str, description: str) -> str:
        if (taken := self._take(pattern)) is None:
            self._fail(description)
        return taken

    def _fail(self, expected: str) -> NoReturn:
        line, rest = self._source.count("\n", 0, self._at) + 1, self._source[self._at : self._at + 20]
        raise ValueError(f"line {line} needs {expected} {f'at {rest!r}' if rest else 'at its end'}.")


def _gaps(ranges: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    start = 0
    for first, last in sorted(ranges):
        if first <= last:
            yield start, first - 1
            start = max(start, last + 1)
    yield start, _SCALARS[-1][1]


def _repeated(item: Node, least: int, most: int | None) -> Node:
    if (least, most) == (0, 1):
        return Choice([item, Sequence([])])
    return Sequence([]) if most == 0 else Repeat(item, least, most)


def _unroll_tail(rule: Choice) -> None:
    """Make `a ::= b a | c` into `a ::= b* c`. llama.cpp favours the first, which slows llguidance with every repeat."""

    def split(node: Node) -> tuple[Node | None, Node | None]:
        """What comes before a closing reference to the rule, and what ends otherwise."""
        match node:
            case _ if node is rule:
                return Sequence([]), None
            case Sequence([*head, last]):
                loop, ending = split(last)
                return loop and Sequence([*head, loop]), ending and Sequence([*head, ending])
            case Choice(parts, None):
                halves = [split(part) for part in parts]
                loops, endings = [half for half, _ in halves if half], [half for _, half in halves if half]
                return Choice(loops) if loops else None, Choice(endings) if endings else None
        return None, node

    loop, ending = split(Choice(rule.parts))
    if loop and ending:
        rule.parts = [Sequence([Repeat(loop, 0, None), ending])]
