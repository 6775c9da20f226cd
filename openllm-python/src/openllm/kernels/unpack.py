"""Reads the groups of a quantised panel, in any format that is a constant. `blocks.py` writes them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from openllm.kernels.dots import code_offset, translate
from openllm.kernels.formats import LAYOUTS, SPAN, Layout, planes
from openllm.kernels.jit import Routine, call, entry_point, intrinsic
from openllm.kernels.matrix import MATRIX, MatrixRecord
from openllm.kernels.memory import FLOAT16, INT8, MXFP4, emit_load, emit_store, emit_widen, stack_rows
from openllm.kernels.pointers import FLOAT_POINTER, Pointer, pointer
from openllm.kernels.tiles import FLOATS, INTS, LANES

SPAN_QUADS = SPAN // 4
MOST_RUNS = 16
GRID_ROWS = 2 * MOST_RUNS
"""A group's grid has a row of scales for each run, and from row MOST_RUNS on what is added to each run's weights.

With a zero point, that is added to the codes instead.
"""


def at(builder: Any, start: Any, count: int) -> Any:
    return builder.gep(start, [ir.IntType(64)(count)])


def by_format(define: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic whose first argument is a constant format. `define` takes its layout, then all their types."""

    @functools.wraps(define)
    def with_layout(_: Any, format: Any, *others: Any) -> Any:
        is_constant = isinstance(format, types.IntegerLiteral)
        return define(LAYOUTS[format.literal_value], format, *others) if is_constant else None

    return intrinsic(with_layout)


@by_format
def layout_field(layout: Layout, format: Any, name: Any) -> Any:
    return types.int64(format, name), lambda *_: ir.IntType(64)(getattr(layout, name.literal_value))


def emit_quads(builder: Any, source: Any, bits: int, count: int) -> Iterator[Any]:
    """Emit so many quads of numbers, one at a time, from the planes at a pointer to bytes."""
    for quad in range(count):
        numbers, first_row = INTS(0), 0
        for width, lowest in planes(bits):
            num_rows = count * width // 8
            row = emit_load(builder, at(builder, source, (first_row + quad % num_rows) * 4 * LANES), INTS)
            shift = quad // num_rows * width - lowest
            row = builder.lshr(row, INTS(shift)) if shift >= 0 else builder.shl(row, INTS(-shift))
            mask = ((1 << width) - 1 << lowest) * 0x01010101
            numbers = builder.or_(numbers, row if width == 8 else builder.and_(row, INTS(mask)))
            first_row += num_rows
        yield numbers


def emit_codes(builder: Any, span: Any, layout: Layout) -> Iterator[Any]:
    """Emit a span's quads, with each code as the unsigned number that it stands for."""
    for quad in emit_quads(builder, span, layout.bits, SPAN_QUADS):
        yield translate(builder, quad, layout.table) if layout.table else quad


@by_format
def unpack_span(layout: Layout, format: Any, span: Any, out: Any) -> Any:
    """Write those quads to rows of int32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for index, quad in enumerate(emit_codes(builder, arguments[1], layout)):
            emit_store(builder, at(builder, arguments[2], index * LANES), quad)

    return types.void(format, span, out), emit


@by_format
def read_header(layout: Layout, format: Any, header: Any, grid: Any) -> Any:
    """Fill a group's grid. No number in it is rounded."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> None:
        _, source, target = arguments
        if layout.has_exponents:
            rows = [b.fmul(emit_widen(b, source, MXFP4), FLOATS(0.5))]
        else:
            rows = [emit_widen(b, source, FLOAT16)]
        if layout.offset == "minimum":
            rows.append(emit_widen(b, at(b, source, 2 * LANES), FLOAT16))
        elif layout.offset:
            zero = b.fmul(emit_widen(b, at(b, source, 2 * LANES), INT8), FLOATS(2.0 ** (layout.bits - 8)))
            rows.append(b.fsub(FLOATS(code_offset(layout)), zero))
        steps = _emit_steps(b, at(b, source, 2 * LANES * len(rows)), layout)
        for kind, row in enumerate(rows):
            for run in range(layout.num_runs):
                own = b.fmul(row, next(steps)) if layout.step_bits else row
                emit_store(b, at(b, target, (kind * MOST_RUNS + run) * LANES), own)

    return types.void(format, header, grid), emit


def _emit_steps(b: Any, source: Any, layout: Layout) -> Iterator[Any]:
    for quad in emit_quads(b, source, layout.step_bits, layout.num_steps // 4):
        for shift in range(0, 32, 8):
            yield b.sitofp(b.sub(b.and_(b.lshr(quad, INTS(shift)), INTS(0xFF)), INTS(layout.step_zero)), FLOATS)


@functools.cache
def row_routine(format: int) -> Routine:
    layout = LAYOUTS[format]
    header_bytes, span_bytes = layout.header_bytes, layout.span_bytes
    has_steps, run = bool(layout.step_bits), layout.run
    has_minimums, has_zero_points = layout.offset == "minimum", layout.offset == "zero point"
    zero = np.float32(code_offset(layout) if layout.offset else layout.zero)

    def widen_row(matrix: MatrixRecord, index: int, out: Pointer) -> None:
        panel, lane = divmod(index, LANES)
        weights = pointer(matrix.panels, np.uint8) + panel * matrix.panel_bytes
        grid, quads = pointer(stack_rows(GRID_ROWS), np.float32), stack_rows(SPAN_QUADS)
        for _ in range(0, matrix.depth, matrix.group_size):
            read_header(format, weights, grid)
            weights += header_bytes
            for start in range(0, matrix.group_size, SPAN):
                unpack_span(format, weights, quads)
                for i in range(SPAN):
                    code = pointer(quads + ((i >> 2) * LANES + lane), np.uint8)[i & 3]
                    own = grid + ((start + i) // run * LANES * has_steps + lane)
                    level = np.float32(code) - zero
                    weight = own[0] * (level + own[MOST_RUNS * LANES] if has_zero_points else level)
                    out[i] = weight + own[MOST_RUNS * LANES] if has_minimums else weight
                weights, out = weights + span_bytes, out + SPAN

    return Routine(widen_row, (numba.from_dtype(MATRIX), numba.int64, FLOAT_POINTER), format)


@entry_point
def widen_rows(routine: int, matrix: MatrixRecord, indices: NDArray[np.int64], out: NDArray[np.float32]) -> None:
    """Write the weights of some outputs, by the address of the matrix's `row_routine`."""
    for row in range(len(indices)):
        call(routine, (matrix, indices[row], pointer(out, np.float32) + row * out.shape[1]))
