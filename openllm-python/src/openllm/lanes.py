"""Threads for work whose cost follows a request's size, such as rendering a template and tokenizing.

Work waits only behind work of about its own size, so that a few large requests cannot hold up the small ones.
"""

import asyncio
import contextvars
import functools
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SMALLEST_LANE_BITS = 12
_BITS_PER_LANE = 3
"""The lanes take up to 4 KiB, 32 KiB, 256 KiB and so on."""
_CORES_PER_THREAD = 8
_ITEM_SIZE = 64
"""Rendering or checking one value of a structure takes about as long as tokenizing this many characters."""
_LARGE = 2**20


async def in_lane(size: int, work: Callable[[], T], *, road: str = "prompts") -> T:
    """`size` is about the characters or tokens that it reads. Cancelling this drops work that has not begun.

    Work that may wait for a lock names a `road` of its own, which has its own lanes.
    """
    number = max(0, -(-(size.bit_length() - _SMALLEST_LANE_BITS) // _BITS_PER_LANE))
    lane = _lane(road, number, os.getpid())
    return await asyncio.get_running_loop().run_in_executor(lane, contextvars.copy_context().run, work)


def size_of(*values: object) -> int:
    """Of texts, and of lists and mappings that hold them. Counting stops early in what is large anyway."""
    size, unread = 0, list(values)
    while unread and size < _LARGE:
        value = unread.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, Mapping | list | tuple):
            size += _ITEM_SIZE * len(value)
            if size < _LARGE:
                unread += value.values() if isinstance(value, Mapping) else value
    return size


@functools.cache
def _lane(road: str, number: int, process_id: int) -> ThreadPoolExecutor:
    """One for each process, because a fork does not copy threads."""
    num_threads = 1 + (os.cpu_count() or 1) // _CORES_PER_THREAD
    return ThreadPoolExecutor(num_threads, thread_name_prefix=f"openllm-{road}-{number}")
