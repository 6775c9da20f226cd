"""Rewriting JSON schemas for constraints, in the library and in the clients."""

from collections.abc import Iterator, Mapping
from typing import Any

from openllm_core.exceptions import ValidationError

Schema = Mapping[str, Any]

_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not")
_ADD_PROPERTIES = frozenset(["anyOf", "oneOf", "$ref", "if"])
_MAX_DEPTH = 200


def closed(schema: Schema) -> dict[str, Any]:
    """The schema of a class or of a function's parameters, with only the properties that it lists.

    JSON Schema allows others by default, and a model that may invent them can go on until its limit.
    """
    copy = _copy(schema)
    parts = list(_parts(copy))
    if any("allOf" in part or ("properties" in part and _ADD_PROPERTIES & part.keys()) for part in parts):
        return copy  # One object's properties may be listed in several places.
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        is_described = isinstance(listed, dict) and (listed or part is copy) and isinstance(required, list)
        if is_described and all(str(name) in part["properties"] for name in required):
            part.setdefault("additionalProperties", False)
    return copy


def moved(schema: Schema, place: str) -> dict[str, Any]:
    """The schema, with its references to its own parts still right when it lies at `place` within another."""
    copy = _copy(schema)
    own_id = copy.pop("$id", "")
    for part in _parts(copy):
        if isinstance(target := part.get("$ref"), str):
            address, _, pointer = target.partition("#")
            if address in ("", own_id) and pointer[:1] in ("", "/"):
                part["$ref"] = place + pointer
    return copy


def _parts(schema: object) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts([schema.get(key) for key in _HOLD_SCHEMAS])
        yield from _parts(
            [[*named.values()] for key in _HOLD_SCHEMAS_BY_NAME if isinstance(named := schema.get(key), dict)]
        )


def _copy(schema: Schema, depth: int = 0) -> dict[str, Any]:
    """Unlike `deepcopy`, it gives a part that is used twice two copies, so that each is rewritten once."""
    return {key: _copy_value(value, depth + 1) for key, value in schema.items()}


def _copy_value(value: Any, depth: int) -> Any:
    if depth > _MAX_DEPTH:
        raise ValidationError(f"The schema nests more than {_MAX_DEPTH} levels deep, or holds itself: use $ref.")
    if isinstance(value, list | tuple):
        return [_copy_value(item, depth + 1) for item in value]
    return _copy(value, depth) if isinstance(value, Mapping) else value
