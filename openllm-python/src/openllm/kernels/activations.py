"""Rounding a row of activations to bytes, which an integer product does at every step.

A rounded row has, for each run of its format, the signed bytes, then their scale, then a word for their sum. If the
format has offsets, that word is the scaled sum, which they are multiplied by. Otherwise it is the whole number that the
run's dot product starts from, so that the zero that all codes share costs no arithmetic.
"""

import functools

import numba
import numpy as np

from openllm.kernels.dots import code_offset
from openllm.kernels.formats import SPAN, Layout
from openllm.kernels.jit import Routine
from openllm.kernels.matrix import MATRIX, MatrixRecord
from openllm.kernels.memory import load, store_bytes
from openllm.kernels.pointers import FLOAT_POINTER, Pointer, pointer
from openllm.kernels.tiles import LANES, absolute, maximum, nearest, row_max, row_sum, swap_pairs


def words_of(layout: Layout) -> int:
    """The length of a rounded span."""
    return SPAN // layout.run * (layout.run // 4 + 2)


def rounding_routine(layout: Layout) -> Routine:
    lift = 0 if layout.offset else code_offset(layout) - layout.zero
    return _rounding_routine(layout.run, layout.limits_pairs, bool(layout.offset), lift)


@functools.cache
def _rounding_routine(run: int, limits_pairs: bool, has_offsets: bool, lift: int) -> Routine:
    def round_row(matrix: MatrixRecord, row: Pointer, out: Pointer, spare: Pointer) -> None:
        """`spare` has room for a row."""
        if matrix.order:
            order = pointer(matrix.order, np.int32)
            for i in range(matrix.depth):
                spare[i] = row[order[i]]
            row = spare
        for start in range(0, matrix.depth, run):
            first, last = load(row + start), load(row + (start + run - LANES))
            sizes = maximum(absolute(first), absolute(last))
            if limits_pairs:
                sizes = maximum(sizes, maximum(absolute(first + swap_pairs(first)), absolute(last + swap_pairs(last))))
            peak = max(row_max(sizes), np.float32(1e-30))
            inverse, scale = np.float32(127) / peak, peak * np.float32(1 / 127)
            first, last = nearest(first * inverse), nearest(last * inverse)
            store_bytes(out, first)
            store_bytes(out + (run - LANES) // 4, last)
            total = row_sum(first + last if run > LANES else first)
            out += run // 4
            out[0] = scale + total * np.float32(0)  # No byte can hold a NaN, so the scale does.
            if has_offsets:
                out[1] = scale * total
            else:
                pointer(out, np.int32)[1] = np.int32(total) * lift
            out += 2

    parameters = numba.from_dtype(MATRIX), *[FLOAT_POINTER] * 3
    return Routine(round_row, parameters, f"{run}_{limits_pairs}_{has_offsets}_{lift % 256}")
