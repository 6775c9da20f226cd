"""Every kind of constraint as a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable
from typing import Any

import llguidance

from openllm.engine.constraints.gbnf import is_gbnf, read_gbnf
from openllm.engine.constraints.lexemes import write_lark
from openllm.engine.constraints.schemas import enforceable
from openllm_core.backend import Constraint

_COMPACT = {
    # Given free whitespace, a small model may write nothing else. One optional space keeps the usual style open.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
_SCHEMA_OR_WHAT_HIDES_ONE = re.compile(
    r'(?P<schema>%json\s*)|(?:#|//)[^\n]*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|<[^<>\s]+>'
)


def to_lark(constraint: Constraint, token_id: Callable[[str], int], style: dict[str, Any] | None = None) -> str:
    """`style` is llguidance's options for JSON. Raises `ValueError`, with the cause."""
    source = constraint.source
    if half := re.search("[\ud800-\udfff]", source):
        raise ValueError(f"it holds half of a character, {half[0]!a}. Send the whole surrogate pair.")
    if constraint.kind == "regex":
        return _from_regex(source)
    source = source.removeprefix("\ufeff")
    if constraint.kind == "json_schema":
        return f"start: %json {_written(json.loads(source), style or _COMPACT)}"
    if is_gbnf(source):
        return write_lark(read_gbnf(source, token_id))
    if source.lstrip().startswith("{"):  # llguidance would take it for a format of its own.
        raise ValueError("it is neither Lark nor GBNF. Give a JSON schema as json_schema.")
    return _with_enforceable_schemas(source)


def _from_regex(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise ValueError("it ends with a backslash that escapes nothing.")
    return f"start: /{llguidance.regex_to_lark(pattern, '')}/" if pattern else 'start: ""'


def _with_enforceable_schemas(lark: str) -> str:
    parts, copied, searched = [], 0, 0
    while found := _SCHEMA_OR_WHAT_HIDES_ONE.search(lark, searched):
        searched = found.end()
        if found["schema"]:
            schema, searched = json.JSONDecoder().raw_decode(lark, found.end())
            style = schema.get("x-guidance") if isinstance(schema, dict) else None
            parts += [lark[copied : found.end()], _written(schema, style if isinstance(style, dict) else {})]
            copied = searched
    return "".join([*parts, lark[copied:]])


def _written(schema: Any, style: dict[str, Any]) -> str:
    return json.dumps(enforceable(schema, style), allow_nan=False)
