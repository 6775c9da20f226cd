"""Matrix products: rows of activations times a packed matrix, with float32 sums.

An output's terms are added in one order whatever else is in the batch, so results never depend on batching.
"""

from typing import TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.dots import CODE_OFFSET, byte_dot, finish_nibble_dot, nibble_dot
from openllm.kernels.jit import entry_point, kernel
from openllm.kernels.matrix import GROUP_HEADER_BYTES, SPAN, MatrixRecord
from openllm.kernels.memory import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8, column, load, store_rows, widen
from openllm.kernels.pointers import Pointer, pointer, prefetch
from openllm.kernels.processor import CPU_FEATURES
from openllm.kernels.quantize import SPAN_SCALE, SPAN_SUM, SPAN_WORDS, quantize_row
from openllm.kernels.team import Board, Seat, share, take_seat
from openllm.kernels.tiles import LANES, Tile, fma, int_zeros, to_float, zeros

Rows: TypeAlias = tuple[Pointer, int]
"""The first row and the distance between rows."""

# The tallest tiles whose sums stay in registers. A tile may read, but never writes, rows past the last.
FLOAT_HEIGHT = 12 if "avx512f" in CPU_FEATURES else 6
INT_HEIGHT = 8 if "avx512f" in CPU_FEATURES else 4
SPARE_ROWS = FLOAT_HEIGHT

# Values of `accumulate`. Python's own booleans would be constants to Numba, and compile every product twice.
ADD, REPLACE = cast(bool, np.True_), cast(bool, np.False_)

_ROW_BLOCK_BYTES = 256 * 1024
"""Activations that stay in a core's cache while the panels pass by."""
_FEWEST_BLOCK_ROWS = 48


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
        prefetch(ahead + i * pace)
        sums = fma(column(x[0] + i, x[1], sums), widen(weights + i * row_bytes, format), sums)
    return sums


@kernel
def _add_int_product(
    sums: Tile, x: Rows, weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    spans, stride = x
    quads_per_span = SPAN // (8 if format == INT4 else 4)
    for _ in range(0, matrix.depth, matrix.group_size):
        header = weights
        weights += GROUP_HEADER_BYTES
        for _ in range(0, matrix.group_size, SPAN):
            dots = int_zeros(sums)
            for quad in range(quads_per_span):
                prefetch(ahead)
                codes, activations = load(pointer(weights, np.int32)), pointer(spans, np.int32) + quad
                if format == INT4:
                    dots = nibble_dot(dots, codes & 0x0F0F0F0F, column(activations, stride, sums))
                    dots = nibble_dot(dots, (codes >> 4) & 0x0F0F0F0F, column(activations + 4, stride, sums))
                else:
                    dots = byte_dot(dots, codes, column(activations, stride, sums))
                weights, ahead = weights + 4 * LANES, ahead + pace
            if format == INT4:
                dots = finish_nibble_dot(dots)
            minus_zero = fma(widen(header + 2 * LANES, INT8), -1 / 16 if format == INT4 else -1.0, CODE_OFFSET)
            scaled = to_float(dots) * column(spans + SPAN_SCALE, stride, sums)
            sums = fma(fma(minus_zero, column(spans + SPAN_SUM, stride, sums), scaled), widen(header, FLOAT16), sums)
            spans += SPAN_WORDS
    return sums


@kernel
def _float_panel(
    matrix: MatrixRecord, panel: int, x: Rows, num_rows: int, out: Rows, accumulate: bool, format: int
) -> None:
    weights, bias, depth = _panel_start(matrix, panel), _bias(matrix, panel), matrix.depth
    # Each tile fetches its part of the next panel, so that memory is read evenly and never waited for.
    num_tiles = -(-num_rows // FLOAT_HEIGHT)
    ahead, pace = weights + matrix.panel_bytes, -(-matrix.panel_bytes // (depth * num_tiles))
    for row in range(0, num_rows, FLOAT_HEIGHT):
        rows, target, left = (x[0] + row * x[1], x[1]), out[0] + (row * out[1] + panel * LANES), num_rows - row
        if left <= 4:  # A lower tile is no faster: each of its sums waits as long for the one before.
            few = add_float_product(zeros(4), rows, weights, depth, format, ahead, pace)
            store_rows(target, out[1], few + bias, left, accumulate)
        else:
            full = add_float_product(zeros(FLOAT_HEIGHT), rows, weights, depth, format, ahead, pace)
            store_rows(target, out[1], full + bias, left, accumulate)
        ahead += pace * depth


@kernel
def _int_panel(
    matrix: MatrixRecord, panel: int, x: Rows, num_rows: int, out: Rows, accumulate: bool, format: int
) -> None:
    weights, bias = _panel_start(matrix, panel), _bias(matrix, panel)
    num_tiles, num_steps = -(-num_rows // INT_HEIGHT), matrix.depth // (8 if format == INT4 else 4)
    ahead, pace = weights + matrix.panel_bytes, -(-matrix.panel_bytes // (num_steps * num_tiles))
    for row in range(0, num_rows, INT_HEIGHT):
        rows, target, left = (x[0] + row * x[1], x[1]), out[0] + (row * out[1] + panel * LANES), num_rows - row
        if left == 1:
            one = _add_int_product(zeros(1), rows, weights, matrix, format, ahead, pace)
            store_rows(target, out[1], one + bias, left, accumulate)
        elif left == 2:
            two = _add_int_product(zeros(2), rows, weights, matrix, format, ahead, pace)
            store_rows(target, out[1], two + bias, left, accumulate)
        else:
            full = _add_int_product(zeros(INT_HEIGHT), rows, weights, matrix, format, ahead, pace)
            store_rows(target, out[1], full + bias, left, accumulate)
        ahead += pace * num_steps


@kernel
def _panel_start(matrix: MatrixRecord, panel: int) -> Pointer:
    return pointer(matrix.panels, np.uint8) + panel * matrix.panel_bytes


@kernel
def _bias(matrix: MatrixRecord, panel: int) -> Tile:
    return load(pointer(matrix.bias, np.float32) + panel * LANES) if matrix.bias else zeros(1)


@kernel
def multiply_panel(matrix: MatrixRecord, panel: int, x: Rows, num_rows: int, out: Rows, accumulate: bool) -> None:
    """Compute one panel's outputs for some rows. For a quantised matrix, `x` holds quantised spans."""
    if matrix.format == BFLOAT16:
        _float_panel(matrix, panel, x, num_rows, out, accumulate, BFLOAT16)
    elif matrix.format == FLOAT16:
        _float_panel(matrix, panel, x, num_rows, out, accumulate, FLOAT16)
    elif matrix.format == FLOAT32:
        _float_panel(matrix, panel, x, num_rows, out, accumulate, FLOAT32)
    elif matrix.format == INT8:
        _int_panel(matrix, panel, x, num_rows, out, accumulate, INT8)
    else:
        _int_panel(matrix, panel, x, num_rows, out, accumulate, INT4)


@kernel
def linear(
    seat: Seat, matrix: MatrixRecord, x: Rows, num_rows: int, out: Rows, accumulate: bool, scratch: Rows
) -> None:
    """`out = x @ matrix.T + bias`, or `+=`, by the whole team. `scratch` has rows of twice the matrix's depth."""
    if matrix.group_size:
        spans = (scratch[0], matrix.depth // SPAN * SPAN_WORDS)
        for row in share(seat, num_rows):
            source = x[0] + row * x[1]
            if matrix.order:
                source = _reorder(source, matrix, scratch[0] + (num_rows * spans[1] + row * matrix.depth))
            quantize_row(source, matrix.depth, spans[0] + row * spans[1])
        x = spans
    block_rows = max(1, _ROW_BLOCK_BYTES // (4 * x[1] * _FEWEST_BLOCK_ROWS)) * _FEWEST_BLOCK_ROWS
    num_blocks = (num_rows + block_rows // 2) // block_rows or 1
    for task in share(seat, num_blocks * matrix.num_panels):
        block, panel = divmod(task, matrix.num_panels)
        first = block * block_rows
        count = block_rows if block < num_blocks - 1 else num_rows - first
        multiply_panel(matrix, panel, (x[0] + first * x[1], x[1]), count, (out[0] + first * out[1], out[1]), accumulate)


@kernel
def _reorder(row: Pointer, matrix: MatrixRecord, out: Pointer) -> Pointer:
    order = pointer(matrix.order, np.int32)
    for i in range(matrix.depth):
        out[i] = row[order[i]]
    return out


@entry_point
def multiply(
    board: Board,
    member: int,
    matrix: MatrixRecord,
    x: NDArray[np.float32],
    out: NDArray[np.float32],
    scratch: NDArray[np.float32],
) -> None:
    """One product on its own, for `len(out)` rows. `scratch`, and `x` unless quantised, have SPARE_ROWS more."""
    linear(take_seat(board, member), matrix, rows_of(x), len(out), rows_of(out), REPLACE, rows_of(scratch))
