"""The thread that runs the engine, and the bounded queue in front of it."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from openllm.engine.engine import Engine, Outcome
from openllm.engine.job import Job
from openllm.engine.stream import Mailbox, Stream, wake_readers
from openllm.log_names import logged_model, naming_model
from openllm.turns import Turn
from openllm_core.backend import BackendStats
from openllm_core.exceptions import GenerationError, OverloadedError, ValidationError

logger = logging.getLogger("openllm")

MAX_UNREAD_EVENTS = 2048
"""How far, for each choice, a reader may fall behind before its request is ended."""
UNREAD_MESSAGE = "The request was ended because its output was not being read."


def check_capacity(width: int, num_accepted: int, capacity: int) -> None:
    if width > capacity:
        raise ValidationError(
            f"The request needs {width} sequences, and max_num_seqs and max_queue allow {capacity}: "
            "lower n or num_beams.",
            param="n",
        )
    if num_accepted + width > capacity:
        raise OverloadedError(f"The queue is full, with {num_accepted} sequences: try again shortly.")


class EngineThread:
    """Only its thread touches the engine. Other threads leave it commands, which it obeys between steps."""

    def __init__(self, engine: Engine, capacity: int) -> None:
        self._engine = engine
        self._capacity = capacity
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._mailboxes: dict[Job, Mailbox] = {}
        self._lock = threading.RLock()  # over the three below; reentrant, since a finalizer may close at any point
        self._num_accepted = 0
        self._num_arriving = 0
        self._end_reason: str | None = None
        self._turn = Turn()
        serve = naming_model(logged_model())(self._serve)
        self._thread = threading.Thread(target=serve, name="openllm-engine", daemon=True)
        self._thread.start()

    def check_room(self, width: int) -> None:
        """Raise unless a request of this many sequences would be accepted now."""
        if self._end_reason is not None:
            raise GenerationError(self._end_reason)
        check_capacity(width, self._num_accepted, self._capacity)

    def submit(self, job: Job, keep_alive: object = None) -> Stream:
        """The stream holds on to `keep_alive`, an owner that would close this thread if it were dropped."""
        mailbox = Mailbox()
        with self._lock:
            self.check_room(job.width)
            self._num_accepted += job.width
            self._num_arriving += job.width
            self._commands.put(partial(self._add, job, mailbox))

        def stop(index: int | None) -> None:
            self._commands.put(partial(self._stop, job, index))  # takes no lock, so a finalizer may call it

        return Stream(mailbox, job.request.config.n, stop, keep_alive)

    def stats(self) -> BackendStats:
        scheduler, speculator = self._engine.scheduler, self._engine.speculator
        return BackendStats(
            num_running=len(scheduler.running),
            num_waiting=len(scheduler.waiting) + self._num_arriving,
            num_blocks=scheduler.pool.num_blocks,
            num_used_blocks=scheduler.pool.num_used,
            num_preemptions=scheduler.num_preemptions,
            num_draft_tokens=speculator.num_guessed,
            num_accepted_draft_tokens=speculator.num_accepted,
            healthy=self._end_reason is None,
        )

    def close(self) -> None:
        """Let the current step end, fail what is left and free the model."""
        self._refuse_more("The model has been closed.")
        self._commands.put(lambda: None)  # wakes an idle thread
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            while self._end_reason is None:
                if self._engine.is_idle:
                    self._turn.give_up()
                if self._engine.is_idle or not self._commands.empty():
                    self._commands.get()()
                else:
                    self._turn.take()
                    self._deliver(self._engine.step(is_awaited=self._turn.is_awaited))
            self._obey_remaining()
            for job in self._mailboxes:
                self._engine.stop(job)
        except BaseException:  # a panic in a Rust library is no Exception
            logger.exception("The engine has stopped.")
            self._refuse_more("The engine has stopped after an internal error: see the log, and restart it.")
            self._obey_remaining()
        finally:
            self._turn.give_up()
            self._fail_all()
            self._engine.close()

    def _add(self, job: Job, mailbox: Mailbox) -> None:
        self._mailboxes[job] = mailbox
        if self._end_reason is None:
            self._engine.add(job)
        with self._lock:
            self._num_arriving -= job.width

    def _stop(self, job: Job, index: int | None) -> None:
        if job in self._mailboxes and self._end_reason is None:
            self._engine.stop(job, index)
            if job.is_done:
                self._forget(job)

    def _deliver(self, outcomes: list[Outcome]) -> None:
        posted = []
        for job, events, error in outcomes:
            mailbox = self._mailboxes[job]
            if not job.is_done and len(mailbox.items) >= MAX_UNREAD_EVENTS * job.width:
                self._engine.stop(job)
                error = GenerationError(UNREAD_MESSAGE)
            if job.is_done:
                self._forget(job)  # first, so that a reader who has seen the end finds its place free
            if events or error:
                mailbox.items.extend(events if error is None else [error])
                posted.append(mailbox)
        wake_readers(posted)

    def _forget(self, job: Job) -> None:
        del self._mailboxes[job]
        with self._lock:
            self._num_accepted -= job.width

    def _refuse_more(self, reason: str) -> None:
        with self._lock:
            self._end_reason = self._end_reason or reason

    def _obey_remaining(self) -> None:
        while not self._commands.empty():
            self._commands.get()()

    def _fail_all(self) -> None:
        for mailbox in self._mailboxes.values():
            mailbox.items.append(GenerationError(self._end_reason))
        wake_readers(self._mailboxes.values())
        self._mailboxes.clear()
