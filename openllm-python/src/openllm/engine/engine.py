"""The step: schedule, guess, run, record. While there is work on images, every other step is a spell of that."""

import logging
import time
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from openllm.engine.backlog import Backlog, Computed
from openllm.engine.cache.cache import Cache
from openllm.engine.constraints.messages import ConstraintError
from openllm.engine.encodings import Encodings
from openllm.engine.job import Job
from openllm.engine.pacing import Pacer, ends_within, image_seconds
from openllm.engine.sampling.sampler import Floats
from openllm.engine.scheduler import Scheduler, Work, cost_of
from openllm.engine.speculation.speculator import Speculator
from openllm.runners.step import Chunk, ImageReader, Runner
from openllm_core.backend import Event
from openllm_core.exceptions import GenerationError, OpenLLMException

logger = logging.getLogger("openllm")

_Errors = dict[Job, OpenLLMException | None]
"""The jobs that took part in a step."""


class Outcome(NamedTuple):
    """What a step did for one job."""

    job: Job
    events: list[Event]
    error: OpenLLMException | None = None


class Engine:
    """Synchronous, and for one thread."""

    def __init__(
        self, runner: Runner, cache: Cache, max_num_seqs: int, speculator: Speculator, max_encoded_bytes: int = 0
    ) -> None:
        self.speculator = speculator
        self._runner = runner
        self._pacer = Pacer()
        self._backlog = Backlog()
        self._jobs: dict[int, Job] = {}
        self.encodings = Encodings(runner.image_reader, max_encoded_bytes) if runner.image_reader else None
        self.scheduler = Scheduler(cache, max_num_seqs, self._pacer, self._release, self.encodings)
        self._reading: Generator[None, None, None] | None = None  # of the scheduler's `whole_work`
        self._image_seconds: float | None = None  # set if it is the images' turn
        self._encodes_next = False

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
        seconds, self._image_seconds = self._image_seconds, None
        encodings = self.encodings
        has_images = encodings is not None and (encodings.is_busy or self.scheduler.whole_work is not None)
        if encodings and has_images and seconds is not None:
            errors = self._work_on_images(encodings, seconds)
        else:
            self._pacer.is_awaited, began = is_awaited or has_images, time.perf_counter()
            errors = self._compute(self.scheduler.schedule())
            self._image_seconds = image_seconds(time.perf_counter() - began) if encodings else None
        for computed in self._backlog.serve():
            errors[computed.job] = errors.get(computed.job) or self._record(computed)
        return [self._conclude(job, error) for job, error in errors.items()]

    def close(self) -> None:
        self.scheduler.cache.shut_down()
        self._stop_reading()
        if self.encodings:
            self.encodings.close()
        self._runner.close()
        if self.speculator.drafter is not None:
            self.speculator.drafter.runner.close()

    def _compute(self, plan: list[Work]) -> _Errors:
        errors: _Errors = {self._jobs[work.sequence.group]: None for work in plan}
        try:
            if plan:
                self._share_out(plan, *self._run(plan))
        except Exception as error:
            return dict.fromkeys(errors, as_failure(error))
        return errors

    def _work_on_images(self, encodings: Encodings, seconds: float) -> _Errors:
        """Encode an image, or read a chunk that may not be cut. If there are both, they take turns."""
        self._encodes_next = not self._encodes_next
        work = None if encodings.is_busy and self._encodes_next else self.scheduler.whole_work
        groups = [work.sequence.group] if work else encodings.next_groups
        try:
            if work:
                self._reading = self._reading or self._read(encodings.reader, work)
                if ends_within(self._reading, seconds):
                    self._reading = None
            else:
                encodings.work(seconds)
        except Exception as error:
            return dict.fromkeys((self._jobs[group] for group in groups), as_failure(error))
        return {}

    def _read(self, reader: ImageReader, work: Work) -> Generator[None, None, None]:
        sequence, chunk = work.sequence, work.chunk()
        if self.speculator.drafter is not None:
            yield from self.speculator.drafter.follow(work)
        with closing(reader.read(chunk)) as pieces:
            while True:
                try:
                    early = next(pieces)
                except StopIteration as end:
                    logits = end.value
                    break
                if early is not None:  # Only a prompt that is scored wants so many rows.
                    self._jobs[sequence.group].stage.consume(sequence, early, [])
                yield
        sequence.is_held, self.scheduler.whole_work = False, None
        self._share_out([work], [chunk._replace(num_logits=len(logits))], logits)

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.close()
        self._reading = None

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
            if self.encodings:
                self.encodings.forget(job.id)

    def _release(self, sequence_id: int) -> None:
        if self.scheduler.whole_work is None:
            self._stop_reading()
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
