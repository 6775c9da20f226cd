"""Writes the rules of a reply's grammar. A marker that is one of the model's tokens must be that token."""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence

from openllm.text.replies.formats import to_json
from openllm.text.replies.notation import FIELD, GAP
from openllm_core.backend import Constraint

_TERMINALS = r"""
ANY: /(?s:.+)/
GAP: /\n{1,2} {0,8}/
BREAK: /\n{1,2}/
SPACE: /\s+/
PROSE: /\p{L}(?s:.*)/
ID: /[a-zA-Z0-9]{9}/
INDEX: /[0-9]{1,3}/
"""
_JSON_SPACE = r'(?<=":) |(?<=",) |(?<=^,) '
_CHARACTERS_PER_TOKEN = 4
"""For a limit on a text whose end is no token."""


class LarkWriter:
    def __init__(self, tokens: Mapping[str, int], tag_ids: Collection[int]) -> None:
        """`tag_ids` are all the tokens that llguidance never takes for text."""
        self._tokens, self._tag_ids = tokens, tag_ids
        markers = map(re.escape, sorted(tokens, key=len, reverse=True))
        self._split = re.compile(
            f"({'|'.join([*markers, FIELD.pattern.replace('(', '(?:'), GAP.pattern, _JSON_SPACE])})"
        ).split
        self._numbers = itertools.count()
        self._rules: dict[tuple[str, str], str] = {}
        self._holes: dict[tuple[Constraint, str | None, str | None], str] = {}

    def new_name(self) -> str:
        return f"rule{next(self._numbers)}"

    def rule(self, body: str, name: str | None = None, attributes: str = "") -> str:
        return self._rules.setdefault((attributes, body), name or self.new_name())

    def lazy(self, body: str) -> str:
        """Text that ends as soon as it matches, whatever else might go on."""
        return self.rule(body, attributes="[lazy]")

    def optional(self, options: Sequence[str]) -> str:
        return f"({' | '.join(options)})?" if options else ""

    def hole(self, constraint: Constraint, tool: str | None = None, fallback: str | None = None) -> str:
        """A part that the engine translates. With a `fallback`, it loosens a schema that it cannot enforce."""
        return self._holes.setdefault((constraint, tool, fallback), self.new_name())

    def text(self, notation: str, *, exact: bool = False, **fields: str) -> str:
        """If `exact`, a line break is just that. The `fields` are text, whatever they hold."""
        items, literal = [], ""
        for piece in filter(None, self._split(notation)):
            field = FIELD.fullmatch(piece)
            if piece in self._tokens:
                item = f"<[{self._tokens[piece]}]>"
            elif field and field[1] not in fields:
                item = field[1].upper()
            elif GAP.fullmatch(piece) and not exact:
                item = "GAP?"
            elif piece == " " and not exact:
                item = '" "?'
            else:
                literal += fields[field[1]] if field else piece
                continue
            items += [to_json(literal), item] if literal else [item]
            literal = ""
        return " ".join([*items, to_json(literal)] if literal else items)

    def first_token(self, notation: str) -> int | None:
        return self._tokens.get(next(filter(None, self._split(notation)), ""))

    def free_text(
        self, exits: Mapping[str, str], *, may_end: bool, limit: int | None = None, has_rivals: bool = False
    ) -> str:
        """Any text up to one of the markers, and then what `exits` has for that marker.

        It `has_rivals` if other rules start with text in the same place. A range of tokens would always beat those.
        """
        exits = {self._from_first_token(marker): then for marker, then in exits.items()}
        token_ids = [self.first_token(marker) for marker in exits]
        if None not in token_ids and not has_rivals:
            token = f"<[^{','.join(map(str, sorted(set(token_ids) - {None}, key=str)))}]>" if exits else "<[*]>"
            tokens = "" if limit == 0 else f"{token}{{0,{limit}}}" if limit else f"{token}*"
            ways = " | ".join(f"{self.text(marker)} {then}" for marker, then in exits.items())
            return self.rule(f"{tokens} ({ways}){'?' * may_end}" if exits else tokens)
        text = "ANY?" if limit is None else f"/(?s:.{{0,{limit * _CHARACTERS_PER_TOKEN}}})/"
        options = [text] if may_end else []
        for token_id, (marker, then) in zip(token_ids, exits.items(), strict=True):
            first, *rest = filter(None, self._split(marker))
            start = self.lazy(f"{text} {to_json(first)}") if token_id is None else f"{text} <[{token_id}]>"
            options.append(f"{start} {self.text(''.join(rest))} {then}")
        others = _ranges(set(self._tag_ids).difference(token_ids))
        tags = f"(ANY? <[{others}]>)*" if others and limit is None else ""
        return self.rule(f"{tags} ({' | '.join(options)})")

    def _from_first_token(self, marker: str) -> str:
        """What stands before it, as the `<` in DeepSeek's tags, is ordinary text too, and must commit to nothing."""
        pieces = itertools.dropwhile(lambda piece: piece not in self._tokens, self._split(marker))
        return "".join(pieces) or marker

    def constraint(self, start: str, begun: str = "") -> Constraint:
        rules = [f"{name}{attributes}: {body}" for (attributes, body), name in self._rules.items()]
        holes = [[name, part.kind, part.source, tool, fallback] for (part, tool, fallback), name in self._holes.items()]
        lark = "\n".join([f"start: {start}", *rules]) + _TERMINALS
        return Constraint("reply", json.dumps({"lark": lark, "holes": holes, "begun": begun}))


def _ranges(numbers: Collection[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda ranked: ranked[1] - ranked[0])
    return ",".join(f"{run[0][1]}-{run[-1][1]}" for run in (list(run) for _, run in runs))
