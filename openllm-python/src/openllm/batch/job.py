"""What the two kinds of batch have in common: OpenAI's requests, and a prompt that is filled from each row."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from openllm.llm.llm import LLM


class Row(NamedTuple):
    line: int
    """Where it begins in its file, from 1."""
    data: dict[str, Any]
    problem: str | None = None
    """Why it cannot be put to the model, as a sentence that names its line."""
    size: int = 0
    """About what it takes in memory, for a row that is to be answered."""


class Outcome(NamedTuple):
    text: str
    """Its record in the output, with the line end."""
    error: str | None = None
    num_tokens: int = 0
    """Those that were generated."""
    is_cut: bool = False


class Job(Protocol):
    path: Path
    """The input."""

    def identity(self) -> Mapping[str, str]:
        """What the output depends on beside the rows and the model, by names for people."""

    def rows(self) -> Iterator[Row]:
        """They are all read before any of the methods below is called."""

    async def begin(self, llm: LLM) -> str:
        """Refuse what would fail every row. Return the output's text before its first record."""

    async def answer(self, row: Row) -> Outcome: ...

    def failure(self, row: Row, error: Exception) -> Outcome:
        """The record of a row that has a problem, or for which `answer` raised."""
