"""Carries a request's events from the engine's thread to an event loop."""

import asyncio
import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from openllm_core.backend import Event
from openllm_core.exceptions import OpenLLMException

_TURN_SECONDS = 0.01
"""A reader that has fallen behind lets the event loop's other tasks run this often."""


class Mailbox:
    """The state that the two threads share.

    It needs no lock. The reader sets `waiter` and then looks again; the engine posts and then looks at `waiter`.
    """

    def __init__(self) -> None:
        self.items: deque[Event | OpenLLMException] = deque()
        self.waiter: asyncio.Future[None] | None = None


def wake_readers(mailboxes: Iterable[Mailbox]) -> None:
    """Wake each event loop once, however many of its streams have news."""
    waiters_by_loop = defaultdict(list)
    for mailbox in mailboxes:
        if (waiter := mailbox.waiter) is not None:
            waiters_by_loop[waiter.get_loop()].append(waiter)
    for loop, waiters in waiters_by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed, and its readers with it
            loop.call_soon_threadsafe(_resolve, waiters)


def _resolve(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)


class Stream:
    """The reader's end. It belongs to no one event loop, and dropping it ends the request."""

    def __init__(self, mailbox: Mailbox, num_choices: int, stop: Callable[[int | None], None], owner: object) -> None:
        self._owner = owner
        self._mailbox = mailbox
        self._open = set(range(num_choices))
        self._stop = stop
        self._turn_end = 0.0

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Event:
        while self._open:
            if not self._mailbox.items or time.monotonic() > self._turn_end:
                await (asyncio.sleep(0) if self._mailbox.items else self._wait())
                self._turn_end = time.monotonic() + _TURN_SECONDS
                continue
            item = self._mailbox.items.popleft()
            if isinstance(item, OpenLLMException):
                self._abort()  # its other choices may be running elsewhere
                raise type(item)(*item.args)  # a copy, since the requests of a failed step share one error
            if item.index in self._open:
                if item.finish_reason:
                    self._open.discard(item.index)
                return item
        raise StopAsyncIteration

    def stop(self, index: int) -> None:
        if index in self._open:
            self._open.discard(index)
            self._stop(index)
            wake_readers([self._mailbox])

    async def aclose(self) -> None:
        self._abort()
        wake_readers([self._mailbox])

    def __del__(self) -> None:
        self._abort()

    def _abort(self) -> None:
        if self._open:
            self._open.clear()
            self._stop(None)

    async def _wait(self) -> None:
        waiter = self._mailbox.waiter = asyncio.get_running_loop().create_future()
        try:
            if self._open and not self._mailbox.items:
                await waiter
        finally:
            self._mailbox.waiter = None
