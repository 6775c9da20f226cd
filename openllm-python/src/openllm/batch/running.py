"""Keeps the engine full until every row has an outcome."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from openllm.batch.job import Job, Outcome, Row
from openllm.llm.batches import RETRY_SECONDS
from openllm.llm.llm import LLM
from openllm.server.limits import MAX_HELD_IMAGE_BYTES
from openllm_core.exceptions import MissingDependencyError, ModelLoadError, OverloadedError, ValidationError

_NOT_THE_ROWS_FAULT = (ModelLoadError, MissingDependencyError, MemoryError, OSError)
"""These end the run. Recorded, they would stand for ever in place of answers that a later run could give."""


async def answer_all(
    job: Job, llm: LLM, rows: Iterator[tuple[int, Row]], record: Callable[[int, Outcome], None], most_open: int
) -> None:
    """A row may take many of the engine's places. If the queue refuses one, fewer are opened, and it goes first."""
    running: dict[asyncio.Task[Outcome | None], tuple[int, Row]] = {}
    refused: deque[tuple[int, Row]] = deque()
    window = most_open
    try:
        while True:
            source = (refused.popleft() for _ in range(len(refused))) if refused else rows
            while len(running) < window and _has_room(running.values()) and (numbered := next(source, None)):
                running[asyncio.create_task(_answer(job, llm, numbered[1], is_alone=window == 1))] = numbered
            if not running:
                return
            done, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            # Answers come first, so that none is lost to a failure in the same step.
            for task in sorted(done, key=lambda task: (task.exception() is not None, running[task][0])):
                number, row = running.pop(task)
                if outcome := task.result():
                    record(number, outcome)
                    window = min(window + 1, most_open)
                else:
                    refused.append((number, row))
                    window = max(1, min(window, len(running)))
    finally:
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def _has_room(open_rows: Iterable[tuple[int, Row]]) -> bool:
    """As many rows of photos as the engine has places would take gigabytes."""
    return sum(row.size for _, row in open_rows) < MAX_HELD_IMAGE_BYTES


async def _answer(job: Job, llm: LLM, row: Row, *, is_alone: bool) -> Outcome | None:
    """None if it must wait for room."""
    if row.problem:
        return job.failure(row, ValidationError(row.problem))
    # What was aborted holds its places until the engine's next step.
    while is_alone and (stats := llm.stats()).healthy and (stats.num_running or stats.num_waiting):
        await asyncio.sleep(RETRY_SECONDS)
    try:
        return await job.answer(row)
    except OverloadedError as error:
        return job.failure(row, error) if is_alone else None
    except Exception as error:
        if isinstance(error, _NOT_THE_ROWS_FAULT) or not llm.stats().healthy:
            raise
        return job.failure(row, error)
