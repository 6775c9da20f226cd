"""Many prompts, fed to the backend as fast as it takes them."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from openllm.llm.streams import GenerationStream
from openllm_core.schemas import GenerationOutput

T = TypeVar("T")


async def run_batch(
    jobs: Sequence[T], submit: Callable[[T], Awaitable[GenerationStream]], *, window: int
) -> list[GenerationOutput]:
    """At most `window` jobs are open at once. If one fails, the others are aborted."""
    outputs: dict[int, GenerationOutput] = {}
    unstarted = enumerate(jobs)

    async def work() -> None:
        for position, job in unstarted:
            outputs[position] = await (await submit(job)).collect()

    workers = [asyncio.ensure_future(work()) for _ in range(min(window, len(jobs)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return [outputs[position] for position in range(len(jobs))]
