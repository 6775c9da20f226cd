"""Image files, as people type their paths or drop them on a terminal."""

import contextlib
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import click

from openllm_core.exceptions import NotFoundError, UnsupportedError

image_flag = click.option(
    "--image",
    "images",
    type=click.Path(allow_dash=True, readable=False),
    metavar="FILE",
    multiple=True,
    help="An image to ask about, or - for standard input. Repeatable.",
)

_NAME_END = re.compile(r"""\.(?:png|jpe?g|webp|gif|hei[cf]|avif|tiff?|bmp)\b['"]?""", re.IGNORECASE)
"""With formats that are refused, or a model would be left to guess at a photo from its name."""
_WORD_START = re.compile(r"(?<![^\s(])\S")
_LONGEST_PATH = 1024


def image_at(text: str) -> Path | bytes:
    if text == "-":
        return sys.stdin.buffer.read()
    if path := _find_file(text):
        return path
    if re.match("https?://", text):
        raise UnsupportedError("An image must be a file, since no URL is fetched. Download it first.", param="image")
    raise NotFoundError(f"There is no image file {text[:200]!r}.")


def split_at_images(line: str) -> list[str | Path]:
    """Its texts, and between them the image files that it names."""
    pieces: list[str | Path] = []
    position = 0
    for end in (match.end() for match in _NAME_END.finditer(line)):
        for word in _WORD_START.finditer(line, max(position, end - _LONGEST_PATH), end):
            if path := _find_file(line[word.start() : end]):
                pieces += [line[position : word.start()].strip(), path]
                position = end
                break
    return [*filter(None, [*pieces, line[position:].strip()])] if pieces else [line]


def _find_file(text: str) -> Path | None:
    for reading in _readings(text):
        with contextlib.suppress(OSError, RuntimeError):  # Too long for a name; no such user.
            if (path := Path(reading).expanduser()).exists() and not path.is_dir():  # A shell's `<(...)` is a pipe.
                return path
    return None


def _readings(text: str) -> Iterator[str]:
    """Terminals drop a path in quotes, with backslashes before its spaces, or as a URL."""
    yield text
    yield (bare := text.strip().strip("'\""))
    with contextlib.suppress(ValueError):
        if len(words := shlex.split(text)) == 1:
            yield words[0]
    if bare.startswith(("file:///", "file://localhost/")):
        from urllib.request import url2pathname

        yield url2pathname(urlsplit(bare).path)
