"""`--containerize` and `--push`, which are BentoML's work."""

import contextlib
import logging
import os
import subprocess
import sys
from collections.abc import Iterator
from logging.handlers import BufferingHandler

from openllm.store.entries import import_bentoml
from openllm_core.exceptions import OpenLLMException


def containerize(tag: str) -> None:
    backend = os.environ.get("BENTOML_CONTAINERIZE_BACKEND") or "docker"
    cure = f"See that {backend} is installed and running, then run `bentoml containerize {tag}`."
    with _explained(f"Built {tag}, but not its image", cure) as complaints:
        # When the engine fails, BentoML only logs that, and returns None.
        if import_bentoml().container.build(tag, backend=backend) is None:
            raise subprocess.SubprocessError(complaints[-1].getMessage() if complaints else f"{backend} failed")


def push(tag: str) -> None:
    with _explained(f"Built {tag}, but did not push it", f"Run `bentoml cloud login`, then `bentoml push {tag}`."):
        try:
            import_bentoml().push(tag)
        finally:
            print(file=sys.stderr)  # Its progress display leaves a line unended.


@contextlib.contextmanager
def _explained(outcome: str, cure: str) -> Iterator[list[logging.LogRecord]]:
    """Yield what BentoML logs. What it prints goes to standard error, since standard output is for the tag."""
    logger, handler = logging.getLogger("bentoml"), BufferingHandler(sys.maxsize)
    logger.addHandler(handler)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield handler.buffer
    except Exception as error:  # Its own, its HTTP client's, or those of the engine's process.
        reason = " ".join(str(error).split())[-300:].rstrip(".")
        raise OpenLLMException(f"{outcome}: {reason}. {cure}") from error
    finally:
        logger.removeHandler(handler)
