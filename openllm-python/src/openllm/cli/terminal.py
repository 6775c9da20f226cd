"""Standard input and output. Data goes to standard output; notes and errors go to standard error."""

import io
import os
import re
import sys
from typing import TextIO

import click

from openllm_core.exceptions import ValidationError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def read_pipe() -> str:
    """What was piped in, without the line ends that close it. Empty if standard input is a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    problem = ValidationError("Standard input is not UTF-8 text. Save or convert it as UTF-8.")
    try:
        text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise problem from error
    if "\0" in text:
        raise problem
    return text.rstrip("\n")


def harmless(text: str) -> str:
    """The text without the control characters by which it could move the cursor or retitle the window."""
    return _CONTROL_CHARACTERS.sub("", text)


def styled(text: str, stream: TextIO, *, color: str | None = None, dim: bool = False) -> str:
    has_color = is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return click.style(text, fg=color, dim=dim or None) if has_color else text


def show_error(message: str) -> None:
    line = harmless(" ".join(filter(None, map(str.strip, message.splitlines()))))
    click.echo(f"{styled('Error:', sys.stderr, color='red')} {line}", err=True)


def show_note(message: str) -> None:
    """Tell a person who is watching. A script hears nothing."""
    if is_terminal(sys.stderr):
        click.echo(styled(harmless(message), sys.stderr, dim=True), err=True)


class TextWriter:
    """Writes a model's text as it comes: exactly into a pipe, and made harmless on a terminal."""

    def __init__(self) -> None:
        self._is_terminal = is_terminal(sys.stdout)
        self._is_mid_line = False

    def write(self, text: str) -> None:
        self._write(harmless(text) if self._is_terminal else text, dim=False)

    def write_thought(self, text: str) -> None:
        """Thinking is for a person to watch, and no part of the answer that a script gets."""
        if self._is_terminal:
            self._write(harmless(text), dim=True)

    def end_line(self) -> None:
        if self._is_mid_line:
            self.write("\n")

    def _write(self, text: str, *, dim: bool) -> None:
        if text:
            self._is_mid_line = not text.endswith("\n")
            sys.stdout.write(styled(text, sys.stdout, dim=True) if dim else text)
            sys.stdout.flush()
