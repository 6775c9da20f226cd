"""Cuts one long call of a torch model into short pieces, by running it in a thread that pauses between modules."""

import concurrent.futures
import threading
from collections.abc import Callable, Generator
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

_PIECE_SECONDS = 0.15
_PAUSE_SECONDS = 0.1
"""How long a piece waits for its last operation. A longer one, or a model's loading, goes on beside other steps."""


class _Abandoned(BaseException):
    """Not an `Exception`, which the model's code might catch."""


class PausingThread(threading.Thread, Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(name="openllm-images", daemon=True)
        self._work = work
        self._outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        self._may_run, self._is_resting = threading.Event(), threading.Event()
        self._is_abandoned = False

    def pieces(self) -> Generator[None, None, T]:
        self._may_run.set()
        self.start()
        try:
            while not concurrent.futures.wait([self._outcome], _PIECE_SECONDS).done:
                self._is_resting.clear()
                self._may_run.clear()
                if not self._outcome.done():
                    self._is_resting.wait(_PAUSE_SECONDS)
                yield
                self._may_run.set()
            return self._outcome.result()
        finally:
            self.abandon()

    def abandon(self) -> None:
        """It ends before its next module."""
        self._is_abandoned = True
        self._may_run.set()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._work())
        except BaseException as error:
            self._outcome.set_exception(error)
        self._is_resting.set()

    def pause(self) -> None:
        if not self._may_run.is_set():
            self._is_resting.set()
            self._may_run.wait()
        if self._is_abandoned:
            raise _Abandoned


def make_pausable(model: torch.nn.Module) -> None:
    for module in model.modules():
        module.register_forward_pre_hook(_pause)


def _pause(*_: object) -> None:
    if isinstance(thread := threading.current_thread(), PausingThread):
        thread.pause()
