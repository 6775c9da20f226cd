"""The bridge between blocking and async code, so that everything is written once, as a coroutine.

Blocking calls run on one background loop. They therefore work from any thread, also one with a running loop of its own.
"""

import asyncio
import contextlib
import contextvars
import functools
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")

_abandoned: contextvars.ContextVar[Future[None]] = contextvars.ContextVar("abandoned")
"""In a thread of `in_thread`: cancelled when nobody waits for the thread's result any more."""


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    future = _start(coroutine)
    try:
        return future.result()
    finally:
        future.cancel()  # After Ctrl-C.


def iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    # The loop runs ahead of the reader, since a round trip for each item would cost two thread switches.
    ready: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()

    async def pump() -> None:
        async with contextlib.aclosing(items):
            async for item in items:
                ready.put((item,))

    future = _start(pump())
    future.add_done_callback(lambda _: ready.put(None))
    try:
        while boxed := ready.get():
            yield boxed[0]
        future.result()
    finally:
        future.cancel()


async def in_thread(function: Callable[[], T]) -> T:
    """Run a user's code, which may block for long. Cancelling this aborts the blocking calls that it makes to us.

    It gets a thread of its own, because a pool's few threads would cap the batch and starve tokenizing.
    """
    result: Future[T] = Future()
    result.set_running_or_notify_cancel()
    abandoned: Future[None] = Future()

    def work() -> None:
        _abandoned.set(abandoned)
        try:
            result.set_result(function())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[work], name="openllm-hook", daemon=True).start()
    try:
        return await asyncio.wrap_future(result)
    finally:
        abandoned.cancel()


def _start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    abandoned = _abandoned.get(None)
    if abandoned and abandoned.cancelled():
        coroutine.close()
        raise CancelledError
    with _starting:
        loop = _loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
    if abandoned:
        abandoned.add_done_callback(lambda _: future.cancel())
    return future


_starting = threading.Lock()


@functools.cache
def _loop(process_id: int) -> asyncio.AbstractEventLoop:
    """One for each process, because a fork does not copy the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="openllm-loop", daemon=True).start()
    return loop
