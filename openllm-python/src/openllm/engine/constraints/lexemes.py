"""Writes a GBNF grammar as Lark with the same sentences.

GBNF has no lexer. llguidance has one, which is far faster than its parser, but which takes the longest match and never
goes back: with `word ::= [a-z]+` as a lexeme, `word "s"` could never end. So every part without recursion starts as one
lexeme, and is split for as long as it might swallow the beginning of what follows another.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from operator import or_

from openllm.engine.constraints.gbnf import Characters, Choice, Node, Repeat, Sequence, Token

_MAX_LEXEME_SIZE = 5000
_BEYOND_ASCII = 128
"""A set of characters is an integer's bits. All beyond ASCII share one, since the lexer decides at their first byte."""


def write_lark(root: Node) -> str:
    sizes: dict[Node, float] = {}
    if _measure(root, sizes) < math.inf:
        return _Writer({root}).write(root)
    whole = {node for node, size in sizes.items() if size <= _MAX_LEXEME_SIZE}
    for node in sizes.keys() - whole:
        _join_neighbours(node, whole)
    followers = _followers(root)
    while greedy := _Automaton(node for node in _walk(root, whole) if node in whole).too_greedy(followers):
        whole -= greedy
    return _Writer(whole).write(root)


def _parts(node: Node) -> list[Node]:
    if isinstance(node, Sequence | Choice):
        return node.parts
    return [node.part] if isinstance(node, Repeat) else []


def _measure(node: Node, sizes: dict[Node, float]) -> float:
    """Its size with every rule written out, or just over the most. It is infinite with recursion or a token."""
    if node not in sizes:
        sizes[node] = math.inf
        size = math.inf if isinstance(node, Token) else 1 + sum([_measure(part, sizes) for part in _parts(node)])
        sizes[node] = size if size == math.inf else min(size, _MAX_LEXEME_SIZE + 1)
    return sizes[node]


def _join_neighbours(node: Node, whole: set[Node]) -> None:
    if isinstance(node, Sequence | Choice):
        runs = [(is_whole, list(run)) for is_whole, run in itertools.groupby(node.parts, whole.__contains__)]
        node.parts = []
        for is_whole, run in runs:
            if is_whole and len(run) > 1:
                node.parts.append(type(node)(run))
                whole.add(node.parts[-1])
            else:
                node.parts += run


def _walk(root: Node, closed: set[Node]) -> list[Node]:
    """Each node once, after one that holds it. What lies only inside the closed ones is left out."""
    nodes, seen = [root], {root}
    for node in nodes:
        for part in () if node in closed else _parts(node):
            if part not in seen:
                seen.add(part)
                nodes.append(part)
    return nodes


def _bits(characters: Characters) -> int:
    ranges = [(min(first, _BEYOND_ASCII), min(last, _BEYOND_ASCII)) for first, last in characters.ranges]
    return _union((2 << last) - (1 << first) for first, last in ranges)


def _union(sets: Iterable[int]) -> int:
    return reduce(or_, sets, 0)


def _beginnings(nodes: list[Node]) -> dict[Node, tuple[int, bool]]:
    """The characters with which each node may begin, and whether it may be empty."""
    known = {node: (_bits(node) if isinstance(node, Characters) else 0, False) for node in nodes}
    before = None
    while known != before:
        before = known.copy()
        for node in reversed(nodes):
            parts = [known[part] for part in _parts(node)]
            if isinstance(node, Sequence):
                length = next((count for count, (_, is_empty) in enumerate(parts, 1) if not is_empty), None)
                known[node] = _union(first for first, _ in parts[:length]), length is None
            elif parts:
                is_optional = isinstance(node, Repeat) and node.least == 0
                known[node] = _union(first for first, _ in parts), is_optional or any(empty for _, empty in parts)
    return known


def _followers(root: Node) -> dict[Node, int]:
    """The characters that may come right after each node."""
    nodes = _walk(root, set())
    beginnings, followers, before = _beginnings(nodes), dict.fromkeys(nodes, 0), None
    while followers != before:
        before = followers.copy()
        for node in nodes:
            following = followers[node]
            for part in reversed(_parts(node)):
                first, may_be_empty = beginnings[part]
                followers[part] |= following | (first if isinstance(node, Repeat) else 0)
                if isinstance(node, Sequence):
                    following = first | (following if may_be_empty else 0)
    return followers


class _State:
    """It reads one of its characters, or nothing if it has none. With nowhere to go, it ends its lexeme."""

    def __init__(self, lexeme: Node, characters: int, successors: list["_State"]) -> None:
        self.lexeme = lexeme
        self.characters = characters
        self.successors = successors


class _Automaton:
    """All the lexemes at once, with any count of repeats allowed. Both can only find too many that are greedy."""

    def __init__(self, lexemes: Iterable[Node]) -> None:
        self._entries = [self._build(lexeme, _State(lexeme, 0, [])) for lexeme in lexemes]

    def too_greedy(self, followers: dict[Node, int]) -> set[Node]:
        """The lexemes that go on with a character which may follow one that has just matched."""
        greedy: set[Node] = set()
        seen: set[frozenset[_State]] = set()
        pending = [_closure(self._entries)]
        while pending:
            for states in set(_moves(pending.pop())) - seen:
                seen.add(states)
                pending.append(states)
                following = _union(followers[state.lexeme] for state in states if not state.successors)
                greedy.update(state.lexeme for state in states if state.characters & following)
        return greedy

    def _build(self, node: Node, after: _State) -> _State:
        if isinstance(node, Characters):
            return _State(after.lexeme, _bits(node), [after])
        if isinstance(node, Choice):
            return _State(after.lexeme, 0, [self._build(part, after) for part in node.parts])
        if isinstance(node, Repeat):
            loop = _State(after.lexeme, 0, [after])
            loop.successors.append(self._build(node.part, loop))
            return loop.successors[-1] if node.least else loop
        for part in reversed(_parts(node)):
            after = self._build(part, after)
        return after


def _closure(states: list[_State]) -> frozenset[_State]:
    reached = set(states)
    for state in (pending := list(reached)):
        if not state.characters:
            pending += [successor for successor in state.successors if successor not in reached]
            reached.update(state.successors)
    return frozenset(state for state in reached if state.characters or not state.successors)


def _moves(states: frozenset[_State]) -> Iterator[frozenset[_State]]:
    successors: dict[int, list[_State]] = defaultdict(list)
    for state in states:
        successors[state.characters] += state.successors
    classes = [_union(successors)]  # of characters that no state here tells apart
    for characters in successors:
        classes = [half for each in classes for half in (each & characters, each & ~characters) if half]
    for each in classes:
        yield _closure([state for characters in successors if characters & each for state in successors[characters]])


class _Writer:
    """Gives each node a line of its own, since llguidance limits the depth of brackets."""

    def __init__(self, whole: set[Node]) -> None:
        self._whole = whole
        self._names: dict[tuple[Node, bool], str] = {}
        self._lines: list[str] = []

    def write(self, root: Node) -> str:
        return "\n".join([f"start: {self._name(root, in_lexeme=False)}", *self._lines])

    def _name(self, node: Node, *, in_lexeme: bool) -> str:
        if isinstance(node, Token):
            return f"<[{'^' * node.is_negated}{node.id}]>"
        if isinstance(node, Characters):
            return f"/{_pattern(node)}/"
        key = node, in_lexeme or node in self._whole
        if key not in self._names:
            name = self._names[key] = f"{'T' if key[1] else 'r'}{len(self._names)}"
            self._lines.append(f"{name}: {self._body(node, in_lexeme=key[1])}")
        return self._names[key]

    def _body(self, node: Sequence | Choice | Repeat, *, in_lexeme: bool) -> str:
        if isinstance(node, Repeat):
            return f"{self._name(node.part, in_lexeme=in_lexeme)}{{{node.least},{node.most or ''}}}"
        text = [part for part in node.parts if isinstance(part, Characters)]
        if in_lexeme and isinstance(node, Sequence) and text and text == node.parts:
            return f"/{''.join(map(_pattern, text))}/"
        names = [self._name(part, in_lexeme=in_lexeme) for part in node.parts]
        return (" | " if isinstance(node, Choice) else " ").join(names) or '""'


def _pattern(characters: Characters) -> str:
    spans = ["-".join(rf"\x{{{end:x}}}" for end in sorted(set(span))) for span in characters.ranges]
    return spans[0] if len(spans) == 1 and "-" not in spans[0] else f"[{''.join(spans)}]"
