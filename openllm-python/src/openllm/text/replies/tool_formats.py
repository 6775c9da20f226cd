"""The ways in which models write tool calls, and how a chat template shows which is its model's."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from openllm.text.replies.cursor import Cursor, Reading, discard
from openllm.text.replies.json_calls import read_arguments, read_json_calls
from openllm.text.replies.reply import ReadBody, Reply

CALL, END_CALL = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"
_PYTHON_TAG = "<|python_tag|>"
_TOOL_CALLS, _CALL_ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"


class ToolFormat(NamedTuple):
    read_body: ReadBody
    markers: tuple[str, ...]
    """The parser must see these, even where they are special tokens."""


def read_bare_calls(cursor: Cursor, reply: Reply) -> Reading[None]:
    """A reply that is either calls in JSON or text."""
    yield from read_json_calls(cursor, reply, marked=False)
    yield from cursor.until((), reply.text)


def read_forced_calls(cursor: Cursor, reply: Reply) -> Reading[None]:
    """A reply that a constraint made calls. One that was cut before a call began is not text either."""
    yield from read_json_calls(cursor, reply, marked=True)
    yield from cursor.until((), discard)


def _read_tagged(cursor: Cursor, reply: Reply) -> Reading[None]:
    """`<tool_call>` holds JSON in Hermes and Qwen, and further tags in Qwen3-Coder."""
    while (yield from cursor.until([CALL], reply.text)):
        space = yield from cursor.space()
        if (yield from _read_function(cursor, reply)) or (yield from read_json_calls(cursor, reply, marked=True)):
            yield from cursor.space()
            yield from cursor.take(END_CALL)
        else:
            reply.text(CALL + space)


def _read_function(cursor: Cursor, reply: Reply) -> Reading[bool]:
    if not (yield from cursor.take(_FUNCTION)):
        return False
    name, closed = yield from _read_up_to(cursor, ">")
    if not closed:
        cursor.unread = _FUNCTION + name
        return False
    reply.begin_call(name)
    reply.arguments("{")
    separator = ""
    while (tag := (yield from cursor.until([_PARAMETER, _END_FUNCTION, END_CALL], discard))) == _PARAMETER:
        key, _ = yield from _read_up_to(cursor, ">")
        reply.arguments(f"{separator}{_to_json(key)}: ")
        yield from _read_parameter(cursor, reply, reply.tools.get(name, {}).get("properties", {}).get(key))
        separator = ", "
    if tag:
        reply.arguments("}")
    return True


def _read_parameter(cursor: Cursor, reply: Reply, schema: Any) -> Reading[None]:
    """A value stands unquoted on lines of its own, so only the schema tells the string `1` from the number."""
    ends = ["\n" + _END_PARAMETER, _END_PARAMETER]
    types = _types(schema)
    yield from cursor.take("\n")
    if types == {"string"}:  # Such a value may be a whole file, so it streams.
        reply.arguments('"')
        if (yield from cursor.until(ends, lambda text: reply.arguments(_to_json(text)[1:-1]))):
            reply.arguments('"')
    else:
        text, _ = yield from _read_up_to(cursor, *ends)
        reply.arguments(_to_json(_typed_value(text, types)))


def _types(schema: Any) -> set[str]:
    if not isinstance(schema, Mapping):
        return set()
    options = [option for key in ("anyOf", "oneOf") for option in _as_list(schema.get(key))]
    return {kind for kind in _as_list(schema.get("type")) if isinstance(kind, str)}.union(*map(_types, options))


def _as_list(value: Any) -> Sequence[Any]:
    """Nobody has checked that the schema is a valid one."""
    return value if isinstance(value, list | tuple) else [value]


def _typed_value(text: str, types: set[str]) -> Any:
    source = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    try:
        value = json.loads(source, parse_constant=str)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Neither 1e999 nor half an emoji can be sent.
    except (ValueError, RecursionError):
        return text
    return text if types == {"string", "null"} and value is not None else value


def _read_llama3(cursor: Cursor, reply: Reply) -> Reading[None]:
    yield from read_json_calls(cursor, reply, marked=False)
    while (yield from cursor.until([_PYTHON_TAG], reply.text)):
        yield from read_json_calls(cursor, reply, marked=True)


def _read_mistral(cursor: Cursor, reply: Reply) -> Reading[None]:
    """The marker comes before an array of calls, or in newer models before each `name[ARGS]{...}`."""
    while (yield from cursor.until([_TOOL_CALLS], reply.text)):
        if (yield from read_json_calls(cursor, reply, marked=True)):
            continue
        head, has_arguments = yield from _read_up_to(cursor, _ARGS)
        if has_arguments:
            reply.begin_call(head.partition(_CALL_ID)[0].strip())
            yield from cursor.space()
            yield from read_arguments(cursor, reply.arguments)
        else:
            reply.text(head)


def _read_up_to(cursor: Cursor, *markers: str) -> Reading[tuple[str, bool]]:
    pieces: list[str] = []
    marker = yield from cursor.until(markers, pieces.append)
    return "".join(pieces), marker is not None


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


TAGGED = ToolFormat(_read_tagged, (CALL, END_CALL))
LLAMA3 = ToolFormat(_read_llama3, (_PYTHON_TAG,))
MISTRAL = ToolFormat(_read_mistral, (_TOOL_CALLS, _CALL_ID, _ARGS))


def detect_tool_format(template: str) -> ToolFormat | None:
    """None if the template takes no tools, or teaches a format that we cannot read."""
    if not re.search(r"\btools\b", template):
        return None
    if _TOOL_CALLS in template:
        return MISTRAL
    if CALL in template and "<arg_key>" not in template:  # GLM fills the same tag in a way of its own.
        return TAGGED
    if "ipython" in template:
        return LLAMA3
    return None
