"""A prompt with places for a row's cells."""

import re
from collections.abc import Callable

_NAME = r"""[^{}"\s][^{}"\n]*"""
_PIECE = re.compile(rf"\\(?P<brace>\{{)|\{{\{{ *(?P<double>{_NAME})\}}\}}|\{{ *(?P<single>{_NAME})\}}")


class PromptTemplate:
    """`{name}` and `{{ name }}` are places. Braces around a quote are text, so an example of JSON needs no escapes."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.names = [_name_in(piece) for piece in _PIECE.finditer(text) if not piece["brace"]]

    def fill(self, text_of: Callable[[str], str]) -> str:
        """In one pass, so that braces in a cell stay as they are."""
        return _PIECE.sub(lambda piece: piece["brace"] or text_of(_name_in(piece)), self.text)


def _name_in(piece: re.Match[str]) -> str:
    return (piece["double"] or piece["single"]).strip()
