"""Gather the inputs of concurrent requests into batches of like length, and compute them on one thread."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

from openllm_core.exceptions import GenerationError, OverloadedError

Result = TypeVar("Result")

MAX_WAITING_INPUTS = 16384


class Input(NamedTuple):
    token_ids: Sequence[int]
    type_ids: Sequence[int] | None = None
    num_prompt_tokens: int = 0


class _Job(Generic[Result]):
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.waiting = sorted(range(len(inputs)), key=self.length, reverse=True)
        self.results: dict[int, Result] = {}
        self.future: Future[list[Result]] = Future()

    def length(self, index: int) -> int:
        return len(self.inputs[index].token_ids)


class Batcher(Generic[Result]):
    """Requests take turns to set a batch's length, so a small one never waits for all of a large one.

    Nothing waits for a batch to fill: what arrives during one batch shares the next.
    """

    def __init__(self, compute: Callable[[list[Input]], Sequence[Result]], max_batch_tokens: int) -> None:
        self._compute = compute
        self._max_batch_tokens = max_batch_tokens
        self._jobs: deque[_Job[Result]] = deque()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="openllm-embedding")

    async def run(self, inputs: Sequence[Input]) -> list[Result]:
        """A result for each input, in order. Any event loop may call it; cancelling drops the inputs that wait."""
        job: _Job[Result] = _Job(inputs)
        with self._lock:
            if sum(len(other.waiting) for other in self._jobs) >= MAX_WAITING_INPUTS:
                raise OverloadedError(f"{MAX_WAITING_INPUTS} inputs are waiting already. Try again shortly.")
            self._jobs.append(job)
        self._worker.submit(self._drain)
        return await asyncio.wrap_future(job.future)

    def _drain(self) -> None:
        while batch := self._next_batch():
            try:
                results = self._compute([job.inputs[index] for job, index in batch])
            except Exception as cause:
                for job, _ in batch:
                    _fail(job, cause)
                continue
            for (job, index), result in zip(batch, results, strict=True):
                job.results[index] = result
                if len(job.results) == len(job.inputs) and job.future.set_running_or_notify_cancel():
                    job.future.set_result([job.results[position] for position in range(len(job.inputs))])

    def _next_batch(self) -> list[tuple[_Job[Result], int]]:
        with self._lock:
            self._jobs = deque(job for job in self._jobs if job.waiting and not job.future.done())
            if not self._jobs:
                return []
            longest = self._jobs[0].length(self._jobs[0].waiting[0])
            shortest = longest - max(4, longest // 8)
            room = max(1, self._max_batch_tokens // longest)
            batch: list[tuple[_Job[Result], int]] = []
            for job in self._jobs:
                for index in [index for index in job.waiting if shortest <= job.length(index) <= longest][
                    : room - len(batch)
                ]:
                    job.waiting.remove(index)
                    batch.append((job, index))
            self._jobs.rotate(-1)
            return batch


def _fail(job: _Job[Result], cause: Exception) -> None:
    if not job.future.done() and job.future.set_running_or_notify_cancel():
        error = GenerationError(f"The model failed on a batch: {cause!r}")
        error.__cause__ = cause
        job.future.set_exception(error)
