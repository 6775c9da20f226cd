"""What a tool's schema says of one parameter. Nobody has checked that the schema is a valid one."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from openllm.text.replies.formats import json_type

_RESTRICT_TEXT = frozenset(["pattern", "format", "minLength", "maxLength"])
_MAX_ALTERNATIVES = 1000


class Parameter(NamedTuple):
    schema: Any
    root: Any

    def alternatives(self) -> Iterator[Mapping[str, Any]]:
        """The schema and all that it refers to or combines."""
        pending, seen = [self.schema], set[int]()
        while pending and len(seen) < _MAX_ALTERNATIVES:
            if isinstance(part := pending.pop(), Mapping) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending += [each for key in ("anyOf", "oneOf", "allOf") for each in _as_list(part.get(key))]
                pending.append(self._target(part.get("$ref")))

    def member(self, key: str) -> "Parameter":
        listed = [part.get("properties") for part in self.alternatives()]
        found = [each[key] for each in listed if isinstance(each, Mapping) and key in each]
        others = [part.get("additionalProperties") for part in self.alternatives()]
        return Parameter({"anyOf": found or others}, self.root)

    def item(self) -> "Parameter":
        return Parameter({"anyOf": [part.get("items") for part in self.alternatives()]}, self.root)

    @property
    def choices(self) -> list[Any]:
        return [value for part in self.alternatives() for value in _choices(part)]

    @property
    def types(self) -> set[str]:
        named = {kind for part in self.alternatives() for kind in _as_list(part.get("type")) if isinstance(kind, str)}
        return named.union(map(json_type, self.choices))

    @property
    def is_restricted(self) -> bool:
        """Only JSON's grammar can hold a text to a pattern, a format or a length, so it may come in quotes."""
        return any(_RESTRICT_TEXT & part.keys() for part in self.alternatives())

    @property
    def takes_any_text(self) -> bool:
        parts = [part for part in self.alternatives() if not _choices(part)]
        return not self.is_restricted and any("string" in _as_list(part.get("type")) for part in parts)

    def _target(self, reference: object) -> Any:
        if not isinstance(reference, str):
            return None
        address, _, pointer = reference.partition("#")
        named = [self.root.get(key) for key in ("$defs", "definitions")]
        resources = [each for group in named if isinstance(group, Mapping) for each in group.values()]
        own = (each for each in resources if isinstance(each, Mapping) and each.get("$id") in (address, reference))
        target = next(own, self.root)
        for key in unquote(pointer).split("/")[1:]:
            target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target


def _choices(part: Mapping[str, Any]) -> Sequence[Any]:
    return [part["const"]] if "const" in part else _as_list(part.get("enum", []))


def _as_list(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]
