"""The step: schedule, guess, run, record."""

import logging
import time
from typing import NamedTuple

from openllm.engine.blocks import BlockPool
from openllm.engine.job import Job
from openllm.engine.pacing import Pacer
from openllm.engine.sampler import Floats
from openllm.engine.scheduler import Scheduler, Work, cost_of
from openllm.engine.speculation.speculator import Speculator
from openllm.engine.step import Chunk, Runner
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

    def __init__(self, runner: Runner, pool: BlockPool, max_num_seqs: int, speculator: Speculator) -> None:
        self.speculator = speculator
        self._runner = runner
        self._pacer = Pacer()
        self._jobs: dict[int, Job] = {}
        self.scheduler = Scheduler(pool, max_num_seqs, self._pacer, self._release)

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

    def step(self) -> list[Outcome]:
        plan = self.scheduler.schedule()
        if not plan:
            return []
        jobs = {work.sequence.group: self._jobs[work.sequence.group] for work in plan}
        try:
            chunks, logits = self._run(plan)
        except Exception as error:
            failure = as_failure(error)
            errors = dict.fromkeys(jobs, failure)
        else:
            errors = self._record(plan, chunks, logits)
        return [self._conclude(job, errors.get(job.id)) for job in jobs.values()]

    def close(self) -> None:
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

    def _record(self, plan: list[Work], chunks: list[Chunk], logits: Floats) -> dict[int, OpenLLMException]:
        """Hand each sequence its logits. Return the errors by job, since one job's must not fail another."""
        errors: dict[int, OpenLLMException] = {}
        end = 0
        for work, chunk in zip(plan, chunks, strict=True):
            sequence, num_accepted = work.sequence, 0
            start, end = end, end + chunk.num_logits
            if chunk.num_logits and sequence.group not in errors:
                try:
                    num_accepted = self._jobs[sequence.group].stage.consume(sequence, logits[start:end], work.guesses)
                except Exception as error:
                    errors[sequence.group] = as_failure(error)
                    continue
            self.scheduler.advance(sequence, work.end + num_accepted)
            self.speculator.record(work, num_accepted)
        return errors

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
        self._runner.release(sequence_id)
        self.speculator.release(sequence_id)


def as_failure(error: Exception) -> OpenLLMException:
    """Describe an error without its traceback, which would keep the step's arrays alive."""
    if isinstance(error, OpenLLMException):
        return GenerationError(str(error))
    logger.error("A step of the engine failed.", exc_info=error)
    summary = str(error).partition("\n")[0]
    return GenerationError(f"The model failed while generating: {type(error).__name__}: {summary}")
