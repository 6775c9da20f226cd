"""The names of columns, which people spell loosely and use twice."""

import unicodedata
from collections.abc import Container, Sequence

from openllm_core.suggestions import did_you_mean

_MOST_LISTED = 20


def places_of(name: str, headings: Sequence[str]) -> list[int]:
    """Of the headings that are the name or, if none is, that differ from it only in case and spacing."""
    exact = [place for place, heading in enumerate(headings) if heading == name]
    return exact or [place for place, heading in enumerate(headings) if _plain(heading) == _plain(name)]


def _plain(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def hint_for(name: str, headings: Sequence[str]) -> str:
    listed = ", ".join(repr(heading[:40]) for heading in headings[:_MOST_LISTED])
    return did_you_mean(name, headings) or f" It has {listed or 'none'}."


def unused_name(name: str, taken: Container[str]) -> str:
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
