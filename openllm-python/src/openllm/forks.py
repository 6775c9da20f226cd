"""A fork copies a loaded model, but not the threads and the child processes that run it."""

import contextvars
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from openllm_core.exceptions import GenerationError

T = TypeVar("T")

_this_thread = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_this_thread, "has_forked", True))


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


def off_the_forked_thread(work: Callable[[], T]) -> T:
    """Run it here, or on a new thread if a fork copied this one: OpenMP would wait for a pool that stayed behind."""
    if not getattr(_this_thread, "has_forked", False):
        return work()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # A daemon, so that Ctrl-C ends the process without waiting for a download.
    threading.Thread(target=contextvars.copy_context().run, args=[run], name="openllm-load", daemon=True).start()
    return outcome.result()
