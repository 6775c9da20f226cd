"""Which model a line of the log is about, where a process has several."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_model = ContextVar("model", default="")


def logged_model() -> str:
    return _model.get()


@contextlib.contextmanager
def naming_model(name: str) -> Iterator[None]:
    token = _model.set(name)
    try:
        yield
    finally:
        _model.reset(token)
