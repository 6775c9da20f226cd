"""Which choices run together, and when. A batch of CTranslate2's takes nobody in once it runs."""

import math
import threading
import time

from openllm.backends.ctranslate.choice import Choice
from openllm.engine.worker import check_capacity
from openllm_core.exceptions import GenerationError

_MAX_LENGTH_GAP = 64
"""A batch reads as much of each prompt at once as its shortest has, and the rest a step at a time."""
_LULL_SECONDS = 0.01
"""With nothing running, a batch starts when nobody has joined it for this long."""
_BUSY_LULL_SECONDS = 0.25
"""Beside a running batch, or after a larger one, it pays to wait longer: its callers come back one by one."""
_MAX_WAIT_SECONDS = 2.0


class WaitingRoom:
    def __init__(self, max_num_seqs: int, max_queue: int) -> None:
        self._max_num_seqs = max_num_seqs
        self._capacity = max_num_seqs + max_queue
        self._changed = threading.Condition()  # reentrant, as a stream's finalizer needs
        self.waiting: dict[Choice, float] = {}
        """When each came, the oldest first."""
        self.running: set[Choice] = set()
        self.is_closed = False
        self._last_batch_size = 0

    def check_room(self, width: int) -> None:
        if self.is_closed:
            raise GenerationError("The model has been closed.")
        check_capacity(width, len(self.waiting) + len(self.running), self._capacity)

    def enter(self, choices: list[Choice]) -> None:
        with self._changed:
            self.check_room(len(choices))
            self.waiting |= dict.fromkeys(choices, time.monotonic())
            self._changed.notify_all()

    def leave(self, choice: Choice) -> None:
        with self._changed:
            choice.is_over = True
            self.waiting.pop(choice, None)
            self.running.discard(choice)
            if self.waiting:
                self._changed.notify_all()

    def close(self) -> list[Choice]:
        """Return those who were still here."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()
            return [*self.waiting, *self.running]

    def next_batch(self) -> list[Choice]:
        """Wait until a batch is due. It is empty once the room is closed."""
        with self._changed:
            while not self.is_closed:
                waiting = self.waiting.copy()  # a finalizer may change the original at any point
                batch = self._oldest_batch(waiting)
                seconds = self._due(batch, waiting) - time.monotonic() if batch else math.inf
                if seconds > 0:
                    self._changed.wait(seconds if batch else None)
                    continue
                for choice in batch:
                    self.running.add(choice)
                    if self.waiting.pop(choice, None) is None:
                        self.running.discard(choice)
                self._last_batch_size = len(batch)
                self._changed.notify_all()
                return batch
            return []

    def _oldest_batch(self, waiting: dict[Choice, float]) -> list[Choice]:
        num_free = self._max_num_seqs - len(self.running)
        if not waiting or num_free < 1:
            return []
        oldest = next(iter(waiting))
        if oldest.needs_logits:  # CTranslate2 does not tell which row of a batch's logits is whose.
            return [oldest]
        batch: list[Choice] = []
        shortest = longest = oldest.num_tokens
        for choice in waiting:
            low, high = min(shortest, choice.num_tokens), max(longest, choice.num_tokens)
            # Beside a prompt of one token, CTranslate2 reports the rest of a longer one as its output.
            fits = high - low <= (_MAX_LENGTH_GAP if low > 1 else 0)
            if fits and choice.sampling == oldest.sampling and not choice.needs_logits:
                batch.append(choice)
                shortest, longest = low, high
        return batch[:num_free]

    def _due(self, batch: list[Choice], waiting: dict[Choice, float]) -> float:
        if batch[0].needs_logits or len(batch) == self._max_num_seqs:
            return -math.inf
        lull = _BUSY_LULL_SECONDS if self.running or len(batch) < self._last_batch_size else _LULL_SECONDS
        return min(waiting[batch[-1]] + lull, waiting[batch[0]] + _MAX_WAIT_SECONDS)
