"""Adds rows of rounded activations times a quantised panel to a tile of sums, in any format that is a constant."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from openllm.kernels.activations import words_of
from openllm.kernels.amx import HEIGHT, configure, start_dots, store_dots
from openllm.kernels.dots import Quad, add_dots, code_offset, needs_opposite_signs
from openllm.kernels.formats import SPAN, Layout
from openllm.kernels.jit import call_llvm, inlined_kernel, kernel
from openllm.kernels.matrix import MatrixRecord
from openllm.kernels.memory import emit_load, load, load_rows, stack_rows, store, store_rows
from openllm.kernels.pointers import Pointer, pointer, prefetch_to_l2
from openllm.kernels.tiles import FLOATS, INTS, LANES, Tile, height_of, splat, stack, zeros
from openllm.kernels.unpack import (
    GRID_ROWS,
    MOST_RUNS,
    SPAN_QUADS,
    at,
    by_format,
    emit_codes,
    layout_field,
    read_header,
    unpack_span,
)

_STRETCH = 8
"""Spans that are unpacked at a time for many rows. That is a whole group of the formats with steps."""
_STRETCH_CODE_ROWS = _STRETCH * SPAN_QUADS
FEWEST_SHARING_TILES = 2
"""From so many tiles on, it pays to unpack the codes once for all of them."""

_RING = 4
"""Spans that are under way in the matrix unit at once."""
_DOT_WORDS, _CODE_WORDS = HEIGHT * LANES, SPAN_QUADS * LANES
_RING_DOT_ROWS, _RING_CODE_ROWS = _RING * HEIGHT, _RING * SPAN_QUADS


def fetches_per_span(layout: Layout) -> int:
    """Enough to ask for every cache line of a span, and of its share of a header."""
    return layout.bits + 1


def suits_amx(layout: Layout) -> bool:
    return layout.run == SPAN and not code_offset(layout) and not needs_opposite_signs(layout)


@by_format
def _sizes(layout: Layout, format: Any) -> Any:
    """A span's prefetches, and its words in a rounded row."""
    result, sizes = types.UniTuple(types.int64, 2), [fetches_per_span(layout), words_of(layout)]
    return result(format), lambda context, b, *_: context.make_tuple(b, result, [*map(ir.IntType(64), sizes)])


class _Run(NamedTuple):
    """Emits the arithmetic of one run."""

    builder: Any
    layout: Layout
    rows: list[Any]
    """Where it begins in each rounded row."""
    grid: Any
    """Its row of the grid."""

    def column(self, word: int, kind: Any) -> Iterator[Any]:
        return (
            splat(self.builder, emit_load(self.builder, at(self.builder, row, word), kind.element)) for row in self.rows
        )

    def quad(self, word: int, codes: Any) -> Quad:
        own: Iterable[Any] = [codes] * len(self.rows)
        if needs_opposite_signs(self.layout):
            own = (self.builder.xor(codes, mask) for mask in self.column(self.layout.run // 4 + 2 + word, INTS))
        return zip(own, self.column(word, INTS), strict=True)

    def first_dots(self) -> list[Any]:
        return [INTS(0)] * len(self.rows) if self.layout.offset else [*self.column(self.layout.run // 4 + 1, INTS)]

    def add(self, sums: list[Any], dots: list[Any]) -> list[Any]:
        b, word = self.builder, self.layout.run // 4

        def add_times(rows: Iterable[Any], grid_row: int, sums: list[Any]) -> list[Any]:
            factor = emit_load(b, at(b, self.grid, grid_row * LANES), FLOATS)
            pairs = zip(rows, sums, strict=True)
            return [call_llvm(b, "llvm.fmuladd.v16f32", FLOATS, row, factor, total) for row, total in pairs]

        scaled = (
            b.fmul(b.sitofp(row, FLOATS), scale) for row, scale in zip(dots, self.column(word, FLOATS), strict=True)
        )
        if self.layout.offset == "zero point":
            return add_times(add_times(self.column(word + 1, FLOATS), MOST_RUNS, [*scaled]), 0, sums)
        if self.layout.offset:
            sums = add_times(self.column(word + 1, FLOATS), MOST_RUNS, sums)
        return add_times(scaled, 0, sums)


def _runs(builder: Any, layout: Layout, rows: list[Any], grid: Any, span: Any) -> Iterator[_Run]:
    """Those of one span. `span` is its number within the group."""
    count = SPAN // layout.run
    if layout.step_bits:
        grid = builder.gep(grid, [builder.mul(span, span.type(count * LANES))])
    for index in range(count):
        own = [at(builder, row, index * words_of(layout) // count) for row in rows]
        yield _Run(builder, layout, own, at(builder, grid, index * LANES))


@by_format
def _add_span(layout: Layout, format: Any, sums: Any, codes: Any, x: Any, stride: Any, grid: Any, span: Any) -> Any:
    """`codes` points to a span's bytes, or to the rows of int32 that it was unpacked to."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        _, tile, source, first, step, *place = arguments
        rows = [b.gep(first, [b.mul(step, step.type(row))]) for row in range(sums.height)]
        totals = [b.extract_value(tile, row) for row in range(sums.height)]
        if codes.dtype == types.int32:
            quads: Iterator[Any] = (emit_load(b, at(b, source, quad * LANES), INTS) for quad in range(SPAN_QUADS))
        else:
            quads = emit_codes(b, source, layout)
        for run in _runs(b, layout, rows, *place):
            own = itertools.starmap(run.quad, enumerate(itertools.islice(quads, layout.run // 4)))
            totals = run.add(totals, add_dots(b, run.first_dots(), own, layout))
        return stack(b, totals)

    return sums(format, sums, codes, x, types.int64, grid, types.int64), emit


@kernel
def add_integers(
    sums: Tile, x: tuple[Pointer, int], weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    (spans, stride), (num_fetches, span_words) = x, _sizes(format)
    grid, group_size = (
        pointer(stack_rows(GRID_ROWS), np.float32),
        layout_field(format, "group_size") or matrix.group_size,
    )
    for _ in range(matrix.depth // group_size):
        read_header(format, weights, grid)
        weights += layout_field(format, "header_bytes")
        for span in range(group_size // SPAN):
            for _ in range(num_fetches):
                prefetch_to_l2(ahead)
                ahead += pace
            sums = _add_span(format, sums, weights, spans, stride, grid, span)
            weights, spans = weights + layout_field(format, "span_bytes"), spans + span_words
    return sums


@kernel
def add_integers_to_rows(
    totals: Pointer,
    num_rows: int,
    shape: Tile,
    x: tuple[Pointer, int],
    weights: Pointer,
    matrix: MatrixRecord,
    format: int,
    ahead: Pointer,
) -> None:
    """`add_integers` for rows of sums in memory, in tiles of this shape, which share the unpacked codes."""
    (spans, stride), (num_fetches, span_words), num_spans = x, _sizes(format), matrix.depth // SPAN
    grid, codes = pointer(stack_rows(GRID_ROWS), np.float32), stack_rows(_STRETCH_CODE_ROWS)
    grid_step, height = 0 if layout_field(format, "step_bits") else LANES, height_of(shape)
    num_tiled, fetches_per_tile = num_rows - num_rows % height, num_spans * -(-num_fetches // FEWEST_SHARING_TILES)
    pace = -(-matrix.panel_bytes // (fetches_per_tile * max(num_rows // height, 1)))
    header, num_left = weights, 0
    for first in range(0, num_spans, _STRETCH):
        count = min(_STRETCH, num_spans - first)
        for span in range(count):
            if not num_left:
                header, num_left = weights, matrix.group_size // SPAN
                weights += layout_field(format, "header_bytes")
            if grid_step or not span:
                read_header(format, header, grid + span * grid_step)
            unpack_span(format, weights, codes + span * _CODE_WORDS)
            weights, num_left = weights + layout_field(format, "span_bytes"), num_left - 1
        stretch, own = (codes, grid, count), spans + first * span_words
        for row in range(0, num_tiled, height):
            ahead = _add_stretch(
                totals + row * LANES, shape, (own + row * stride, stride), stretch, format, ahead, pace
            )
        for row in range(num_tiled, num_rows):
            _add_stretch(totals + row * LANES, zeros(1), (own + row * stride, stride), stretch, format, ahead, pace)


@inlined_kernel
def _add_stretch(
    totals: Pointer,
    shape: Tile,
    x: tuple[Pointer, int],
    stretch: tuple[Pointer, Pointer, int],
    format: int,
    ahead: Pointer,
    pace: int,
) -> Pointer:
    """Add unpacked codes, with their grid, to one tile. Return where the prefetches have come to."""
    (spans, stride), (codes, grid, count), (num_fetches, span_words) = x, stretch, _sizes(format)
    sums, grid_step = load_rows(totals, shape), 0 if layout_field(format, "step_bits") else LANES
    for span in range(count):
        for _ in range(-(-num_fetches // FEWEST_SHARING_TILES)):
            prefetch_to_l2(ahead)
            ahead += pace
        sums = _add_span(format, sums, codes, spans, stride, grid, span)
        spans, codes, grid = spans + span_words, codes + _CODE_WORDS, grid + grid_step
    store_rows(totals, LANES, sums, height_of(shape), False)
    return ahead


@by_format
def _add_row_of_dots(layout: Layout, format: Any, sums: Any, dots: Any, x: Any, grid: Any, span: Any) -> Any:
    """What `_add_span` does to one row, once the matrix unit has multiplied it."""

    def emit(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        _, totals, products, row, *place = arguments
        (run,) = _runs(b, layout, [row], *place)
        return stack(b, run.add([b.extract_value(totals, 0)], [b.add(*run.first_dots(), b.extract_value(products, 0))]))

    return sums(format, sums, dots, x, grid, types.int64), emit


@kernel
def add_integers_by_amx(
    sums: Tile, x: tuple[Pointer, int], weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    """Each turn unpacks one span, multiplies the one before, stores the one before that, and adds up an earlier one."""
    (spans, stride), (num_fetches, span_words), num_spans = x, _sizes(format), matrix.depth // SPAN
    header_bytes, span_bytes = layout_field(format, "header_bytes"), layout_field(format, "span_bytes")
    is_packed, shift = layout_field(format, "bits") < 8, 0
    while SPAN << shift < matrix.group_size:  # A group has 1, 2, 4 or 8 spans.
        shift += 1
    dots, unpacked = stack_rows(_RING_DOT_ROWS), stack_rows(_RING_CODE_ROWS)
    grid = pointer(stack_rows(GRID_ROWS), np.float32)
    totals = pointer(stack_rows(HEIGHT), np.float32)  # In registers they would leave none to work with.
    store_rows(totals, LANES, sums, HEIGHT, False)
    configure()
    for turn in range(-1, num_spans + _RING - 1):
        span = turn + 1
        if is_packed and span < num_spans:
            packed = weights + (((span >> shift) + 1) * header_bytes + span * span_bytes)
            unpack_span(format, packed, unpacked + span % _RING * _CODE_WORDS)
        if 0 <= turn < num_spans:
            for _ in range(num_fetches):
                prefetch_to_l2(ahead)
                ahead += pace
            stored = pointer(weights + ((turn >> shift) + 1) * header_bytes + turn * span_bytes, np.int32)
            codes = unpacked + turn % _RING * _CODE_WORDS if is_packed else stored
            start_dots(turn, spans + turn * span_words, 4 * stride, codes)
        if 0 < turn <= num_spans:
            store_dots(turn - 1, dots + (turn - 1) % _RING * _DOT_WORDS)
        span = turn + 1 - _RING
        if span >= 0:
            place, own = span & (1 << shift) - 1, spans + span * span_words
            if place == 0:
                read_header(format, weights + ((span >> shift) * header_bytes + span * span_bytes), grid)
            for row in range(0, _DOT_WORDS, LANES):
                row_dots = load(dots + span % _RING * _DOT_WORDS + row)
                store(totals + row, _add_row_of_dots(format, load(totals + row), row_dots, own, grid, place))
                own += stride
    return load_rows(totals, sums)
