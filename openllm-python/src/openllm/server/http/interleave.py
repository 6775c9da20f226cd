"""Read several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import TypeVar

T = TypeVar("T")


async def interleave(streams: Sequence[AsyncIterable[T]]) -> AsyncGenerator[tuple[int, T], None]:
    """Yield each item as it comes, with its stream's number. The first error ends all."""
    if len(streams) == 1:  # The usual case needs no task and no queue.
        async for item in streams[0]:
            yield 0, item
        return
    ready: asyncio.Queue[tuple[int, T] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(number: int) -> None:
        try:
            async for item in streams[number]:
                await ready.put((number, item))
        except Exception as error:
            await ready.put(error)
        await ready.put(None)

    pumps = [asyncio.create_task(pump(number)) for number in range(len(streams))]
    try:
        for _ in streams:
            while (entry := await ready.get()) is not None:
                if isinstance(entry, Exception):
                    raise entry
                yield entry
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
