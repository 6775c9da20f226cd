"""A constraint of the kind `reply`: a Lark grammar with holes for the tools' schemas and the answer's constraint."""

import json
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from openllm.engine.constraints.lark import to_lark
from openllm.engine.constraints.messages import ConstraintError, one_line, refusal
from openllm.engine.constraints.schemas import parts_of
from openllm_core.backend import Constraint

_SPACED = {"whitespace_pattern": r"[ \t\r\n]{1,40}"}
"""For JSON that the prompt has begun, in a style of its own."""
_STRUCTURE = frozenset(
    ["properties", "required", "items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "$ref"]
)
_HARMLESS = frozenset(["$defs", "definitions", "$id", "$anchor", "title", "description", "default"])

FindFault = Callable[[Constraint], str | None]


class _Hole(NamedTuple):
    rule: str
    kind: Literal["json_schema", "regex", "grammar"]
    source: str
    tool: str | None
    fallback: str | None
    """The schema of last resort, for a tool that is not strict."""


class ReplyConstraint:
    def __init__(self, source: str) -> None:
        fields = json.loads(source)
        self._lark: str = fields["lark"]
        self._holes = [_Hole(*hole) for hole in fields["holes"]]
        self.begun: str = fields["begun"]
        """The start of the output, which is in the prompt already."""

    def to_lark(self, token_id: Callable[[str], int], find_fault: FindFault) -> str:
        rules = []
        for hole in self._holes:
            lark = to_lark(_enforceable(hole, find_fault), token_id, _SPACED if self.begun else None)
            body = lark.removeprefix("start: ") if hole.kind == "json_schema" else f"%lark {{\n{lark}\n}}"
            rules.append(f"{hole.rule}: {body}")
        return "\n".join([self._lark, *rules])


def _enforceable(hole: _Hole, find_fault: FindFault) -> Constraint:
    constraint = Constraint(hole.kind, hole.source)
    if not (fault := find_fault(constraint)):
        return constraint
    if hole.fallback is not None:
        looser = (Constraint("json_schema", source) for source in _loosened(json.loads(hole.source), find_fault))
        return next((each for each in looser if not find_fault(each)), Constraint("json_schema", hole.fallback))
    if hole.tool is None:
        raise refusal(constraint, fault)
    message = f"The parameters of the strict tool {hole.tool!r} cannot be enforced: {one_line(fault)}"
    raise ConstraintError(message, param="tools")


def _loosened(schema: Any, find_fault: FindFault) -> Iterator[str]:
    """First without the keywords that fail alone, and then with nothing but its types and its structure."""
    parts = list(parts_of(schema))
    for part in parts:
        if "oneOf" in part and "anyOf" not in part:
            part["anyOf"] = part.pop("oneOf")
        for key in part.keys() - _STRUCTURE - _HARMLESS:
            if find_fault(Constraint("json_schema", json.dumps({key: part[key]}))):
                del part[key]
                if key == "patternProperties":
                    part.pop("additionalProperties", None)
    yield json.dumps(schema)
    for part in parts:
        for key in part.keys() - _STRUCTURE - _HARMLESS - {"type", "enum", "const"}:
            del part[key]
    yield json.dumps(schema)
