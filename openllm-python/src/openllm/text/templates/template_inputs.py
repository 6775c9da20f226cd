"""Caps on what a caller gives a chat template, which is a program that may walk and print all of it."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import NoReturn

from openllm_core.exceptions import ValidationError

MAX_DEPTH = 200
MAX_VALUES = 2**20
MAX_CHARACTERS = 2**25

_INDENT = 4
"""Templates print JSON with up to this many spaces for each level, so a small, deep value can be a huge text."""
_MAX_BITS = 14_000
"""Python refuses to print a whole number of more than 4,300 digits."""


def check_input(given: object, param: str) -> None:
    """Refuse what is too deep or too large, or cannot be written as text. A value that holds itself is too deep."""
    level, num_values, num_characters = [given], 1, 0
    for depth in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            num_characters += depth * _INDENT
            if isinstance(value, str):
                num_characters += len(value)
                _check_unicode(value, param)
            elif isinstance(value, int) and value.bit_length() > _MAX_BITS:
                _refuse(param, "holds a number with too many digits")
            elif isinstance(value, Mapping | Sequence | Set):
                if (num_values := num_values + len(value)) > MAX_VALUES:
                    _refuse(param, f"holds more than {MAX_VALUES} values")
                inner += _contents(value)
            if num_characters > MAX_CHARACTERS:
                _refuse(param, f"would take more than {MAX_CHARACTERS} characters in the prompt")
        if not (level := inner):
            return
    _refuse(param, f"is nested more than {MAX_DEPTH} levels deep")


def _contents(container: Collection[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _check_unicode(text: str, param: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        surrogate = f"the lone surrogate {text[error.start]!a}"
        _refuse(
            param, f"is not valid Unicode: it holds {surrogate}, half of an emoji or such. Cut text between characters"
        )


def _refuse(param: str, reason: str) -> NoReturn:
    raise ValidationError(f"{param} {reason}.", param=param)
