"""Turn values from Python, JSON, flags and variables into a field's type. Nothing is rounded or guessed.

cattrs' own hooks take "false" for True and 1.5 for 1. pydantic takes True for 1, and reads no list from text.
"""

import json
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NewType, get_args, get_origin

import cattrs

ByteSize = NewType("ByteSize", int)
"""A number of bytes, which may be written with a unit, as in `2GiB` or `500MB`."""

_SWITCH_WORDS = dict.fromkeys(["1", "true", "yes", "on"], True) | dict.fromkeys(["0", "false", "no", "off"], False)
_SIZE = re.compile(r"(?P<number>\d+(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<binary>i)?)?b?")


def structure(value: object, annotation: Any) -> Any:
    """Return `value` as the annotated type, or raise ValueError or TypeError."""
    return _converter.structure(value, annotation)


def _to_bool(value: object, _: object) -> bool:
    word = str(value).strip().lower()
    if word not in _SWITCH_WORDS:
        raise ValueError(value)
    return _SWITCH_WORDS[word]


def _to_int(value: Any, _: object) -> int:
    if isinstance(value, str):
        return int(value)
    if not _to_float(value, float).is_integer():
        raise ValueError(value)
    return int(value)


def _to_float(value: Any, _: object) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real) or not math.isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def _to_str(value: object, _: object) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(value)
    return str(os.fspath(value))


def _to_bytes(value: object, _: object) -> int:
    if not isinstance(value, str):
        return _to_int(value, int)
    size = _SIZE.fullmatch(value.strip().lower())
    if size is None:
        raise ValueError(value)
    power = " kmgt".index(size["prefix"] or " ")
    return int(float(size["number"]) * (1024 if size["binary"] else 1000) ** power)


def _to_tuple(value: object, annotation: Any) -> tuple[Any, ...]:
    item_type = get_args(annotation)[0]
    if isinstance(value, str) and item_type is not str:
        value = json.loads(value if value.lstrip().startswith("[") else f"[{value}]")
    if isinstance(value, Mapping | bytes):
        raise TypeError(value)
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if item_type is int:  # a repeated flag may hold several ids each time
        items = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
    return tuple(structure(item, item_type) for item in items)


def _to_dict(value: object, annotation: Any) -> dict[Any, Any]:
    key_type, item_type = get_args(annotation)
    if isinstance(value, str):
        value = json.loads(value)
    if not isinstance(value, Mapping):
        raise TypeError(value)
    return {structure(key, key_type): structure(item, item_type) for key, item in value.items()}


def _to_list(value: object, annotation: Any) -> list[Any]:
    return list(_to_tuple(value, annotation))


def _to_number_or_word(value: object, _: object) -> float | str:
    return value if isinstance(value, str) else _to_float(value, float)


_converter = cattrs.Converter(detailed_validation=False)
_converter.register_structure_hook(int, _to_int)
_converter.register_structure_hook(bool, _to_bool)
_converter.register_structure_hook(float, _to_float)
_converter.register_structure_hook(str, _to_str)
_converter.register_structure_hook_func(lambda annotation: annotation is ByteSize, _to_bytes)
_converter.register_structure_hook_func(lambda annotation: get_origin(annotation) is tuple, _to_tuple)
_converter.register_structure_hook_func(lambda annotation: get_origin(annotation) is list, _to_list)
_converter.register_structure_hook_func(lambda annotation: get_origin(annotation) is dict, _to_dict)
_converter.register_structure_hook(float | str, _to_number_or_word)
