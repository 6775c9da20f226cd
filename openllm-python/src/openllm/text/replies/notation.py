"""The notation in which reply formats are described.

It is the text as a model writes it, with fields such as `{name}`. A line break stands for any gap, or none.
"""

import functools
import re
from collections.abc import Mapping

import regex

FIELD = re.compile(r"\{(name|key|id|index|type|is_string)\}")
GAP = re.compile(r"\n\s*")


@functools.cache
def pattern_of(notation: str) -> "regex.Pattern[str]":
    """It is lenient about all space, and reads none at its end."""
    parts = FIELD.split(notation.rstrip())
    texts = [r"\s*+".join(map(regex.escape, re.split(r"\s+", text))) for text in parts[::2]]
    fields = [f"(?P<{name}>{_field_pattern(name, then)})" for name, then in zip(parts[1::2], parts[2::2], strict=True)]
    after_last_field = r"(?=\s*[<{])" if fields and not texts[-1] else ""
    return regex.compile("".join(map(str.__add__, texts, [*fields, after_last_field])))


def _field_pattern(name: str, then: str) -> str:
    """It is possessive, since `regex` takes a lazy match for a partial one while the field could go on."""
    if name not in ("name", "key", "id"):
        return "[a-z0-9]{1,10}+"
    ends = regex.escape((then[:1] or "{") + "[" * (name == "name"))
    return f'(?!/)[^\n<>"{ends}]{{1,200}}+'


def fill(notation: str, fields: Mapping[str, object]) -> str:
    return FIELD.sub(lambda field: str(fields[field[1]]), notation)


def lead_of(notation: str) -> str:
    """The fixed text with which it starts, up to any JSON."""
    return re.split(rf'{FIELD.pattern}|\n|\{{"', notation)[0].removesuffix("[")
