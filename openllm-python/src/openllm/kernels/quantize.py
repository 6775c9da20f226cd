"""Rounding weights to small integers, once. A kernel works on 16 outputs at a time, one in each lane."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.blocks import with_zero_points
from openllm.kernels.formats import LAYOUTS, WITH_ZERO_POINTS
from openllm.kernels.jit import entry_point, kernel
from openllm.kernels.matrix import Matrix, as_panels, padded
from openllm.kernels.memory import FLOAT16, load, store, store_float16, widen
from openllm.kernels.pointers import Pointer, pointer
from openllm.kernels.tiles import LANES, Tile, fma, maximum, minimum, nearest, to_int, where_less, zeros

BITS = {"int8": 8, "int4": 4}
HEAD_BITS = 8
"""Errors in the output head go straight into the logits, so it never has fewer."""
GROUP_SIZES = {8: 64, 4: 32}
"""By bits."""

_SMALLEST_FLOAT16 = 2.0**-24
_LEAST_PEAK = 2.0**-12
# At 4 bits it pays to clip a group's extremes. These are the shares of its range that are tried.
_RANGES = (1.0, 0.95, 0.9, 0.85, 0.8)
_NUM_REFITS = 3


def can_quantize(slabs: Iterable[NDArray[Any]]) -> bool:
    """Not if all of a matrix's weights are so small that the float16 scales would lose their digits."""
    return not all(np.abs(slab.astype(np.float32)).max() < _LEAST_PEAK for slab in slabs)


def bytes_per_weight(bits: int) -> float:
    return bits / 8 + LAYOUTS[WITH_ZERO_POINTS[bits]].header_bytes / LANES / GROUP_SIZES[bits]


def pack_quantized(weights: NDArray[Any], bits: int) -> Matrix:
    """Quantise [output, input] weights. A group with a weight that is not finite gets NaN for its scale."""
    group_size = GROUP_SIZES[bits]
    panels = np.ascontiguousarray(as_panels(padded(weights, 1, group_size)), np.float32)
    quads = np.empty((len(panels), panels.shape[1] // 4, LANES), np.int32)
    scales = np.empty((len(panels), panels.shape[1] // group_size, LANES), np.float16)
    zero_points = np.empty(scales.shape, np.float32)
    _quantize_groups(panels, bits, quads, scales.view(np.uint16), zero_points)
    codes = _by_output(quads).view(np.uint8)
    return with_zero_points(codes, _by_output(scales), _by_output(zero_points), bits, group_size).pack()


def _by_output(panels: NDArray[Any]) -> NDArray[Any]:
    return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(-1, panels.shape[1])


@entry_point
def _quantize_groups(
    panels: NDArray[np.float32],
    bits: int,
    quads: NDArray[np.int32],
    scales: NDArray[np.uint16],
    zero_points: NDArray[np.float32],
) -> None:
    num_groups = scales.shape[1]
    size, top = panels.shape[1] // num_groups, 2**bits - 1
    for group in range(len(panels) * num_groups):
        weights = pointer(panels, np.float32) + group * size * LANES
        low = high = zero_or_nan = zeros(1)
        for i in range(size):
            weight = load(weights + i * LANES)
            low, high, zero_or_nan = minimum(weight, low), maximum(weight, high), fma(weight, 0.0, zero_or_nan)
        scale = (high - low) / top
        if bits == 4:
            scale, low = _best_grid(weights, size, scale, low)
        stored_scale = pointer(scales, np.uint16) + group * LANES
        store_float16(stored_scale, scale + _SMALLEST_FLOAT16 + zero_or_nan)
        scale = widen(stored_scale, FLOAT16)
        fraction = 2 ** (8 - bits)
        zero = minimum(maximum(nearest(low / scale * -fraction), 0), 255) / fraction
        store(pointer(zero_points, np.float32) + group * LANES, zero)
        for start in range(0, size, 4):
            quad = to_int(zeros(1))
            for i in range(4):
                code = _clamp(nearest(load(weights + (start + i) * LANES) / scale + zero), top)
                quad = quad + (to_int(code) << 8 * i)
            store(pointer(quads, np.int32) + (group * size + start) // 4 * LANES, quad)


@kernel
def _clamp(code: Tile, top: int) -> Tile:
    return minimum(maximum(code, 0), top)


@kernel
def _best_grid(weights: Pointer, size: int, full_scale: Tile, full_low: Tile) -> tuple[Tile, Tile]:
    """The step and the lowest level of the 16-level grid with the least error that the search finds."""
    best_scale, best_low, least = full_scale, full_low, zeros(1) + np.inf
    for share in _RANGES:
        scale, low = full_scale * share, full_low * share
        for _ in range(_NUM_REFITS):
            error, next_scale, next_low = _refit(weights, size, scale, low)
            best_scale, best_low = where_less(error, least, scale, best_scale), where_less(error, least, low, best_low)
            least = minimum(error, least)
            scale, low = next_scale, next_low
    return best_scale, best_low


@kernel
def _refit(weights: Pointer, size: int, scale: Tile, low: Tile) -> tuple[Tile, Tile, Tile]:
    """Round to a grid. Return its error, and the least-squares grid for those codes."""
    error = sum_q = sum_qq = sum_w = sum_qw = zeros(1)
    inverse = 1.0 / scale
    for i in range(size):
        weight = load(weights + i * LANES)
        code = _clamp(nearest((weight - low) * inverse), 15)
        miss = fma(code, scale, low) - weight
        error = fma(miss, miss, error)
        sum_q, sum_qq = sum_q + code, fma(code, code, sum_qq)
        sum_w, sum_qw = sum_w + weight, fma(code, weight, sum_qw)
    fitted = maximum((sum_qw * size - sum_q * sum_w) / (sum_qq * size - sum_q * sum_q), 0)
    # A zero point is stored unsigned, so zero must lie within the grid.
    return error, fitted, maximum(minimum((sum_w - fitted * sum_q) / size, 0), fitted * -15)
