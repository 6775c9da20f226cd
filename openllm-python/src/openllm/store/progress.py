"""How far a download is, for a caller that has no terminal to show a bar on."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import NamedTuple


class Progress(NamedTuple):
    """In bytes, of one file of weights."""

    file: str
    completed: int
    total: int


_watcher: ContextVar[Callable[[Progress], None] | None] = ContextVar("watcher", default=None)


@contextlib.contextmanager
def watching_downloads(watcher: Callable[[Progress], None]) -> Iterator[None]:
    """For this thread's downloads."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report_progress(file: str, completed: int, total: int) -> None:
    if watcher := _watcher.get():
        watcher(Progress(file, completed, total))
