"""End a request's work when its client hangs up, stops reading, or runs out of time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.types import Receive

from openllm.server.errors import Failure
from openllm.server.http.sse import EventWriter

KEEP_ALIVE_SECONDS = 5.0
IDLE_EVENT_SECONDS = 30.0
"""With comments alone, Codex gives up after 300 s and Claude Code after 600 s."""
STALL_SECONDS = 30.0

HUNG_UP = 499
"""nginx's status for a client that left. It is seen only in the log and the metrics."""


def hung_up() -> Failure:
    return Failure(HUNG_UP, "client_hung_up", "The client closed the connection.")


def stalled() -> Failure:
    return Failure(HUNG_UP, "client_stalled", f"The client read nothing for {STALL_SECONDS:g} s.")


def timed_out(timeout: float) -> Failure:
    return Failure(504, "timeout", f"The request took over {timeout:g} s, the server's --server-timeout.")


@contextlib.asynccontextmanager
async def watch(receive: Receive, writer: EventWriter, timeout: float) -> AsyncIterator[None]:
    """Cancel the block, and raise a `Failure` that says why. The request's body must have been read."""
    deadline = asyncio.timeout(timeout)
    watcher = asyncio.create_task(_wait_for_trouble(receive, writer, deadline))
    try:
        async with deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        if watcher.done():
            raise watcher.result() from None
        raise timed_out(timeout) from None
    finally:
        watcher.cancel()


async def _wait_for_trouble(receive: Receive, writer: EventWriter, deadline: asyncio.Timeout) -> Failure:
    while (trouble := await _look(receive, writer)) is None:
        pass
    if not deadline.expired():
        deadline.reschedule(0)
    return trouble


async def _look(receive: Receive, writer: EventWriter) -> Failure | None:
    """Wait a while for a hang-up, then see to a stream that has fallen quiet."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(KEEP_ALIVE_SECONDS / 2):
            if (await receive())["type"] == "http.disconnect":
                return hung_up()
    if writer.blocked:
        if writer.quiet_seconds > STALL_SECONDS:
            return stalled()
    elif writer.started and writer.quiet_seconds > KEEP_ALIVE_SECONDS / 2:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                await writer.keep_alive(IDLE_EVENT_SECONDS)
    return None
