"""Many requests of one caller, of which only as many are open as keep the engine busy."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import TypeVar

from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import OpenLLMException, OverloadedError

T = TypeVar("T")
R = TypeVar("R")

RETRY_SECONDS = 0.05


def batch_places(engine: EngineConfig) -> int:
    """As many wait as run: a place that comes free is then filled in the same step, and other callers have room."""
    return engine.max_num_seqs + min(engine.max_num_seqs, engine.max_queue // 2)


async def run_batch(requests: Sequence[T], finish: Callable[[T], Awaitable[R]], *, window: int) -> list[R]:
    """At most `window` are open at once, and at least one. If one fails, the others are aborted."""
    outputs: dict[int, R] = {}
    unstarted = enumerate(requests)

    async def work() -> None:
        for position, request in unstarted:
            outputs[position] = await finish(request)

    workers = [asyncio.ensure_future(work()) for _ in range(min(max(1, window), len(requests)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [outputs[position] for position in range(len(requests))]


async def when_there_is_room(submit: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await submit()
        except OverloadedError:
            await asyncio.sleep(RETRY_SECONDS)


@contextlib.contextmanager
def naming_position(param: str, position: int) -> Iterator[None]:
    """An error within says which of the batch it is about."""
    try:
        yield
    except OpenLLMException as error:
        error.args = (f"{param}[{position}]: {error}",)
        raise
