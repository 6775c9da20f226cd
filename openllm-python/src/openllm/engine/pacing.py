"""How much of a prompt one step may read, from how long the last steps took.

Work is counted in units of one token at the start of a sequence.
"""

import time
from collections.abc import Iterator

_SHARED_STEP_SECONDS = 0.25
"""Half of the longest wait that a running stream should see, which leaves room for a wrong estimate."""
_LONE_STEP_SECONDS = 2.0
"""With no stream running, a step's length only delays new arrivals and cancellations."""
_FIRST_BUDGET = 32
_MIN_SHARED_BUDGET = 4
_MIN_LONE_BUDGET = 64
_FULL_BUDGET = 512
_MAX_BUDGET = 2048
_ATTENTION_SPAN = 4096
"""About the position at which attention costs a small model as much as its matrix products do."""


def token_cost(position: int) -> float:
    return 1 + position / _ATTENTION_SPAN


def image_seconds(step_seconds: float) -> float:
    """How long to work on images after a step of this length. To pause that work costs nothing, so it is never long."""
    return min(max(_SHARED_STEP_SECONDS - step_seconds, step_seconds / 2), _SHARED_STEP_SECONDS)


def ends_within(pieces: Iterator[None], seconds: float) -> bool:
    """Do one piece of work, and more until the time is up. Return whether none is left."""
    deadline = time.perf_counter() + seconds
    return all(time.perf_counter() < deadline for _ in pieces)


class Pacer:
    def __init__(self) -> None:
        self.is_awaited = False
        self._work = 0.0
        self._seconds = 0.0

    def prefill_budget(self, decode_work: float) -> float:
        """Return the work that a step may spend on prompts, beside that of its running streams."""
        if not self._seconds:
            return _FIRST_BUDGET if decode_work else _MIN_LONE_BUDGET
        speed = self._work / self._seconds
        quick = min(speed * _SHARED_STEP_SECONDS, _MAX_BUDGET)
        if decode_work:
            # Where decoding alone fills the step, prompts still get a third of it.
            return max(quick - decode_work, decode_work / 2, _MIN_SHARED_BUDGET)
        slow = 0 if self.is_awaited else min(speed * _LONE_STEP_SECONDS, _FULL_BUDGET)
        return max(quick, slow, _MIN_LONE_BUDGET)

    def observe(self, work: float, seconds: float) -> None:
        """Learn from a step that read part of a prompt. A long step that was slower than expected counts alone."""
        slowed = seconds > _SHARED_STEP_SECONDS and seconds * self._work > work * self._seconds
        kept = 0.0 if slowed else 0.5
        self._work = kept * self._work + work
        self._seconds = kept * self._seconds + seconds
