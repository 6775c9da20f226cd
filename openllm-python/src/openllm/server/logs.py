"""The server's log, on standard error."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator

_model = contextvars.ContextVar("model", default="")


def configure_logging(*, debug: bool) -> None:
    logger = logging.getLogger("openllm")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(_add_model)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(model)s%(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False


@contextlib.contextmanager
def naming_model(name: str) -> Iterator[None]:
    """What is logged within begins with the name, as does what an engine that starts within logs later."""
    token = _model.set(f"[{name}] ")
    try:
        yield
    finally:
        _model.reset(token)


def _add_model(record: logging.LogRecord) -> bool:
    record.model = _model.get()
    return True
