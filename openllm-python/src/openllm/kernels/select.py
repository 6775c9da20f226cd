"""What a sampler needs from a row of logits, without sorting it."""

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.jit import entry_point
from openllm.kernels.memory import load
from openllm.kernels.pointers import pointer
from openllm.kernels.rows import exp
from openllm.kernels.tiles import LANES, maximum, row_max, row_sum, zeros

_STRETCH = 4 * LANES


def top_indices(logits: NDArray[np.float32], k: int) -> NDArray[np.int64]:
    """The indices of the `k` greatest logits, greatest first. Of equal logits the lower index comes first."""
    logits = np.ascontiguousarray(logits, np.float32)
    peaks = np.empty(-(-len(logits) // _STRETCH), np.float32)
    _find_peaks(logits, peaks)
    # At least k logits reach the k-th highest peak, so nothing below that is wanted.
    if k < len(peaks):
        floor = np.partition(peaks, -k)[-k]
    else:
        floor = np.partition(logits, -k)[-k] if k < len(logits) else np.float32(-np.inf)
    found = np.empty(len(logits), np.int64)
    found = found[: _collect(logits, peaks, floor, k, found)]
    return found[(-logits[found]).argsort(kind="stable")[:k]]


def log_sum_exp(logits: NDArray[np.float32]) -> float:
    return _log_sum_exp(np.ascontiguousarray(logits, np.float32), float(logits.max()))


@entry_point
def _find_peaks(logits: NDArray[np.float32], peaks: NDArray[np.float32]) -> None:
    """The greatest logit of each stretch."""
    start, num_whole = pointer(logits, np.float32), len(logits) // _STRETCH
    for stretch in range(num_whole):
        peak = zeros(1) - np.inf
        for i in range(0, _STRETCH, LANES):
            peak = maximum(load(start + (stretch * _STRETCH + i)), peak)
        peaks[stretch] = row_max(peak)
    if num_whole < len(peaks):
        peaks[num_whole] = -np.inf
        for i in range(num_whole * _STRETCH, len(logits)):
            peaks[num_whole] = max(peaks[num_whole], logits[i])


@entry_point
def _collect(
    logits: NDArray[np.float32], peaks: NDArray[np.float32], floor: float, k: int, found: NDArray[np.int64]
) -> int:
    """List the logits above the floor, and the first `k` that equal it: a grammar leaves nearly all at -inf."""
    count = num_ties = 0
    for stretch in range(len(peaks)):
        if peaks[stretch] > floor or (peaks[stretch] == floor and num_ties < k):
            for i in range(stretch * _STRETCH, min((stretch + 1) * _STRETCH, len(logits))):
                if logits[i] > floor or (logits[i] == floor and num_ties < k):
                    num_ties += logits[i] == floor
                    found[count] = i
                    count += 1
    return count


@entry_point
def _log_sum_exp(logits: NDArray[np.float32], peak: float) -> float:
    start, total = pointer(logits, np.float32), 0.0
    whole = len(logits) - len(logits) % LANES
    for i in range(0, whole, LANES):
        total += row_sum(exp(load(start + i) - peak))
    for i in range(whole, len(logits)):
        total += np.exp(logits[i] - peak)
    return float(peak + np.log(total))
