"""Tool calls written as JSON objects, `{"name": ..., "arguments": {...}}`, as most formats hold them."""

import json
from collections.abc import Callable
from typing import Any

from openllm.text.replies.cursor import Cursor, Reading, discard
from openllm.text.replies.reply import Reply

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")


def read_json_calls(cursor: Cursor, reply: Reply, *, marked: bool) -> Reading[bool]:
    """Read a call, several, or an array of them. If there is none, leave the text unread.

    Unless a marker has announced it, an object is a call only if it names one of the tools and has arguments.
    """
    before = yield from cursor.space()
    if in_array := (yield from cursor.take("[")):
        before += in_array + (yield from cursor.space())
    found = False
    while (yield from _read_call(cursor, reply, marked=marked)):
        found = True
        before = yield from cursor.space()
        if (yield from cursor.take(",", ";")):
            before = yield from cursor.space()
    if not (found and in_array and (yield from cursor.take("]"))):
        cursor.put_back(before)
    return found


def _read_call(cursor: Cursor, reply: Reply, *, marked: bool) -> Reading[bool]:
    if not (yield from cursor.take("{")):
        return False
    seen = ["{"]

    def is_tool(name: object) -> bool:
        return isinstance(name, str) and (name in reply.tools or (marked and bool(name)))

    name, early_arguments = None, None
    while (key := (yield from _read_key(cursor, seen))) is not None:
        if key in _ARGUMENT_KEYS and name:
            yield from _stream_call(cursor, reply, name)
            return True
        if not marked and key not in ("name", "type", *_ARGUMENT_KEYS):
            break  # An answer in JSON: let it stream.
        value = yield from _read_value(cursor, seen)
        if key in _ARGUMENT_KEYS:
            early_arguments = value
        elif key in _NAME_KEYS and not is_tool(name := _parse(value)):
            break
    else:
        if name and (marked or early_arguments) and (yield from cursor.take("}")):
            reply.begin_call(name)
            reply.arguments(_unquote(early_arguments or "{}"))
            return True
    cursor.put_back("".join(seen))
    return False


def _stream_call(cursor: Cursor, reply: Reply, name: str) -> Reading[None]:
    reply.begin_call(name)
    yield from read_arguments(cursor, reply.arguments)
    while (yield from _read_key(cursor, [])) is not None:
        yield from cursor.json_value(discard)
    yield from cursor.take("}")


def read_arguments(cursor: Cursor, sink: Callable[[str], None]) -> Reading[None]:
    if (yield from cursor.peek("{")):
        yield from cursor.json_value(sink)
    else:
        sink(_unquote((yield from _read_value(cursor, []))))


def _read_key(cursor: Cursor, seen: list[str]) -> Reading[Any]:
    """Read an object's next key, up to its value. Give None if none follows."""
    seen.append((yield from cursor.space()))
    seen.append((yield from cursor.take(",")) or "")
    seen.append((yield from cursor.space()))
    if not (yield from cursor.peek('"')):
        return None
    key = yield from _read_value(cursor, seen)
    seen.append((yield from cursor.space()))
    if not (yield from cursor.take(":")):
        return None
    seen.append(":" + (yield from cursor.space()))
    return _parse(key)


def _read_value(cursor: Cursor, seen: list[str]) -> Reading[str]:
    start = len(seen)
    yield from cursor.json_value(seen.append)
    return "".join(seen[start:])


def _unquote(arguments: str) -> str:
    """Some models put the arguments in a string, as OpenAI's API does, and some give null for none."""
    if arguments == "null":
        return "{}"
    text = _parse(arguments) if arguments.startswith('"') else None
    return arguments if text is None else text


def _parse(source: str) -> Any:
    try:
        value = json.loads(source)
        if isinstance(value, str):
            value.encode()  # An escape may spell half an emoji, which cannot be sent.
    except (ValueError, RecursionError):
        return None
    return value
