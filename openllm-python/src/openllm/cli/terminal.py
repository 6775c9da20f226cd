"""Standard input and output. Data goes to standard output; notes and errors go to standard error."""

import io
import os
import re
import shutil
import sys
from typing import TextIO

import click

from openllm.cli.wrapping import WordWrapper
from openllm_core.exceptions import ValidationError

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def read_pipe() -> str:
    """What was piped in, without the white space that closes it. Empty if standard input is a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        text = io.TextIOWrapper(io.BytesIO(sys.stdin.buffer.read()), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValidationError("Standard input is not UTF-8 text. Save or convert it as UTF-8.") from error
    if "\0" in text:
        raise ValidationError("Standard input holds a NUL byte, so it is not UTF-8 text. Pipe in plain text.")
    return text.rstrip()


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
    """Writes a model's text as it comes: exactly into a pipe, and harmless and wrapped on a terminal."""

    def __init__(self, *, is_exact: bool = False) -> None:
        """`is_exact` keeps `end_line` from adding anything to what a pipe gets."""
        self._is_exact = is_exact and not is_terminal(sys.stdout)
        self._wrapper = WordWrapper(shutil.get_terminal_size().columns) if is_terminal(sys.stdout) else None
        self._is_mid_line = False
        self._is_thinking = False

    def write(self, text: str) -> None:
        if text and self._is_thinking:
            self.end_line()
            self._is_thinking = False
        self._print(self._wrapper.feed(harmless(text)) if self._wrapper else text)

    def write_thought(self, text: str) -> None:
        """Thinking is for a person to watch, and no part of the answer that a script gets."""
        if text and self._wrapper:
            self._is_thinking = True
            self._print(self._wrapper.feed(harmless(text)))

    def end_line(self) -> None:
        if self._wrapper:
            self._print(self._wrapper.flush())
        if self._is_mid_line and not self._is_exact:
            self._print(self._wrapper.feed("\n") if self._wrapper else "\n")

    def _print(self, text: str) -> None:
        if text:
            self._is_mid_line = not text.endswith("\n")
            sys.stdout.write(styled(text, sys.stdout, dim=True) if self._is_thinking else text)
            sys.stdout.flush()
