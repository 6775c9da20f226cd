"""Rounding a row of activations to bytes, which an integer product does at every step.

A rounded row has, for each run of its format, the signed bytes, then their scale, then a word for their sum. If the
format has offsets, that word is the scaled sum, which they are multiplied by. Otherwise it is the whole number that the
run's dot product starts from, so that the zero that all codes share costs no arithmetic.

Where neighbours need opposite signs, some bytes are negated, and a mask for each byte follows. The product inverts the
codes under that mask, which is exact: `code * a` is `(255 - code) * -a + 255 * a`, and the dot product starts
from the second term.
"""

import functools

import numba
import numpy as np

from openllm.kernels.dots import code_offset, needs_opposite_signs
from openllm.kernels.formats import SPAN, Layout
from openllm.kernels.jit import Routine, inlined_kernel
from openllm.kernels.matrix import MATRIX, MatrixRecord
from openllm.kernels.memory import load, store_bytes
from openllm.kernels.pointers import FLOAT_POINTER, Pointer, pointer
from openllm.kernels.tiles import LANES, Tile, absolute, maximum, nearest, row_max, row_sum, swap_lanes, where_less

_SIGNS = np.array([1, -1] * (LANES // 2), np.float32)


def words_of(layout: Layout) -> int:
    """The length of a rounded span."""
    return SPAN // layout.run * (layout.run // 4 * (2 if needs_opposite_signs(layout) else 1) + 2)


def rounding_routine(layout: Layout) -> Routine:
    lift = 0 if layout.offset else code_offset(layout) - layout.zero
    return _rounding_routine(layout.run, layout.limited_pairs, needs_opposite_signs(layout), bool(layout.offset), lift)


@inlined_kernel
def _sizes(x: Tile, limited_pairs: int) -> Tile:
    """What must fit a byte: each activation, or the sum of those of one sign within its pairs."""
    if not limited_pairs:
        return absolute(x)
    ups, downs = maximum(x, 0.0), maximum(0.0 - x, 0.0)
    ups, downs = ups + swap_lanes(ups, 1), downs + swap_lanes(downs, 1)
    if limited_pairs > 1:
        ups, downs = ups + swap_lanes(ups, 4), downs + swap_lanes(downs, 4)
    if limited_pairs > 2:
        ups, downs = ups + swap_lanes(ups, 8), downs + swap_lanes(downs, 8)
    return maximum(ups, downs)


@functools.cache
def _rounding_routine(run: int, limited_pairs: int, negates: bool, has_offsets: bool, lift: int) -> Routine:
    top = 128 - max(limited_pairs, 1)  # Rounding may add one for each pair, and 128 times a code fits 16 bits.

    def round_row(matrix: MatrixRecord, row: Pointer, out: Pointer, spare: Pointer) -> None:
        """`spare` has room for a row."""
        if matrix.order:
            order = pointer(matrix.order, np.int32)
            for i in range(matrix.depth):
                spare[i] = row[order[i]]
            row = spare
        for start in range(0, matrix.depth, run):
            first, last = load(row + start), load(row + (start + run - LANES))
            sizes = maximum(_sizes(first, limited_pairs), _sizes(last, limited_pairs))
            peak = max(row_max(sizes), np.float32(1e-30))
            inverse, scale = np.float32(top) / peak, peak * np.float32(1 / top)
            first, last = nearest(first * inverse), nearest(last * inverse)
            total, rest = row_sum(first + last if run > LANES else first), np.float32(0)
            if negates:
                signs = load(pointer(_SIGNS, np.float32))
                first_mask, last_mask = where_less(first * signs, 0, 255, 0), where_less(last * signs, 0, 255, 0)
                store_bytes(out + (run // 4 + 2), first_mask)
                store_bytes(out + (run // 4 + 2 + (run - LANES) // 4), last_mask)
                rest = row_sum(first * first_mask + last * last_mask if run > LANES else first * first_mask)
                first, last = absolute(first) * signs, absolute(last) * signs
            store_bytes(out, first)
            store_bytes(out + (run - LANES) // 4, last)
            out += run // 4
            out[0] = scale + total * np.float32(0)  # No byte can hold a NaN, so the scale does.
            if has_offsets:
                out[1] = scale * total
            else:
                pointer(out, np.int32)[1] = np.int32(total) * lift + np.int32(rest)
            out += 2 + (run // 4 if negates else 0)

    parameters = numba.from_dtype(MATRIX), *[FLOAT_POINTER] * 3
    return Routine(round_row, parameters, f"{run}_{limited_pairs}_{negates}_{has_offsets}_{lift % 256}")
