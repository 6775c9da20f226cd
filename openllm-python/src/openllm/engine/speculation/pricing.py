"""Which guesses are worth a row of the step. Times are in units of a step with one row."""

from typing import NamedTuple

MAX_ROWS = 16
"""Beyond this, a step is bound by arithmetic and not by memory, so even a sure guess gains nothing."""

_CHEAP_ROWS = 4
_CHEAP_ROW_TIME = 0.05
_FULL_ROW_TIME = 0.16
_MARGIN = 0.03
"""A guess must beat its price by this much, for the Python around it and for luck."""
_MIN_SCALE = 0.5
_MAX_BASELINE_AGE = 32
_LEARNING_RATE = 0.05
_RECOVERY_RATE = 0.0005


class Offer(NamedTuple):
    """The guesses that one sequence could make."""

    chances: list[float]
    """That each is right, if those before it are."""
    time: float
    """What it takes to make each."""


def _step_time(num_rows: int) -> float:
    num_cheap = min(num_rows, _CHEAP_ROWS)
    return 1 + (num_cheap - 1) * _CHEAP_ROW_TIME + (num_rows - num_cheap) * _FULL_ROW_TIME


class Pricing:
    """Starts from a CPU's typical cost of a row, and scales it by what rows are seen to cost on this runner."""

    def __init__(self) -> None:
        self._scale = 1.0
        self._baseline_rows = 0
        self._baseline_seconds = 0.0
        self._baseline_age = 0

    def allot(self, offers: list[Offer], num_rows: int) -> list[int]:
        """Count out guesses, likeliest first, for as long as each raises the step's expected tokens per second."""
        counts = [0] * len(offers)
        gains = [offer.chances[0] for offer in offers]
        tokens, time = float(num_rows), _step_time(num_rows)
        for rows in range(num_rows, MAX_ROWS):
            best = gains.index(max(gains))
            chances, guess_time = offers[best]
            price = self._scale * (_step_time(rows + 1) - _step_time(rows)) + guess_time
            if gains[best] < price * tokens / time + _MARGIN:
                break
            tokens += gains[best]
            time += price
            counts[best] += 1
            gains[best] *= chances[counts[best]] if counts[best] < len(chances) else 0
        return counts

    def observe(self, num_rows: int, num_guesses: int, seconds: float) -> None:
        """Learn from a step that only decoded, by comparing it with a recent one that had no guesses."""
        self._baseline_age += 1
        if not num_guesses:
            self._baseline_rows, self._baseline_seconds, self._baseline_age = num_rows, seconds, 0
            self._scale += _RECOVERY_RATE * (1 - self._scale)  # a price too high to pay would never be corrected
        elif num_rows == self._baseline_rows and self._baseline_age < _MAX_BASELINE_AGE and self._baseline_seconds:
            expected = _step_time(num_rows + num_guesses) / _step_time(num_rows) - 1
            error = seconds / self._baseline_seconds - 1 - self._scale * expected
            # Neither a step that the system interrupted, nor jitter beside a tiny expected cost, may move it far.
            correction = min(max(error, -0.5), 0.5) / max(expected, _FULL_ROW_TIME)
            self._scale = max(self._scale + _LEARNING_RATE * correction, _MIN_SCALE)
