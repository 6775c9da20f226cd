"""A fork copies a loaded model, but not the threads and the child processes that run it."""

import os
import weakref
from collections.abc import Callable

from openllm_core.exceptions import GenerationError


class Owner:
    """The process that made it."""

    def __init__(self) -> None:
        self._process_id = os.getpid()

    def check(self) -> None:
        if self._process_id != os.getpid():
            raise GenerationError(
                "This LLM was loaded before the process forked, and its threads stayed behind. "
                "Make a new LLM in each process, or load it after the fork."
            )


def finalize(holder: object, close: Callable[[], None]) -> Callable[[], None]:
    """Call `close` once: by hand, when `holder` is dropped, or at exit. A forked child must not close its parent's."""
    process_id = os.getpid()
    return weakref.finalize(holder, lambda: close() if os.getpid() == process_id else None)
