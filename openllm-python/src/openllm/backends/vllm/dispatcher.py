"""The bounded queue in front of the host process, and the threads that talk to it."""

import itertools
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial

import attrs

from openllm.backends.vllm.images import Pictures
from openllm.backends.vllm.messages import Start, Step, Stop, Verdict
from openllm.backends.vllm.process import HostProcess
from openllm.engine.constraints.grammar import Grammar
from openllm.engine.constraints.messages import ConstraintError, refusal
from openllm.engine.sampling.continuation import Continuation
from openllm.engine.stream import Mailbox, Stream, wake_readers
from openllm.engine.thread import MAX_UNREAD_EVENTS, UNREAD_MESSAGE, check_capacity
from openllm_core.backend import BackendStats, Event, FinishReason, Request
from openllm_core.exceptions import GenerationError, OpenLLMException

logger = logging.getLogger("openllm")

PendingVerdict = Future[OpenLLMException | None]
_DIED = "vLLM has stopped after an internal error: see the log, and restart it."
_MAX_GRAMMAR_SECONDS = 0.5
_USUAL_GRAMMAR_SECONDS = 0.02
_MAX_STEP_SECONDS = 0.8
"""For the constraints of all requests together."""
_CHEAP_GRAMMAR_SECONDS = 0.003
"""A request whose choices take less for a token is never to blame for a slow step, however large the crowd."""


@attrs.define
class _Choice:
    """Says when an output is over, by the same rules as on our own engine."""

    continuation: Continuation
    grammar: Grammar | None
    num_siblings: int
    seconds: float = 0.0
    """What the grammar took for the costliest token of the last event."""

    def cut_at_end(self, event: Event) -> None:
        """vLLM knows no `max_time`, and goes on for an end token after a constraint is complete."""
        self.seconds = 0.0
        for count, token_id in enumerate(event.token_ids, start=1):
            if reason := self._append(token_id):
                event.finish_reason = reason
                event.token_ids = event.token_ids[:count]
                event.logprobs = event.logprobs and event.logprobs[:count]
                return

    def _append(self, token_id: int) -> FinishReason | None:
        reason, grammar = self.continuation.append(token_id), self.grammar
        # When vLLM's matcher meets a limit, it just ends the output. Ours then refuses that end.
        if grammar is None or (token_id in self.continuation.end_ids and grammar.may_end()):
            return reason
        grammar.append(token_id)
        self.seconds = max(self.seconds, grammar.seconds)
        _check_cost(grammar, self.num_siblings)
        return "stop" if grammar.is_complete else reason


def _check_cost(grammar: Grammar, num_choices: int) -> None:
    """vLLM does the same work again for each choice, where that holds up other requests and cannot be stopped."""
    if grammar.seconds > max(_MAX_GRAMMAR_SECONDS / num_choices, _USUAL_GRAMMAR_SECONDS):
        raise _too_costly(grammar, f"it would hold vLLM up for over {_MAX_GRAMMAR_SECONDS} s.")


def _too_costly(grammar: Grammar, cause: str) -> OpenLLMException:
    return refusal(grammar.process.constraint, f"{cause} Make it simpler, lower n, or use the pt backend.")


class _StepBudget:
    """What the constraints cost in one step, by job."""

    def __init__(self) -> None:
        self._seconds: dict[int, dict[int, float]] = {}
        self._grammars: dict[int, Grammar] = {}
        self._total = 0.0

    def charge(self, job_id: int, index: int, grammar: Grammar, seconds: float) -> None:
        by_choice = self._seconds.setdefault(job_id, {})
        self._total += seconds - by_choice.get(index, 0.0)
        by_choice[index] = seconds
        self._grammars[job_id] = grammar

    def refund(self, job_id: int) -> None:
        self._total -= sum(self._seconds.pop(job_id, {}).values())

    def refusals(self) -> Iterator[tuple[int, OpenLLMException]]:
        """The costliest jobs, until the rest fit."""
        if self._total <= _MAX_STEP_SECONDS:
            return
        costs = {job_id: sum(by_choice.values()) for job_id, by_choice in self._seconds.items()}
        for job_id in sorted(costs, key=costs.__getitem__, reverse=True):
            if self._total > _MAX_STEP_SECONDS and costs[job_id] > _CHEAP_GRAMMAR_SECONDS * len(self._seconds[job_id]):
                self.refund(job_id)
                cause = f"it is the costliest of those that hold vLLM up for over {_MAX_STEP_SECONDS} s a step."
                yield job_id, _too_costly(self._grammars[job_id], cause)


@attrs.frozen
class _Submission:
    id: int
    choices: dict[int, _Choice]
    """Those that still run."""
    max_unread: int
    mailbox: Mailbox = attrs.Factory(Mailbox)
    verdict: PendingVerdict = attrs.Factory(Future)


class Dispatcher:
    """One thread writes to the host and one reads, so that no caller's event loop ever waits for it."""

    def __init__(self, host: HostProcess, capacity: int, stats: BackendStats) -> None:
        self._host = host
        self._capacity = capacity
        self._stats = stats
        self._ids = itertools.count()
        self._errands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # over the three below; reentrant, since a finalizer may close at any point
        self._jobs: dict[int, _Submission] = {}
        self._num_accepted = 0
        self._end_reason: str | None = None
        self._writer = threading.Thread(target=self._write, name="openllm-vllm-writer", daemon=True)
        self._reader = threading.Thread(target=self._read, name="openllm-vllm-reader", daemon=True)
        self._writer.start()
        self._reader.start()

    def check_room(self, width: int) -> None:
        if self._end_reason is not None:
            raise GenerationError(self._end_reason)
        check_capacity(width, self._num_accepted, self._capacity)

    def submit(
        self, request: Request, grammar: Grammar | None, keep_alive: object, pictures: Pictures | None = None
    ) -> tuple[Stream, PendingVerdict]:
        width, root = request.config.n, Continuation(request.config, list(request.token_ids))
        if grammar:
            _check_cost(grammar, width)
        choices = {index: _Choice(root.fork(), grammar and grammar.fork(), width) for index in range(width)}
        job = _Submission(next(self._ids), choices, MAX_UNREAD_EVENTS * width)
        job.verdict.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it under us
        with self._lock:
            self.check_room(width)
            self._num_accepted += width
            self._jobs[job.id] = job
            lark = grammar.process.compiled.lark if grammar else None
            self._errands.put(partial(self._host.send, Start(job.id, attrs.evolve(request, images=()), lark, pictures)))

        def stop(index: int | None) -> None:
            self._errands.put(partial(self._stop, job, index))  # takes no lock, so a finalizer may call it

        return Stream(job.mailbox, width, stop, keep_alive), job.verdict

    def stats(self) -> BackendStats:
        if self._end_reason is not None:
            return attrs.evolve(self._stats, num_running=0, num_used_blocks=0, healthy=False)
        # vLLM reports after a step, so it has not counted the requests that arrived during this one.
        return attrs.evolve(self._stats, num_waiting=max(self._num_accepted - self._stats.num_running, 0))

    def close(self) -> None:
        self._end("The model has been closed.")
        if threading.current_thread() not in (self._reader, self._writer):
            self._reader.join()

    def _write(self) -> None:
        for errand in iter(self._errands.get, None):
            errand()

    def _read(self) -> None:
        try:
            for message in self._host.incoming:
                if isinstance(message, Verdict):
                    with self._lock:
                        self._hear_verdict(message)
                else:
                    self._deliver(message)
        finally:
            if self._end_reason is None:
                logger.error(_DIED)
            self._end(_DIED)
            self._writer.join()
            self._host.reap()

    def _hear_verdict(self, verdict: Verdict) -> None:
        if job := self._jobs.get(verdict.job_id):
            if verdict.refusal:
                self._stop(job)
            job.verdict.set_result(verdict.refusal)

    def _deliver(self, step: Step) -> None:
        """Without the lock: grammars are slow, and `submit` takes it on an event loop."""
        self._stats = step.stats
        budget, posted = _StepBudget(), []
        for job_id, item in step.news:
            if job := self._jobs.get(job_id):
                try:
                    self._post(job, item, budget)
                except OpenLLMException as error:
                    budget.refund(job_id)
                    self._fail(job, error)
                posted.append(job.mailbox)
        for job_id, reason in budget.refusals():
            if job := self._jobs.get(job_id):
                self._fail(job, reason)
        wake_readers(posted)

    def _fail(self, job: _Submission, error: OpenLLMException) -> None:
        self._stop(job)
        kind = ConstraintError if isinstance(error, ConstraintError) else GenerationError
        job.mailbox.items.append(kind(str(error)))

    def _post(self, job: _Submission, item: Event | OpenLLMException, budget: _StepBudget) -> None:
        if isinstance(item, OpenLLMException):
            raise item
        if len(job.mailbox.items) >= job.max_unread:
            raise GenerationError(UNREAD_MESSAGE)
        if choice := job.choices.get(item.index):
            choice.cut_at_end(item)
            if item.finish_reason:
                self._stop(job, item.index)  # first, so that a reader who has seen the end finds its place free
            elif choice.grammar:
                budget.charge(job.id, item.index, choice.grammar, choice.seconds)
            job.mailbox.items.append(item)

    def _stop(self, job: _Submission, index: int | None = None) -> None:
        """End one choice, or all."""
        with self._lock:
            if indices := [each for each in job.choices if index in (None, each)]:
                for each in indices:
                    del job.choices[each]
                self._num_accepted -= len(indices)
                self._errands.put(partial(self._host.send, Stop(job.id, indices)))
            if not job.choices:
                self._jobs.pop(job.id, None)

    def _end(self, reason: str) -> None:
        with self._lock:
            self._end_reason = self._end_reason or reason
            jobs, self._jobs = list(self._jobs.values()), {}
        for job in jobs:
            job.mailbox.items.append(GenerationError(self._end_reason))
            if not job.verdict.done():
                job.verdict.set_result(GenerationError(self._end_reason))
        wake_readers(job.mailbox for job in jobs)
        self._errands.put(None)
        self._host.hang_up()
