"""Attention over a paged cache. It is causal, but that the tokens of an image may see each other.

A page holds one KV head's keys, then its values, for one block of 16 tokens. Both lie as panels of a matrix: keys as
[dimension, token], values as [16 dimensions, token, dimension]. So both of attention's products use the ordinary tile,
whose rows are all the query heads that share the KV head, and a page is read once for all of them.
"""

import functools
from typing import NamedTuple

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import FLOAT32, load, store, store_float16, store_rows
from openllm.kernels.mixers.softmax import cap_scores, mask_scores, soften
from openllm.kernels.pointers import Pointer, pointer, record_at
from openllm.kernels.products import FLOAT_HEIGHT, SPARE_ROWS, add_float_product
from openllm.kernels.program import ADDRESS, FLOAT, INT, ROWS, RUN, Operation, Record, operation, record_type, row_of
from openllm.kernels.rows import rms_norm, rotate
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, Tile, absolute, where_less, zeros

PAGE_TOKENS = LANES
ROWS_PER_TASK = 48

_STRETCH = 256
"""Keys scored at a time. Stretches start at fixed positions, so that results do not depend on a prompt's chunks."""
_FLOAT32_MAX = 3e38
_FLOAT16_OVERFLOW = 65520.0
"""The least number that rounds to infinity."""


class Pages(NamedTuple):
    """One KV head of one layer, as one sequence sees it."""

    start: Pointer
    block_bytes: int
    page_bytes: int
    head_size: int
    format: int
    blocks: Pointer


class Queries(NamedTuple):
    """Scaled queries of consecutive tokens, as [token, head of the group, dimension]."""

    start: Pointer
    num_tokens: int
    group_size: int
    first_position: int
    window: int
    """How many positions a token sees, its own included. The pages of earlier ones are never touched."""
    score_cap: float
    """Scores approach it along a tanh. 0 for none."""
    sinks: Pointer
    """For each head, a score that takes its share of the softmax and has no value."""
    masks: Pointer
    """For each token and page, a bit for each token there that it may see."""
    mask_stride: int
    """0 if there are no masks."""
    behind: Pointer
    """For each token, how many positions before it it sees whatever the window."""
    ahead: Pointer
    """For each token, how many positions after it it sees. They are in the cache already."""


CACHE = record_type(table=INT, offset=INT, page_bytes=INT, format=INT, num_heads=INT, head_size=INT)
"""A layer's KV heads. Their pages lie one after the other, from `offset` on, in each block of one table."""
POSITIONS = record_type(gain=ADDRESS, epsilon=FLOAT, num_pairs=INT, table=ADDRESS, stride=INT)
"""A norm, if any, and RoPE. The table has for each row the queries' scale, then the cosines, then the sines."""


def page_bytes(head_size: int, format: int) -> int:
    return (head_size + -(-head_size // LANES) * LANES) * PAGE_TOKENS * (4 if format == FLOAT32 else 2)


def scratch_size(head_size: int, group_size: int) -> int:
    """The floats that one thread needs."""
    return (max(ROWS_PER_TASK, group_size) + SPARE_ROWS) * (_STRETCH + 2 * head_size + 2 * LANES)


@kernel
def _page(pages: Pages, index: int) -> Pointer:
    return pages.start + pages.blocks[index] * pages.block_bytes


@kernel
def write_token(pages: Pages, position: int, key: Pointer, value: Pointer, scratch: Pointer) -> None:
    """Cache a key and a value. If the format cannot hold them, every query that sees the token gives NaN.

    The key alone carries that NaN. A masked key's score is overwritten, but a masked value is multiplied by 0, so a
    NaN there would reach earlier tokens and the page's next owner.
    """
    page, slot, size = _page(pages, position // PAGE_TOKENS), position % PAGE_TOKENS, pages.head_size
    limit = np.float32(np.inf if pages.format == FLOAT32 else _FLOAT16_OVERFLOW)
    fits = True
    for i in range(size):
        fits &= (abs(key[i]) < limit) & (abs(value[i]) < limit)
    for start in range(0, size, LANES):
        keys, values = load(key + start) if fits else zeros(1) + np.nan, load(value + start)
        values = where_less(absolute(values), limit, values, 0.0)
        key_at, value_at = start * PAGE_TOKENS + slot, (size + start) * PAGE_TOKENS + slot * LANES
        if pages.format == FLOAT32:
            store(pointer(page, np.float32) + value_at, values)
            store(scratch, keys)
            _scatter(scratch, pointer(page, np.float32) + key_at, size - start)
        else:
            store_float16(pointer(page, np.uint16) + value_at, values)
            store_float16(scratch, keys)
            _scatter(pointer(scratch, np.uint16), pointer(page, np.uint16) + key_at, size - start)


@kernel
def _scatter(source: Pointer, target: Pointer, count: int) -> None:
    for i in range(min(count, LANES)):
        target[i * PAGE_TOKENS] = source[i]


@kernel
def attend(queries: Queries, pages: Pages, format: int, scratch: Pointer, out: Pointer, out_stride: int) -> None:
    """Write each token's attention, head after head, to its row of `out`. `format` is the pages', as a constant."""
    num_rows, size = queries.num_tokens * queries.group_size, pages.head_size
    width, room = -(-size // LANES) * LANES, num_rows + SPARE_ROWS
    scores, sums = scratch, scratch + room * _STRETCH
    peaks, totals = sums + room * width, sums + room * (width + 1)
    for row in range(num_rows):
        sink = queries.sinks[row % queries.group_size]
        peaks[row], totals[row] = (-_FLOAT32_MAX, 0) if sink == -np.inf else (np.float64(sink), 1)
    for i in range(0, num_rows * width, LANES):
        store(sums + i, zeros(1))

    oldest, end = queries.first_position, 0
    for token in range(queries.num_tokens):
        first_seen, end_seen = _seen(queries, token)
        oldest, end = min(oldest, first_seen), max(end, end_seen)
    for stretch in range(oldest - oldest % _STRETCH, end, _STRETCH):
        span = range(max(stretch, oldest) // PAGE_TOKENS, -(-min(end, stretch + _STRETCH) // PAGE_TOKENS))
        _score(queries.start, num_rows, pages, span, scores, format)
        for row in range(num_rows):
            first_seen, end_seen = _seen(queries, row // queries.group_size)
            weights, count = scores + row * _STRETCH, len(span) * PAGE_TOKENS
            if queries.score_cap:
                cap_scores(weights, count, np.float32(queries.score_cap))
            mask_scores(weights, count, first_seen - span.start * PAGE_TOKENS, end_seen - span.start * PAGE_TOKENS)
            if queries.mask_stride:
                _hide(
                    weights, len(span), queries.masks + (row // queries.group_size * queries.mask_stride + span.start)
                )
            soften(weights, count, peaks + row, totals + row, sums + row * width, width)
        _add_values(scores, num_rows, pages, span, sums, width, format)

    for row in range(num_rows):
        token, head = divmod(row, queries.group_size)
        source, target, inverse = sums + row * width, out + (token * out_stride + head * size), 1 / totals[row]
        for i in range(size):
            target[i] = source[i] * np.float32(inverse)


@kernel
def _seen(queries: Queries, token: int) -> tuple[int, int]:
    position = queries.first_position + token
    return max(0, position - max(queries.window - 1, queries.behind[token])), position + 1 + queries.ahead[token]


@kernel
def _score(queries: Pointer, num_rows: int, pages: Pages, span: range, scores: Pointer, format: int) -> None:
    size, pace = pages.head_size, pages.page_bytes // pages.head_size
    for index in span:
        keys, ahead = _page(pages, index), _page(pages, min(index + 1, span.stop - 1))
        for row in range(0, num_rows, FLOAT_HEIGHT):
            x, left = (queries + row * size, size), num_rows - row
            target = scores + (row * _STRETCH + (index - span.start) * PAGE_TOKENS)
            if left <= 4:
                store_rows(target, _STRETCH, add_float_product(zeros(4), x, keys, size, format, ahead, pace), 4, False)
            else:
                tile = add_float_product(zeros(FLOAT_HEIGHT), x, keys, size, format, ahead, pace)
                store_rows(target, _STRETCH, tile, FLOAT_HEIGHT, False)


@kernel
def _hide(scores: Pointer, num_pages: int, mask: Pointer) -> None:
    for page in range(num_pages):
        for slot in range(PAGE_TOKENS):
            if not mask[page] >> slot & 1:
                scores[page * PAGE_TOKENS + slot] = -np.inf


@kernel
def _add_values(
    weights: Pointer, num_rows: int, pages: Pages, span: range, sums: Pointer, width: int, format: int
) -> None:
    for start in range(0, width, LANES):
        offset = (pages.head_size + start) * PAGE_TOKENS * (4 if format == FLOAT32 else 2)
        for row in range(0, num_rows, FLOAT_HEIGHT):
            x, target, left = weights + row * _STRETCH, sums + (row * width + start), num_rows - row
            if left <= 4:
                store_rows(target, width, _weigh(zeros(4), x, pages, span, offset, format), left, True)
            else:
                store_rows(target, width, _weigh(zeros(FLOAT_HEIGHT), x, pages, span, offset, format), left, True)


@kernel
def _weigh(tile: Tile, weights: Pointer, pages: Pages, span: range, offset: int, format: int) -> Tile:
    for index in span:
        values = _page(pages, index) + offset
        tile = add_float_product(tile, (weights, _STRETCH), values, PAGE_TOKENS, format, values, 0)
        weights += PAGE_TOKENS
    return tile


@kernel
def _pages(cache: Record, batch: Record, head: int, place: int) -> Pages:
    start = pointer(batch.cache, np.uint8) + (cache.offset + head * cache.page_bytes)
    blocks = pointer(batch.blocks, np.int64) + (cache.table * batch.num_places + place)
    return Pages(start, batch.block_bytes, cache.page_bytes, cache.head_size, cache.format, blocks)


@kernel
def position_head(positions: Record, row: int, head: Pointer, size: int) -> None:
    if positions.gain:
        rms_norm(head, pointer(positions.gain, np.float32), size, positions.epsilon, head)
    cos = pointer(positions.table, np.float32) + (row * positions.stride + 1)
    rotate(head, cos, cos + positions.num_pairs, positions.num_pairs)


@operation(cache=CACHE, positions=POSITIONS, keys=ROWS, values=ROWS, value_gain=ADDRESS)
def remember(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Write the step's keys and values to the cache. Values that have a norm may be the keys themselves."""
    size = op.cache.head_size
    for task in share(seat, op.cache.num_heads * batch.num_runs):
        head, index = divmod(task, batch.num_runs)
        run = record_at(batch.runs, index, RUN)
        pages = _pages(op.cache, batch, head, run.place)
        for row in range(run.first, run.first + run.count):
            key, value = row_of(op.keys, row) + head * size, row_of(op.values, row) + head * size
            if op.value_gain:
                rms_norm(value, pointer(op.value_gain, np.float32), size, op.positions.epsilon, scratch + LANES)
                value = scratch + LANES
            position_head(op.positions, row, key, size)
            write_token(pages, run.position + row - run.first, key, value, scratch)


@functools.cache
def attention_operation(format: int) -> Operation:
    """Each row's queries attend to a cache of this format."""

    def attention(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
        size, width = op.cache.head_size, op.group_size * op.cache.head_size
        for task in share(seat, op.cache.num_heads * batch.num_runs):
            head, index = divmod(task, batch.num_runs)
            run = record_at(batch.runs, index, RUN)
            for token in range(run.count):
                row = run.first + token
                scale = np.float32(op.scale) * pointer(op.positions.table, np.float32)[row * op.positions.stride]
                for member in range(op.group_size):
                    query = row_of(op.queries, row) + (head * op.group_size + member) * op.query_stride
                    position_head(op.positions, row, query, size)
                    for i in range(size):
                        scratch[token * width + member * size + i] = query[i] * scale
            sinks = pointer(op.sinks, np.float32) + head * op.group_size
            masks = pointer(op.masks, np.uint16) + run.first * op.mask_stride
            queries = Queries(
                scratch,
                run.count,
                op.group_size,
                run.position,
                op.window,
                op.score_cap,
                sinks,
                masks,
                op.mask_stride,
                pointer(op.behind, np.int64) + run.first,
                pointer(op.ahead, np.int64) + run.first,
            )
            rest = scratch + -(-run.count * width // LANES) * LANES
            out = row_of(op.out, run.first) + head * width
            attend(queries, _pages(op.cache, batch, head, run.place), format, rest, out, op.out.stride)

    fields = record_type(
        cache=CACHE,
        positions=POSITIONS,
        queries=ROWS,
        query_stride=INT,  # From head to head.
        group_size=INT,
        window=INT,
        scale=FLOAT,
        score_cap=FLOAT,
        sinks=ADDRESS,  # Minus infinity for a head that has none.
        masks=ADDRESS,
        mask_stride=INT,
        behind=ADDRESS,
        ahead=ADDRESS,
        out=ROWS,
    )
    return Operation(attention, fields, format)
