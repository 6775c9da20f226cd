"""An argument's value, from a format that does not write it in JSON."""

import ast
import json
import math
import re
import warnings
from typing import Any

from openllm.text.replies.cursor import Cursor, Reading
from openllm.text.replies.formats import Pairs, json_type
from openllm.text.replies.notation import fill, pattern_of
from openllm.text.replies.parameters import Parameter

_WORDS = {"True": "true", "False": "false", "None": "null"}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_AFTER_VALUE = (",", ":", *_CLOSERS.values())
_MAX_DEPTH = 50
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\[\\/"'bfnrt]""")


def typed(text: str, parameter: Parameter, pairs: Pairs, depth: int = 0) -> Any:
    """What unquoted text stands for. It stays text unless it spells a value that the parameter may have."""
    types = parameter.types
    if "{key}" in pairs.end and depth < _MAX_DEPTH and (members := _nested_tags(text, pairs)):
        if "array" in types or ("object" not in types and all(key == "item" for key, _ in members)):
            return [typed(value, parameter.item(), pairs, depth + 1) if value else None for _, value in members]
        return {key: typed(value, parameter.member(key), pairs, depth + 1) for key, value in members}
    if text in parameter.choices:
        return text
    value = _parse(text)
    kind = json_type(value)
    if kind == "string":
        return value if parameter.is_restricted or value in parameter.choices else text
    fits = kind in types or (isinstance(value, int) and kind == "number" and "integer" in types)
    return value if fits or "string" not in types else text


def _parse(text: str) -> Any:
    """As JSON or as Python. What is neither is given back."""
    for parse in (_from_json, _from_python):
        try:
            value = parse(text.strip())
            # Neither 1e999 nor half an emoji can be sent.
            return json.loads(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return text


def _from_json(text: str) -> Any:
    return json.loads(_WORDS.get(text, text), parse_constant=lambda _: math.nan)


def _from_python(text: str) -> Any:
    if not text.startswith(("[", "{")):
        raise ValueError
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        return ast.literal_eval(text)


def _nested_tags(text: str, pairs: Pairs) -> list[tuple[str, str]]:
    members, position = [], 0
    while opening := pattern_of(pairs.key).match(text, position):
        closing, depth = fill(pairs.end, opening.groupdict()), 1
        for tag in re.compile(f"{re.escape(opening[0])}|{re.escape(closing)}").finditer(text, opening.end()):
            if not (depth := depth + (-1 if tag[0] == closing else 1)):
                members.append((opening["key"], text[opening.end() : tag.start()]))
                position = tag.end()
                break
        else:
            return []
    return members


def read_literal(cursor: Cursor, quote: str, depth: int = 0) -> Reading[Any]:
    """A value in JSON, in Python, or with strings between two `quote`s, in which nothing is escaped."""
    yield from cursor.space()
    if quote and (yield from cursor.take(quote)):
        return (yield from cursor.text_until(quote))[0]
    if mark := (yield from cursor.take('"', "'")):
        return (yield from _read_string(cursor, mark))
    if depth < _MAX_DEPTH and (opener := (yield from cursor.take(*_CLOSERS))):
        items = []
        while not (yield from cursor.take_after_space(*_CLOSERS.values())) and cursor.unread:
            items.append((yield from read_literal(cursor, quote, depth + 1)))
            yield from cursor.take_after_space(",", ":")
        keys = (key if isinstance(key, str) else json.dumps(key) for key in items[::2])
        return dict(zip(keys, items[1::2], strict=False)) if opener == "{" else items
    word, after = yield from cursor.text_until(*_AFTER_VALUE)
    cursor.put_back(after or "")
    return _parse(word.strip())


def _read_string(cursor: Cursor, mark: str) -> Reading[str]:
    """Some templates escape no quotes, so a string ends only at one that a value's end follows."""
    source = ""
    while True:
        text, found = yield from cursor.text_until(mark, "\\")
        source += text
        if found == "\\":
            source += found + (yield from cursor.character())
            continue
        space = yield from cursor.space()
        if not cursor.unread or (yield from cursor.peek(*_AFTER_VALUE)):
            return _ESCAPE.sub(_unescaped, source)
        source += mark + space


def _unescaped(escape: re.Match[str]) -> str:
    return "'" if escape[0] == "\\'" else str(json.loads(f'"{escape[0]}"')).encode(errors="replace").decode()
