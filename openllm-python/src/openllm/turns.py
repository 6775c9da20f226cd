"""Models that share a process take turns at its cores, and each that is busy gets an equal share of the time.

A step uses every core, so two at once would only stall each other. Taking a step each would be no fairer: a small
model would make one token for each of a large one's.
"""

import threading
import time
from collections.abc import Callable

SLICE_SECONDS = 0.03
"""How far a model may get ahead of one that waits. At each change the processor's caches start cold."""


class Cores:
    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._changed = threading.Condition()
        self._holder: Turn | None = None
        self._since = 0.0
        self._waiting: list[Turn] = []
        self._level = 0.0
        """The time that the least served of the busy models has had."""

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def take(self, turn: "Turn") -> None:
        with self._changed:
            if self._holder is turn:
                self._charge(turn)
                if all(turn.seconds < other.seconds + SLICE_SECONDS for other in self._waiting):
                    return
                self._holder = None
            else:
                turn.seconds = max(turn.seconds, self._level)  # Resting earns no credit.
            self._waiting.append(turn)
            self._hand_on()
            self._changed.wait_for(lambda: self._holder is turn)

    def give_up(self, turn: "Turn") -> None:
        with self._changed:
            if self._holder is turn:
                self._charge(turn)
                self._holder = None
                self._hand_on()

    def _charge(self, turn: "Turn") -> None:
        now = self._clock()
        turn.seconds += now - self._since
        self._since = now
        self._level = max(self._level, min(each.seconds for each in (turn, *self._waiting)))

    def _hand_on(self) -> None:
        if self._holder is None and self._waiting:
            self._holder = min(self._waiting, key=lambda turn: turn.seconds)
            self._waiting.remove(self._holder)
            self._since = self._clock()
            self._changed.notify_all()


_shared: Cores | None = None


def share_cores() -> None:
    """Have the models that this process loads from now on take turns."""
    global _shared
    _shared = _shared or Cores()


def are_cores_shared() -> bool:
    return _shared is not None


class Turn:
    """One model's place. Its thread calls `take` before each step, and `give_up` before it rests."""

    def __init__(self, cores: Cores | None = None) -> None:
        self.seconds = 0.0
        self._cores = cores or _shared

    @property
    def is_awaited(self) -> bool:
        return self._cores is not None and self._cores.is_wanted

    def take(self) -> None:
        if self._cores:
            self._cores.take(self)

    def give_up(self) -> None:
        if self._cores:
            self._cores.give_up(self)
