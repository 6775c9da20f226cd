"""A message's content once it is read: a string, or with images a list of parts, which can be read again."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from openllm.text.images.picture import Picture

Piece = str | Picture
Content = str | list[Mapping[str, Any]]


def content_of(pieces: Iterable[object]) -> Content:
    """Texts that touch are joined. All else is an image, which a server may not have opened yet."""
    parts: list[Mapping[str, Any]] = []
    for is_text, group in itertools.groupby(filter(None, pieces), lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": "".join(map(str, group))})
        else:
            parts += [{"type": "image", "image": picture} for picture in group]
    return parts if any(part["type"] == "image" for part in parts) else text_in(parts)


def pieces_in(content: Content) -> list[Piece]:
    return [content] if isinstance(content, str) else [part[part["type"]] for part in content]


def text_in(content: Content) -> str:
    return "".join(piece for piece in pieces_in(content) if isinstance(piece, str))


def with_text(content: Content, text: str) -> Content:
    """The images stay. Unless the text is the same, it all stands where the last of the old one did."""
    if text == text_in(content):
        return content
    pieces = pieces_in(content)
    last = max((place for place, piece in enumerate(pieces) if isinstance(piece, str)), default=len(pieces))
    return content_of([*(piece for piece in pieces[:last] if not isinstance(piece, str)), text, *pieces[last + 1 :]])


def with_text_end(content: Content, length: int) -> Content:
    """All the images, and the last `length` characters."""
    kept: list[Piece] = []
    num_dropped = max(0, len(text_in(content)) - length)
    for piece in pieces_in(content):
        if isinstance(piece, str):
            piece, num_dropped = piece[num_dropped:], max(0, num_dropped - len(piece))
        kept.append(piece)
    return content_of(kept)


def pictures_in(content: Content) -> list[Picture]:
    return [piece for piece in pieces_in(content) if isinstance(piece, Picture)]
