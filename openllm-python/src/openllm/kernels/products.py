"""Matrix products: rows of activations times a packed matrix, with float32 sums.

An output's terms are added in one order whatever else is in the batch, so results never depend on batching.
"""

import functools
from typing import TypeAlias, cast

import numba
import numpy as np
from numpy.typing import NDArray

from openllm.kernels import amx
from openllm.kernels.activations import rounding_routine, words_of
from openllm.kernels.dots import needs_opposite_signs
from openllm.kernels.formats import LAYOUTS, SPAN
from openllm.kernels.integers import (
    FEWEST_SHARING_TILES,
    add_integers,
    add_integers_by_amx,
    add_integers_to_rows,
    fetches_per_span,
    suits_amx,
)
from openllm.kernels.jit import Routine, call, entry_point, kernel
from openllm.kernels.matrix import MATRIX, Matrix, MatrixRecord, address
from openllm.kernels.memory import FLOAT32, FP8, TABLE4, choose_rows, column, load, stack_rows, store, store_rows, widen
from openllm.kernels.pointers import FLOAT_POINTER, Pointer, pointer, prefetch, prefetch_to_l2, record_at
from openllm.kernels.processor import CPU_FEATURES
from openllm.kernels.program import ADAPTED_RUN, ADDRESS, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.team import Board, Seat, share, take_seat
from openllm.kernels.tiles import LANES, Tile, fma, zeros

Rows: TypeAlias = tuple[Pointer, int]
"""The first row and the distance between rows."""

# The tallest tiles whose sums stay in registers. A tile may read, but never writes, rows past the last.
FLOAT_HEIGHT = 12 if "avx512f" in CPU_FEATURES else 6
INT_HEIGHT = 8 if "avx512f" in CPU_FEATURES else 4
SPARE_ROWS = amx.HEIGHT

# Values of `accumulate`. Python's own booleans would be constants to Numba, and compile their callees twice.
ADD, REPLACE = cast(bool, np.True_), cast(bool, np.False_)

_ROW_BLOCK_BYTES = 256 * 1024
"""Activations that stay in a core's cache while the panels pass by."""
_FEWEST_BLOCK_ROWS = 48
_BLOCK_UNIT = _FEWEST_BLOCK_ROWS if "amx-int8" in CPU_FEATURES else 24
"""Rows that fill whole tiles in every format."""
_FEWEST_OWN_ROWS = 96
"""With so many for each thread, it keeps the same rows from product to product, and none passes between the cores."""
_LOOKAHEAD_BYTES = 4096
_MOST_SHARING_ROWS = 72

LORA = record_type(a=MATRIX, b=MATRIX, column=INT)
"""What one adapter adds to one part of a product, from `column` on. All zeros if nothing."""


@kernel
def rows_of(array: NDArray[np.float32]) -> Rows:
    return pointer(array, np.float32), array.shape[1]


@kernel
def add_float_product(
    sums: Tile, x: Rows, weights: Pointer, depth: int, format: int, ahead: Pointer, pace: int
) -> Tile:
    """Add `x` times a panel to a tile, and meanwhile fetch `pace` bytes per input from `ahead`."""
    row_bytes = LANES * (4 if format == FLOAT32 else 2)
    for i in range(depth):
        prefetch_to_l2(ahead + i * pace)  # Two panels of floats seldom fit in the first cache.
        sums = fma(column(x[0] + i, x[1], sums), widen(weights + i * row_bytes, format), sums)
    return sums


@kernel
def _add_floats(
    sums: Tile, x: Rows, weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    return add_float_product(sums, x, weights, matrix.depth, format, ahead, pace)


@kernel
def _add_fp8(
    sums: Tile, x: Rows, weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    for start in range(0, matrix.depth, matrix.group_size):
        scales = widen(weights, FLOAT32)
        weights += 4 * LANES
        for i in range(start, start + matrix.group_size):
            prefetch(ahead + i * pace)
            sums = fma(column(x[0] + i, x[1], sums), widen(weights, FP8) * scales, sums)
            weights += LANES
    return sums


@kernel
def _add_from_tables(
    sums: Tile, x: Rows, weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    tables, words = pointer(weights, np.float32), pointer(weights, np.int32) + 16 * LANES
    for i in range(matrix.depth):
        prefetch(ahead + i * pace)
        codes = load(words + (i >> 3) * LANES) >> 4 * (i & 7)
        sums = fma(column(x[0] + i, x[1], sums), choose_rows(tables, codes), sums)
    return sums


@kernel
def panel_start(matrix: MatrixRecord, panel: int) -> Pointer:
    return pointer(matrix.panels, np.uint8) + panel * matrix.panel_bytes


@kernel
def _multiply_many(
    matrix: MatrixRecord,
    weights: Pointer,
    bias: Tile,
    x: Rows,
    num_rows: int,
    out: Rows,
    accumulate: bool,
    format: int,
    ahead: Pointer,
) -> None:
    totals = pointer(stack_rows(_MOST_SHARING_ROWS), np.float32)
    for first in range(0, num_rows, _MOST_SHARING_ROWS):
        count, rows = min(num_rows - first, _MOST_SHARING_ROWS), (x[0] + first * x[1], x[1])
        for index in range(count):
            store(totals + index * LANES, zeros(1))
            prefetch_to_l2(out[0] + (first + index) * out[1])
        add_integers_to_rows(totals, count, zeros(INT_HEIGHT), rows, weights, matrix, format, ahead)
        for index in range(count):
            store_rows(out[0] + (first + index) * out[1], 0, load(totals + index * LANES) + bias, 1, accumulate)


_MATRIX = numba.from_dtype(MATRIX)
_ROWS = numba.types.Tuple((FLOAT_POINTER, numba.int64))


@functools.cache
def _panel_routine(format: int) -> Routine:
    if format in LAYOUTS:
        add, (lower, height) = add_integers, (INT_HEIGHT // 2, INT_HEIGHT)
        num_fetches, per_inputs = fetches_per_span(LAYOUTS[format]), SPAN
    else:
        add, (lower, height) = {FP8: _add_fp8, TABLE4: _add_from_tables}.get(format, _add_floats), (4, FLOAT_HEIGHT)
        num_fetches, per_inputs = 1, 1
    uses_amx = "amx-int8" in CPU_FEATURES and format in LAYOUTS and suits_amx(LAYOUTS[format])
    add_tallest, tallest = (add_integers_by_amx, amx.HEIGHT) if uses_amx else (add, height)
    if format in LAYOUTS and needs_opposite_signs(LAYOUTS[format]):
        tallest = 2 * height  # Its sums leave the registers, and it is faster all the same.
    shares_codes = format in LAYOUTS and LAYOUTS[format].bits < 8 and not uses_amx

    def multiply_panel(
        matrix: MatrixRecord, panel: int, x: Rows, num_rows: int, out: Rows, accumulate: bool, ahead: Pointer
    ) -> None:
        """Compute one panel's outputs for some rows. For an integer format, `x` holds rounded rows."""
        weights = panel_start(matrix, panel)
        bias = load(pointer(matrix.bias, np.float32) + panel * LANES) if matrix.bias else zeros(1)
        if shares_codes and num_rows >= FEWEST_SHARING_TILES * height:
            _multiply_many(
                matrix, weights, bias, x, num_rows, (out[0] + panel * LANES, out[1]), accumulate, format, ahead
            )
            return
        # Each tile fetches its part of the panel `ahead`, so that memory is read evenly and never waited for.
        num_tiles, num_steps = -(-num_rows // tallest), matrix.depth // per_inputs * num_fetches
        pace = -(-matrix.panel_bytes // (num_steps * num_tiles))
        if num_tiles == 1 and matrix.panel_bytes > _LOOKAHEAD_BYTES:
            ahead = weights + _LOOKAHEAD_BYTES  # The next panel may be another thread's, so it fetches little of that.
        for row in range(0, num_rows, tallest):
            rows, target, left = (x[0] + row * x[1], x[1]), out[0] + (row * out[1] + panel * LANES), num_rows - row
            for index in range(min(left, tallest)):
                prefetch(target + index * out[1])
            if left == 1:
                least = add(zeros(1), rows, weights, matrix, format, ahead, pace)
                store_rows(target, out[1], least + bias, left, accumulate)
            elif left <= lower:
                few = add(zeros(lower), rows, weights, matrix, format, ahead, pace)
                store_rows(target, out[1], few + bias, left, accumulate)
            elif tallest > height and left > height:
                most = add_tallest(zeros(tallest), rows, weights, matrix, format, ahead, pace)
                store_rows(target, out[1], most + bias, left, accumulate)
            else:
                full = add(zeros(height), rows, weights, matrix, format, ahead, pace)
                store_rows(target, out[1], full + bias, left, accumulate)
            ahead += pace * num_steps

    parameters = (_MATRIX, numba.int64, _ROWS, numba.int64, _ROWS, numba.boolean, numba.types.CPointer(numba.uint8))
    return Routine(multiply_panel, parameters, format)


def matrix_record(matrix: Matrix, multiply: int = 0, prepare: int = 0) -> MatrixRecord:
    """It is valid only while the matrix lives."""
    sizes, arrays = (*matrix.panels.shape, matrix.depth, matrix.group_size), map(address, (matrix.bias, matrix.order))
    return np.array([(address(matrix.panels), *sizes, *arrays, multiply, prepare, input_words(matrix))], MATRIX)[0]


def record_of(matrix: Matrix) -> MatrixRecord:
    """With the routines of its products, which are compiled if this is the first matrix of its format."""
    prepare = rounding_routine(LAYOUTS[matrix.format]).address if matrix.format in LAYOUTS else 0
    return matrix_record(matrix, _panel_routine(matrix.format).address, prepare)


def input_words(matrix: Matrix) -> int:
    """The length of a row as the matrix's product takes it."""
    return matrix.depth // SPAN * words_of(LAYOUTS[matrix.format]) if matrix.format in LAYOUTS else matrix.depth


@kernel
def block_rows(stride: int) -> int:
    return max(1, _ROW_BLOCK_BYTES // (4 * stride * _FEWEST_BLOCK_ROWS)) * _FEWEST_BLOCK_ROWS


@kernel
def _linear(
    seat: Seat, matrix: MatrixRecord, x: Rows, num_rows: int, out: Rows, accumulate: bool, scratch: Pointer
) -> None:
    """`out = x @ matrix.T + bias`, or `+=`, by the whole team. `scratch` has twice the matrix's depth for each row."""
    if matrix.prepare:
        stride = matrix.words
        for row in share(seat, num_rows):
            spare = scratch + (num_rows * stride + row * matrix.depth)
            call(matrix.prepare, (matrix, x[0] + row * x[1], scratch + row * stride, spare))
        x = scratch, stride
    size, team_size = block_rows(x[1]), seat[2]
    num_blocks, num_units = (num_rows + size // 2) // size or 1, -(-num_rows // _BLOCK_UNIT)
    if num_rows >= _FEWEST_OWN_ROWS * team_size:
        num_blocks = min(-(-num_blocks // team_size) * team_size, num_units)
    for task in share(seat, num_blocks * matrix.num_panels):
        block, panel = divmod(task, matrix.num_panels)
        first = block * num_units // num_blocks * _BLOCK_UNIT
        count = min((block + 1) * num_units // num_blocks * _BLOCK_UNIT, num_rows) - first
        rows, target = (x[0] + first * x[1], x[1]), (out[0] + first * out[1], out[1])
        call(matrix.multiply, (matrix, panel, rows, count, target, accumulate, panel_start(matrix, panel + 1)))


@operation(matrix=MATRIX, x=ROWS, out=ROWS, accumulate=INT, spans=ADDRESS)
def project(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    x = pointer(op.x.address, np.float32), op.x.stride
    out = pointer(op.out.address, np.float32), op.out.stride
    _linear(seat, op.matrix, x, batch.num_rows, out, op.accumulate != 0, pointer(op.spans, np.float32))


@operation(loras=ADDRESS, num_parts=INT, x=ROWS, out=ROWS)
def adapt(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Add each row's adapter to a product. `loras` is LORA[adapter, part]."""
    for task in share(seat, batch.num_adapted * op.num_parts):
        part, index = divmod(task, batch.num_adapted)
        run = record_at(batch.adapted, index, ADAPTED_RUN)
        lora = record_at(op.loras, run.adapter * op.num_parts + part, LORA)
        x, narrow = (row_of(op.x, run.first), op.x.stride), (scratch, lora.a.num_panels * LANES)
        out = row_of(op.out, run.first) + lora.column, op.out.stride
        for panel in range(lora.a.num_panels):
            call(lora.a.multiply, (lora.a, panel, x, run.count, narrow, REPLACE, panel_start(lora.a, panel + 1)))
        for panel in range(lora.b.num_panels):
            call(lora.b.multiply, (lora.b, panel, narrow, run.count, out, ADD, panel_start(lora.b, panel + 1)))


@entry_point
def multiply(
    board: Board,
    member: int,
    matrix: MatrixRecord,
    x: NDArray[np.float32],
    out: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> None:
    """One product on its own, for `len(out)` rows. `scratch`, and `x` unless it is rounded, have SPARE_ROWS more."""
    _linear(take_seat(board, member), matrix, rows_of(x), len(out), rows_of(out), REPLACE, pointer(scratch, np.float32))
