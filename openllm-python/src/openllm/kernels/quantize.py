"""Rounding weights to small integers, once. A kernel works on 16 outputs at a time, one in each lane."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.blocks import Blocks, with_zero_points
from openllm.kernels.formats import LAYOUTS, SPAN, WITH_STEPS, WITH_ZERO_POINTS
from openllm.kernels.jit import entry_point, kernel
from openllm.kernels.matrix import Matrix, as_panels, padded
from openllm.kernels.memory import FLOAT16, load, stack_rows, store, store_bytes, store_float16, widen
from openllm.kernels.pointers import Pointer, pointer
from openllm.kernels.tiles import LANES, Tile, fma, maximum, minimum, nearest, to_int, where_less, zeros

BITS = {"int8": 8, "int4": 4}
HEAD_BITS = 8
"""Errors in the output head go straight into the logits, so it has more bits than the layers."""

_SMALLEST_FLOAT16 = 2.0**-24
_LEAST_PEAK = 2.0**-12
_TRIMS = (-0.3, 0.05, 0.4, 0.75)
"""Below 8 bits it pays to clip the extremes. These are tried at each end of a run's range, in steps of its grid."""
_NUM_REFITS = 2
_STEPPED_GROUP, _TOP_STEP = 256, 63
_NUM_RUNS = _STEPPED_GROUP // SPAN
_NUM_STEPS = 2 * _NUM_RUNS


def can_quantize(slabs: Iterable[NDArray[Any]]) -> bool:
    """Not if all of a matrix's weights are so small that the float16 scales would lose their digits."""
    return not all(np.abs(slab.astype(np.float32)).max() < _LEAST_PEAK for slab in slabs)


def _format_for(bits: int, depth: int) -> tuple[int, int]:
    """With its group size. Steps cost fewer bits than zero points, but their groups are too wide to pad."""
    if bits in WITH_STEPS and depth % _STEPPED_GROUP == 0:
        return WITH_STEPS[bits], _STEPPED_GROUP
    return WITH_ZERO_POINTS[bits], 2 * SPAN if bits == 8 else SPAN


def bytes_per_weight(bits: int, depth: int) -> float:
    format, group_size = _format_for(bits, depth)
    return LAYOUTS[format].bytes_per_weight(group_size)


def pack_quantized(weights: NDArray[Any], bits: int) -> Matrix:
    return quantize(weights, bits).pack()


def quantize(weights: NDArray[Any], bits: int) -> Blocks:
    """Round [output, input] weights to 4, 5, 6 or 8 bits. A group with one that is not finite has a NaN scale."""
    format, group_size = _format_for(bits, weights.shape[1])
    panels = np.ascontiguousarray(as_panels(padded(weights, 1, group_size))).astype(np.float32, copy=False)
    count, depth, _ = panels.shape
    quads = np.empty((count, depth // 4, LANES), np.int32)
    scales = np.empty((count, depth // group_size, LANES), np.float16)

    def by_output(array: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(np.moveaxis(array, -1, 1)).reshape(count * LANES, *array.shape[1:-1])

    if LAYOUTS[format].step_bits:
        minimums, steps = np.empty_like(scales), np.empty((*scales.shape[:2], _NUM_STEPS, LANES), np.uint8)
        _round_with_steps(panels, bits, quads, scales.view(np.uint16), minimums.view(np.uint16), steps)
        return Blocks(format, by_output(quads).view(np.uint8), by_output(scales), by_output(minimums), by_output(steps))
    zero_points = np.empty(scales.shape, np.float32)
    _round_with_zero_points(panels, bits, quads, scales.view(np.uint16), zero_points)
    codes = by_output(quads).view(np.uint8)
    return with_zero_points(codes, by_output(scales), by_output(zero_points), bits, group_size)


@entry_point
def _round_with_zero_points(
    panels: NDArray[np.float32],
    bits: int,
    quads: NDArray[np.int32],
    scales: NDArray[np.uint16],
    zero_points: NDArray[np.float32],
) -> None:
    num_groups = scales.shape[1]
    size, top, fraction = panels.shape[1] // num_groups, 2**bits - 1, 2 ** (8 - bits)
    for group in range(len(panels) * num_groups):
        weights = pointer(panels, np.float32) + group * size * LANES
        low, high, zero_or_nan = _extremes(weights, size)
        scale = (high - low) / top
        if bits < 8:
            scale, low = _best_grid(weights, top, low, high)
        scale = _as_stored(scale + _SMALLEST_FLOAT16 + zero_or_nan, pointer(scales, np.uint16) + group * LANES)
        zero = _clamp(nearest(low / scale * -fraction), 255) / fraction
        store(pointer(zero_points, np.float32) + group * LANES, zero)
        target = pointer(quads, np.int32) + group * size * LANES // 4
        _write_codes(weights, size, top, scale, zero, target)


@entry_point
def _round_with_steps(
    panels: NDArray[np.float32],
    bits: int,
    quads: NDArray[np.int32],
    scales: NDArray[np.uint16],
    minimums: NDArray[np.uint16],
    steps: NDArray[np.uint8],
) -> None:
    num_groups, top, grids = scales.shape[1], 2**bits - 1, pointer(stack_rows(_NUM_STEPS), np.float32)
    for group in range(len(panels) * num_groups):
        weights = pointer(panels, np.float32) + group * _STEPPED_GROUP * LANES
        widest = lowest = flaws = zeros(1)
        for run in range(_NUM_RUNS):
            low, high, zero_or_nan = _extremes(weights + run * SPAN * LANES, np.int64(SPAN))
            scale, low = _best_grid(weights + run * SPAN * LANES, top, low, high)
            store(grids + run * LANES, scale)
            store(grids + (_NUM_RUNS + run) * LANES, low)
            widest, lowest, flaws = maximum(scale, widest), minimum(low, lowest), flaws + zero_or_nan
        unit = _as_stored(widest / _TOP_STEP + _SMALLEST_FLOAT16 + flaws, pointer(scales, np.uint16) + group * LANES)
        low_unit = _as_stored(lowest / _TOP_STEP - _SMALLEST_FLOAT16, pointer(minimums, np.uint16) + group * LANES)
        for run in range(_NUM_RUNS):
            own, wanted = weights + run * SPAN * LANES, grids + run * LANES
            near = nearest(load(wanted) / unit), nearest(load(wanted + _NUM_RUNS * LANES) / low_unit)
            step, low_step = _best_steps(own, top, near, (unit, low_unit))
            store_bytes(pointer(steps, np.uint8) + (group * _NUM_STEPS + run) * LANES, step)
            store_bytes(pointer(steps, np.uint8) + (group * _NUM_STEPS + _NUM_RUNS + run) * LANES, low_step)
            target = pointer(quads, np.int32) + (group * _NUM_RUNS + run) * SPAN * LANES // 4
            _write_codes(own, np.int64(SPAN), top, step * unit, 0.0 - low_step * low_unit / (step * unit), target)


@kernel
def _clamp(code: Tile, top: int) -> Tile:
    return minimum(maximum(code, 0), top)


@kernel
def _as_stored(row: Tile, target: Pointer) -> Tile:
    store_float16(target, row)
    return widen(target, FLOAT16)


@kernel
def _extremes(weights: Pointer, size: int | np.int64) -> tuple[Tile, Tile, Tile]:
    """Offsets are stored without a sign of their own, so the range takes in zero. The third is NaN or 0."""
    low = high = zero_or_nan = zeros(1)
    for i in range(size):
        weight = load(weights + i * LANES)
        low, high, zero_or_nan = minimum(weight, low), maximum(weight, high), fma(weight, 0.0, zero_or_nan)
    return low, high, zero_or_nan


@kernel
def _write_codes(weights: Pointer, size: int | np.int64, top: int, scale: Tile, zero: Tile, quads: Pointer) -> None:
    for start in range(0, size, 4):
        quad = to_int(zeros(1))
        for i in range(4):
            quad = quad + (to_int(_clamp(nearest(load(weights + (start + i) * LANES) / scale + zero), top)) << 8 * i)
        store(quads + start // 4 * LANES, quad)


@kernel
def _best_grid(weights: Pointer, top: int, lowest: Tile, highest: Tile) -> tuple[Tile, Tile]:
    """The step and the lowest level of the grid with the least error that the search finds for one run."""
    total, sum_w = np.float32(SPAN), zeros(1)
    for i in range(SPAN):
        sum_w = sum_w + load(weights + i * LANES)
    full = (highest - lowest) / top
    best_scale, best_low, least = full, lowest, zeros(1) + np.inf
    for trial in range(len(_TRIMS) ** 2 + _NUM_REFITS):
        scale, low = best_scale, best_low
        if trial < len(_TRIMS) ** 2:
            below, above = _TRIMS[trial // len(_TRIMS)], _TRIMS[trial % len(_TRIMS)]
            scale, low = full * (1 - (below + above) / top), fma(full, below, lowest)
        inverse = 1.0 / scale
        start = 0.0 - low * inverse
        sum_q = sum_qq = sum_qw = zeros(1)
        for i in range(SPAN):
            weight = load(weights + i * LANES)
            code = _clamp(nearest(fma(weight, inverse, start)), top)
            sum_q, sum_qq, sum_qw = sum_q + code, fma(code, code, sum_qq), fma(code, weight, sum_qw)
        # The least-squares grid for those codes, moved until zero lies within it.
        scale = maximum((sum_qw * total - sum_q * sum_w) / (sum_qq * total - sum_q * sum_q), 0)
        low = maximum(minimum((sum_w - scale * sum_q) / total, 0), scale * -top)
        # Its error, less the sum of the weights' squares, which is the same for every grid.
        error = scale * (scale * sum_qq + 2.0 * (low * sum_q - sum_qw)) + low * (low * total - 2.0 * sum_w)
        error = where_less(zeros(1), sum_qq * total * 0.9999 - sum_q * sum_q, error, np.inf)  # Equal codes fit no line.
        best_scale, best_low = where_less(error, least, scale, best_scale), where_less(error, least, low, best_low)
        least = minimum(error, least)
    return best_scale, best_low


@kernel
def _best_steps(weights: Pointer, top: int, near: tuple[Tile, Tile], units: tuple[Tile, Tile]) -> tuple[Tile, Tile]:
    """Of a run's two steps and their neighbours, the pair with the least error."""
    best_step = best_low_step = zeros(1)
    least = zeros(1) + np.inf
    for trial in range(9):
        step, low_step = _clamp(near[0] + (trial // 3 - 1), _TOP_STEP), _clamp(near[1] + (trial % 3 - 1), _TOP_STEP)
        scale, low, error = step * units[0], low_step * units[1], zeros(1)
        inverse = 1.0 / scale
        for i in range(SPAN):
            above = load(weights + i * LANES) - low
            miss = _clamp(nearest(above * inverse), top) * scale - above
            error = fma(miss, miss, error)
        best_step = where_less(error, least, step, best_step)
        best_low_step, least = where_less(error, least, low_step, best_low_step), minimum(error, least)
    return best_step, best_low_step
