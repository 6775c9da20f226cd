"""Adds rows of rounded activations times a quantised panel to a tile of sums."""

import numpy as np

from openllm.kernels.amx import HEIGHT, configure, stack_rows, start_dots, store_dots
from openllm.kernels.dots import CODE_OFFSET, FP4_ZERO, byte_dot, finish_nibble_dot, fp4_codes, nibble_dot
from openllm.kernels.jit import kernel
from openllm.kernels.matrix import GROUP_HEADER_BYTES, SPAN, MatrixRecord
from openllm.kernels.memory import FLOAT16, INT4, INT8, MXFP4, column, load, load_rows, store, store_rows, widen
from openllm.kernels.pointers import Pointer, pointer, prefetch_to_l2
from openllm.kernels.quantize import SPAN_SCALE, SPAN_SUM, SPAN_WORDS
from openllm.kernels.tiles import LANES, Tile, fma, int_zeros, to_float, zeros

_RING = 4
"""Spans that are under way in the matrix unit at once."""
_CODE_ROWS = SPAN // 4
_DOT_WORDS, _CODE_WORDS = HEIGHT * LANES, _CODE_ROWS * LANES
_RING_DOT_ROWS, _RING_CODE_ROWS = _RING * HEIGHT, _RING * _CODE_ROWS


@kernel
def add_integers(
    sums: Tile, x: tuple[Pointer, int], weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    spans, stride = x
    quads_per_span = SPAN // (4 if format == INT8 else 8)
    for _ in range(0, matrix.depth, matrix.group_size):
        header = weights
        weights += LANES if format == MXFP4 else GROUP_HEADER_BYTES
        for _ in range(0, matrix.group_size, SPAN):
            dots = int_zeros(sums)
            for quad in range(quads_per_span):
                prefetch_to_l2(ahead)
                codes, activations = load(pointer(weights, np.int32)), pointer(spans, np.int32) + quad
                if format == INT8:
                    dots = byte_dot(dots, codes, column(activations, stride, sums))
                else:
                    low, high = _nibbles(codes, format)
                    dots = nibble_dot(dots, low, column(activations, stride, sums))
                    dots = nibble_dot(dots, high, column(activations + 4, stride, sums))
                weights, ahead = weights + 4 * LANES, ahead + pace
            if format != INT8:
                dots = finish_nibble_dot(dots)
            minus_zero, scale = _read_header(header, format)
            sums = _add_span(sums, dots, minus_zero, scale, spans, stride)
            spans += SPAN_WORDS
    return sums


@kernel
def _nibbles(codes: Tile, format: int) -> tuple[Tile, Tile]:
    low, high = codes & 0x0F0F0F0F, (codes >> 4) & 0x0F0F0F0F
    return (fp4_codes(low), fp4_codes(high)) if format == MXFP4 else (low, high)


@kernel
def _read_header(header: Pointer, format: int) -> tuple[Tile, Tile]:
    """What is added to each code of a group, and the group's scales."""
    if format == MXFP4:
        return zeros(1) + (CODE_OFFSET - FP4_ZERO), widen(header, MXFP4) * 0.5
    minus_zero = fma(widen(header + 2 * LANES, INT8), -1 / 16 if format == INT4 else -1.0, CODE_OFFSET)
    return minus_zero, widen(header, FLOAT16)


@kernel
def _add_span(sums: Tile, dots: Tile, minus_zero: Tile, scale: Tile, spans: Pointer, stride: int) -> Tile:
    scaled = to_float(dots) * column(spans + SPAN_SCALE, stride, sums)
    return fma(fma(minus_zero, column(spans + SPAN_SUM, stride, sums), scaled), scale, sums)


@kernel
def add_integers_by_amx(
    sums: Tile, x: tuple[Pointer, int], weights: Pointer, matrix: MatrixRecord, format: int, ahead: Pointer, pace: int
) -> Tile:
    """Each turn unpacks one span, multiplies the one before, stores the one before that, and adds up an earlier one."""
    (spans, stride), num_spans = x, matrix.depth // SPAN
    num_quads, header_bytes = SPAN // (4 if format == INT8 else 8), LANES if format == MXFP4 else GROUP_HEADER_BYTES
    span_bytes, shift = num_quads * 4 * LANES, matrix.group_size // (2 * SPAN)  # A group has 1, 2 or 4 spans.
    dots, unpacked = stack_rows(_RING_DOT_ROWS), stack_rows(_RING_CODE_ROWS)
    totals = pointer(stack_rows(HEIGHT), np.float32)  # In registers they would leave none to work with.
    store_rows(totals, LANES, sums, HEIGHT, False)
    configure()
    for turn in range(-1, num_spans + _RING - 1):
        span = turn + 1
        if format != INT8 and span < num_spans:
            packed = pointer(weights + ((span >> shift) + 1) * header_bytes + span * span_bytes, np.int32)
            for quad in range(num_quads):
                low, high = _nibbles(load(packed + quad * LANES), format)
                store(unpacked + span % _RING * _CODE_WORDS + quad * LANES, low)
                store(unpacked + span % _RING * _CODE_WORDS + (num_quads + quad) * LANES, high)
        if 0 <= turn < num_spans:
            for _ in range(num_quads):
                prefetch_to_l2(ahead)
                ahead += pace
            stored = pointer(weights + ((turn >> shift) + 1) * header_bytes + turn * span_bytes, np.int32)
            codes = stored if format == INT8 else unpacked + turn % _RING * _CODE_WORDS
            start_dots(turn, spans + turn * SPAN_WORDS, 4 * stride, codes)
        if 0 < turn <= num_spans:
            store_dots(turn - 1, dots + (turn - 1) % _RING * _DOT_WORDS)
        span = turn + 1 - _RING
        if span >= 0:
            header = weights + (span >> shift) * (header_bytes + (span_bytes << shift))
            (minus_zero, scale), own = _read_header(header, format), spans + span * SPAN_WORDS
            for row in range(0, _DOT_WORDS, LANES):
                row_dots = load(dots + span % _RING * _DOT_WORDS + row)
                store(totals + row, _add_span(load(totals + row), row_dots, minus_zero, scale, own, 0))
                own += stride
    return load_rows(totals, sums)
