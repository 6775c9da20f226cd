"""The step: schedule, guess, run, record."""

import logging
import time
from typing import NamedTuple

from openllm.engine.backlog import Backlog, Computed
from openllm.engine.cache.cache import Cache
from openllm.engine.constraints.messages import ConstraintError
from openllm.engine.job import Job
from openllm.engine.pacing import Pacer
from openllm.engine.sampling.sampler import Floats
from openllm.engine.scheduler import Scheduler, Work, cost_of
from openllm.engine.speculation.speculator import Speculator
from openllm.runners.step import Chunk, Runner
from openllm_core.backend import Event
from openllm_core.exceptions import GenerationError, OpenLLMException

logger = logging.getLogger("openllm")


class Outcome(NamedTuple):
    """What a step did for one job."""

    job: Job
    events: list[Event]
    error: OpenLLMException | None = None


class Engine:
    """Synchronous, and for one thread."""

    def __init__(self, runner: Runner, cache: Cache, max_num_seqs: int, speculator: Speculator) -> None:
        self.speculator = speculator
        self._runner = runner
        self._pacer = Pacer()
        self._backlog = Backlog()
        self._jobs: dict[int, Job] = {}
        self.scheduler = Scheduler(cache, max_num_seqs, self._pacer, self._release)

    @property
    def is_idle(self) -> bool:
        return not self._jobs

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job
        self._sync(job)

    def stop(self, job: Job, index: int | None = None) -> None:
        """End one of a job's choices, or all."""
        job.stop(index)
        self._sync(job)

    def step(self, *, is_awaited: bool = False) -> list[Outcome]:
        """It `is_awaited` if another model needs the cores, and then reads less of a prompt."""
        self._pacer.is_awaited = is_awaited
        plan = self.scheduler.schedule()
        errors: dict[Job, OpenLLMException | None] = {self._jobs[work.sequence.group]: None for work in plan}
        try:
            if plan:
                self._share_out(plan, *self._run(plan))
        except Exception as error:
            errors = dict.fromkeys(errors, as_failure(error))
        for computed in self._backlog.serve():
            errors[computed.job] = errors.get(computed.job) or self._record(computed)
        return [self._conclude(job, error) for job, error in errors.items()]

    def close(self) -> None:
        self.scheduler.cache.shut_down()
        self._runner.close()
        if self.speculator.drafter is not None:
            self.speculator.drafter.runner.close()

    def _run(self, plan: list[Work]) -> tuple[list[Chunk], Floats]:
        began = time.perf_counter()
        self.speculator.propose(plan, self.scheduler)
        chunks = [work.chunk() for work in plan]
        proposed = time.perf_counter()
        logits = self._runner.run(chunks)
        ended = time.perf_counter()
        if plan[-1].end - plan[-1].start > 1 or not chunks[-1].num_logits:  # prompts come last in a plan
            self._pacer.observe(cost_of(plan), ended - began)
        else:
            self.speculator.pricing.observe(len(plan), len(logits) - len(plan), ended - proposed)
        return chunks, logits

    def _share_out(self, plan: list[Work], chunks: list[Chunk], logits: Floats) -> None:
        end = 0
        for work, chunk in zip(plan, chunks, strict=True):
            start, end = end, end + chunk.num_logits
            if chunk.num_logits:
                self._backlog.add(Computed(self._jobs[work.sequence.group], work, logits[start:end]))
            else:
                self._advance(work, 0)

    def _record(self, computed: Computed) -> OpenLLMException | None:
        """Hand a sequence its logits. An error is returned, since one job's must not fail another."""
        work = computed.work
        try:
            num_accepted = computed.job.stage.consume(work.sequence, computed.logits, work.guesses)
        except Exception as error:
            return as_failure(error)
        self._advance(work, num_accepted)
        return None

    def _advance(self, work: Work, num_accepted: int) -> None:
        self.scheduler.cache.advance(work.sequence, work.end + num_accepted)
        self.speculator.record(work, num_accepted)

    def _conclude(self, job: Job, failure: OpenLLMException | None) -> Outcome:
        events = []
        if failure is None:
            try:
                events = job.end_step()
            except Exception as error:
                failure = as_failure(error)
        if failure is not None:
            job.stop()
        self._sync(job)
        return Outcome(job, events, failure)

    def _sync(self, job: Job) -> None:
        job.sync(self.scheduler)
        if job.is_done:
            self._jobs.pop(job.id, None)

    def _release(self, sequence_id: int) -> None:
        self._backlog.discard(sequence_id)
        self._runner.release(sequence_id)
        self.speculator.release(sequence_id)


def as_failure(error: Exception) -> OpenLLMException:
    """Describe an error without its traceback, which would keep the step's arrays alive."""
    if isinstance(error, ConstraintError):
        return ConstraintError(str(error))
    if isinstance(error, OpenLLMException):
        return GenerationError(str(error))
    logger.error("A step of the engine failed.", exc_info=error)
    summary = str(error).partition("\n")[0]
    return GenerationError(f"The model failed while generating: {type(error).__name__}: {summary}")
