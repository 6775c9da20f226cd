"""Which choices run together, and when. A batch of CTranslate2's takes nobody in once it runs."""

import math
import threading
import time
from collections import Counter
from weakref import WeakKeyDictionary

from openllm.backends.ctranslate.choice import Choice
from openllm.backends.ctranslate.model import NUM_LANES
from openllm.engine.stream import Mailbox
from openllm.engine.thread import check_capacity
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
        self._batches: list[list[Choice]] = []
        """Each holds a lane while one of its choices runs."""
        self._last_turns: WeakKeyDictionary[Mailbox, float] = WeakKeyDictionary()
        """When each request last got a lane. Its choices share a mailbox, which stands for it."""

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
                batch = self._first_batch(self._in_turn(waiting))
                seconds = self._due(batch, waiting) - time.monotonic() if batch else math.inf
                if seconds > 0:
                    self._changed.wait(seconds if batch else None)
                    continue
                for choice in batch:
                    self._last_turns[choice.mailbox] = time.monotonic()
                    self.running.add(choice)
                    if self.waiting.pop(choice, None) is None:
                        self.running.discard(choice)
                self._batches.append(batch)
                self._last_batch_size = len(batch)
                self._changed.notify_all()
                return batch
            return []

    def _in_turn(self, waiting: dict[Choice, float]) -> list[Choice]:
        """The request with the fewest lanes comes first, then the one that has waited longest. None gets them all."""
        self._batches = [batch for batch in self._batches if not self.running.isdisjoint(batch)]
        lanes = Counter(
            mailbox for batch in self._batches for mailbox in {each.mailbox for each in batch if not each.is_over}
        )
        return sorted(
            (choice for choice in waiting if lanes[choice.mailbox] < NUM_LANES - 1),
            key=lambda choice: (lanes[choice.mailbox], self._last_turns.get(choice.mailbox, waiting[choice])),
        )

    def _first_batch(self, waiting: list[Choice]) -> list[Choice]:
        num_free = self._max_num_seqs - len(self.running)
        if not waiting or num_free < 1:
            return []
        first = waiting[0]
        if first.needs_logits:  # CTranslate2 does not tell which row of a batch's logits is whose.
            return [first]
        batch: list[Choice] = []
        shortest = longest = first.num_tokens
        for choice in waiting:
            low, high = min(shortest, choice.num_tokens), max(longest, choice.num_tokens)
            # Beside a prompt of one token, CTranslate2 reports the rest of a longer one as its output.
            fits = high - low <= (_MAX_LENGTH_GAP if low > 1 else 0)
            if fits and choice.sampling == first.sampling and not choice.needs_logits:
                batch.append(choice)
                shortest, longest = low, high
        return batch[:num_free]

    def _due(self, batch: list[Choice], waiting: dict[Choice, float]) -> float:
        if batch[0].needs_logits or len(batch) == self._max_num_seqs:
            return -math.inf
        lull = _BUSY_LULL_SECONDS if self.running or len(batch) < self._last_batch_size else _LULL_SECONDS
        arrivals = [waiting[choice] for choice in batch]
        return min(max(arrivals) + lull, min(arrivals) + _MAX_WAIT_SECONDS)
