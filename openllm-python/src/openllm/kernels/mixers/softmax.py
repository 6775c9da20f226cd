"""From one query's scores to its weights, a stretch of keys at a time."""

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import load, store
from openllm.kernels.pointers import Pointer
from openllm.kernels.rows import exp
from openllm.kernels.tiles import LANES, maximum, row_max, row_sum, zeros


@kernel
def cap_scores(scores: Pointer, count: int, cap: np.float32) -> None:
    for i in range(0, count, LANES):
        store(scores + i, cap - 2 * cap / (1.0 + exp(load(scores + i) * (2 / cap))))


@kernel
def mask_scores(scores: Pointer, count: int, first_seen: int, end_seen: int) -> None:
    for i in range(min(first_seen, count)):
        scores[i] = -np.inf
    for i in range(max(end_seen, 0), count):
        scores[i] = -np.inf


@kernel
def soften(scores: Pointer, count: int, peak: Pointer, total: Pointer, sums: Pointer, width: int) -> None:
    """One stretch of a running softmax: turn scores into weights, and rescale what earlier stretches gave."""
    peaks = zeros(1) + peak[0]
    for i in range(0, count, LANES):
        peaks = maximum(load(scores + i), peaks)
    new_peak, added = row_max(peaks), zeros(1)
    for i in range(0, count, LANES):
        weights = exp(load(scores + i) - new_peak)
        store(scores + i, weights)
        added = added + weights
    if new_peak > peak[0]:
        fade = exp(zeros(1) + (peak[0] - new_peak))
        for i in range(0, width, LANES):
            store(sums + i, load(sums + i) * fade)
        peak[0], total[0] = new_peak, total[0] * row_max(fade)
    total[0] += row_sum(added)
