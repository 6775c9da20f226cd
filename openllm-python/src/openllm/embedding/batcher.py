"""Gather the inputs of concurrent requests into batches, and compute them on one thread."""

import asyncio
import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeAlias, TypeVar

from openllm.embedding.transformer import Input, Work
from openllm.forks import Owner
from openllm.lanes import in_lane
from openllm.turns import Turn
from openllm_core.exceptions import GenerationError, OverloadedError

Result = TypeVar("Result")

MAX_WAITING_INPUTS = 16384
_FEW_INPUTS = 16
"""Such requests have as much room again, so that large ones cannot shut them out."""
_SLICE_SIZE = 2**15
"""About how many characters are tokenized at a time."""


class _PendingCall(Generic[Result]):
    def __init__(self, inputs: Sequence[Input]) -> None:
        self.inputs = inputs
        self.waiting = sorted(range(len(inputs)), key=self.length, reverse=True)
        self.results: dict[int, Result] = {}
        self.future: Future[list[Result]] = Future()

    def length(self, index: int) -> int:
        return len(self.inputs[index].token_ids)


_Batch: TypeAlias = list[tuple[_PendingCall[Result], int]]


class Batcher(Generic[Result]):
    """Requests take turns to lead a batch, so a small one never waits for all of a large one.

    Nothing waits for a batch to fill: what arrives during one batch shares the next.
    """

    def __init__(
        self, compute: Callable[[list[Input]], Work[Sequence[Result]]], max_batch_tokens: int, *, is_padded: bool
    ) -> None:
        self._compute = compute
        self._is_padded = is_padded
        self._max_batch_tokens = max_batch_tokens
        self._jobs: deque[_PendingCall[Result]] = deque()
        self._num_admitted = 0
        self._owner = Owner()
        self._turn = Turn()
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="openllm-embedding")

    async def run(self, sizes: Sequence[int], encode: Callable[[slice], list[Input]]) -> list[tuple[Input, Result]]:
        """Encode items of these sizes and compute them. Any event loop may call it; cancelling drops those that wait.

        They are encoded a slice at a time, so that other requests get turns at the tokenizer.
        """
        self._owner.check()
        with self._admit(len(sizes)):
            inputs: list[Input] = []
            for part in _slices(sizes):
                inputs += await in_lane(sum(sizes[part]), functools.partial(encode, part), road="encoders")
            job: _PendingCall[Result] = _PendingCall(inputs)
            with self._lock:
                self._jobs.append(job)
            self._thread.submit(self._drain)
            return list(zip(inputs, await asyncio.wrap_future(job.future), strict=True))

    @contextlib.contextmanager
    def _admit(self, num_inputs: int) -> Iterator[None]:
        with self._lock:
            if self._num_admitted >= MAX_WAITING_INPUTS * (1 if num_inputs > _FEW_INPUTS else 2):
                raise OverloadedError(f"{self._num_admitted} inputs are waiting already. Try again shortly.")
            self._num_admitted += num_inputs
        try:
            yield
        finally:
            with self._lock:
                self._num_admitted -= num_inputs

    def _drain(self) -> None:
        try:
            self._compute_all()
        finally:
            self._turn.give_up()

    def _compute_all(self) -> None:
        while batch := self._next_batch():
            try:
                results = self._work_through(batch)
            except Exception as cause:
                for job, _ in batch:
                    _fail(job, cause)
                continue
            if results is None:
                continue
            for (job, index), result in zip(batch, results, strict=True):
                job.results[index] = result
                if len(job.results) == len(job.inputs) and job.future.set_running_or_notify_cancel():
                    job.future.set_result([job.results[position] for position in range(len(job.inputs))])

    def _work_through(self, batch: _Batch[Result]) -> Sequence[Result] | None:
        """None if all its callers leave meanwhile."""
        jobs = {job for job, _ in batch}
        with contextlib.closing(self._compute([job.inputs[index] for job, index in batch])) as work:
            while not all(job.future.done() for job in jobs):
                self._turn.take()
                try:
                    next(work)
                except StopIteration as end:
                    results: Sequence[Result] = end.value
                    return results
        return None

    def _next_batch(self) -> _Batch[Result]:
        with self._lock:
            self._jobs = deque(job for job in self._jobs if job.waiting and not job.future.done())
            if not self._jobs:
                return []
            batch = self._of_like_length() if self._is_padded else self._end_to_end()
            self._jobs.rotate(-1)
            return batch

    def _of_like_length(self) -> _Batch[Result]:
        longest = self._jobs[0].length(self._jobs[0].waiting[0])
        shortest = longest - max(4, longest // 8)
        room = max(1, self._max_batch_tokens // longest)
        batch: _Batch[Result] = []
        for job in self._jobs:
            for index in [index for index in job.waiting if shortest <= job.length(index) <= longest][
                : room - len(batch)
            ]:
                job.waiting.remove(index)
                batch.append((job, index))
        return batch

    def _end_to_end(self) -> _Batch[Result]:
        """Each request gives its longest inputs while they fit, and its shortest fill the gap."""
        batch: _Batch[Result] = []
        room = self._max_batch_tokens
        for job, end in itertools.product(self._jobs, (0, -1)):
            while job.waiting and (not batch or job.length(job.waiting[end]) <= room):
                batch.append((job, job.waiting.pop(end)))
                room -= job.length(batch[-1][1])
        return batch


def _slices(sizes: Sequence[int]) -> Iterator[slice]:
    start = total = 0
    for end, size in enumerate(sizes, 1):
        total += size
        if total >= _SLICE_SIZE or end == len(sizes):
            yield slice(start, end)
            start, total = end, 0


def _fail(job: _PendingCall[Result], cause: Exception) -> None:
    if not job.future.done() and job.future.set_running_or_notify_cancel():
        error = GenerationError(f"The model failed on a batch: {cause!r}")
        error.__cause__ = cause
        job.future.set_exception(error)
