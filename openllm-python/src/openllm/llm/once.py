"""Something that is slow to make, and is made when first needed."""

import asyncio
import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from openllm.forks import off_the_forked_thread

T = TypeVar("T")


class Once(Generic[T]):
    """Of the threads that ask at once, one makes the value and the others wait. A failure is not remembered."""

    def __init__(self) -> None:
        self.value: T | None = None
        self._locks: dict[int, threading.RLock] = {}

    def get(self, make: Callable[[], T]) -> T:
        if (value := self.value) is not None:
            return value
        return off_the_forked_thread(lambda: self._make(make))

    def _make(self, make: Callable[[], T]) -> T:
        with self._lock:
            if self.value is None:
                self.value = make()
            return self.value

    async def without_blocking(self, get: Callable[[], T]) -> T:
        """The value, from `get` in a thread if it is yet to be made."""
        value = self.value
        return await asyncio.to_thread(get) if value is None else value

    @property
    def _lock(self) -> "threading.RLock":
        """One for each process: a fork may come while a thread that it does not copy holds the lock."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def take(self) -> T | None:
        """Forget the value, after waiting for a thread that is making it."""
        with self._lock:
            value, self.value = self.value, None
            return value
