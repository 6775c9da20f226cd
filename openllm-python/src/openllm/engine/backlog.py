"""Logits that wait to be turned into tokens.

Penalties and a grammar's mask can cost more than the model does, and a request may have many choices. So a step
spends a bounded time on them, the cheapest first, and the rest sit out the next step.
"""

import time
from collections.abc import Callable, Iterator

import attrs

from openllm.engine.job import Job
from openllm.engine.sampling.sampler import Floats
from openllm.engine.scheduler import Work

STEP_SECONDS = 0.15


@attrs.define
class Computed:
    """A sequence's rows of logits from one step."""

    job: Job
    work: Work
    logits: Floats


class Backlog:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._waiting: dict[int, Computed] = {}  # by sequence, oldest first

    def add(self, computed: Computed) -> None:
        self._waiting[computed.work.sequence.id] = computed

    def discard(self, sequence_id: int) -> None:
        self._waiting.pop(sequence_id, None)

    def serve(self) -> Iterator[Computed]:
        """Yield what this step has time for. The time until the caller asks for the next is charged to the job."""
        deadline = self._clock() + STEP_SECONDS
        for computed in sorted(self._waiting.values(), key=lambda computed: computed.job.seconds_per_step):
            yield from self._take(computed)
            if self._clock() > deadline:
                break
        if self._waiting:  # The oldest too, so that none starves.
            yield from self._take(next(iter(self._waiting.values())))
        for computed in self._waiting.values():
            if not computed.work.sequence.is_held:
                computed.work.sequence.is_held = True
                computed.logits = computed.logits.copy()  # The runner writes over its own.

    def _take(self, computed: Computed) -> Iterator[Computed]:
        del self._waiting[computed.work.sequence.id]
        computed.work.sequence.is_held = False
        began = self._clock()
        yield computed
        computed.job.seconds_per_step = (self._clock() - began) * computed.job.width
