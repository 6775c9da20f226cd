"""An encoder's attention, in which each token sees all of its own input.

Each token has a slot, and a head's queries, keys and values lie as [slot, dimension], in float32. Queries go 16 at a
time, one in each lane. So keys and values are read as they lie, and the softmax never works across lanes.
"""

import numpy as np

from openllm.kernels.jit import inlined_kernel, kernel
from openllm.kernels.memory import column, load, load_rows, store, store_rows, transposed
from openllm.kernels.mixers.softmax import cap_scores
from openllm.kernels.pointers import Pointer, pointer, record_at
from openllm.kernels.products import FLOAT_HEIGHT
from openllm.kernels.program import ADDRESS, FLOAT, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.rows import exp2, rms_norm, rotate
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, Tile, absolute, fma, maximum, where_less, zeros

ROWS_PER_TASK = 8 * LANES
_STRETCH = 96
"""Keys scored at a time. Stretches start at fixed positions, so that results do not depend on how rows are cut up."""
_LOWER_HEIGHT = FLOAT_HEIGHT * 2 // 3
_FLOAT32_MAX = 3e38
_LANE_NUMBERS = np.arange(LANES, dtype=np.float32)

INPUT_RUN = record_type(first=INT, count=INT, position=INT, slot=INT, length=INT)
"""A short run of one input's rows, with that input's first slot and its length. A batch's `runs` are these, its
`num_places` is the number of slots, and its `cache` has a number of floats for each slot."""
HEADS = record_type(count=INT, size=INT, queries=INT, keys=INT, values=INT, group_size=INT)
"""A layer's KV heads, and where in the cache its three arrays begin, in floats for each slot."""
TURNING = record_type(table=ADDRESS, stride=INT, num_pairs=INT, num_sections=INT)
"""RoPE. The table has for each row the queries' scale, then the cosines, then the sines."""


def scratch_size(head_size: int) -> int:
    """The floats that one thread needs."""
    return _STRETCH * LANES + ROWS_PER_TASK * 2 * (head_size + 2 * LANES)


@kernel
def _padded(size: int) -> int:
    return -(-size // LANES) * LANES


@kernel
def _head(batch: Record, array: int, head: int, size: int, slot: int) -> Pointer:
    return pointer(batch.cache, np.float32) + ((array + head * _padded(size)) * batch.num_places + slot * _padded(size))


@inlined_kernel
def _copy_head(source: Pointer, gain: int, op: Record, target: Pointer) -> None:
    if gain:
        rms_norm(source, pointer(gain, np.float32), op.heads.size, op.epsilon, target)
    else:
        for i in range(0, op.heads.size, LANES):
            store(target + i, load(source + i))


@kernel
def _turn(turning: Record, run: Record, heads: Pointer, width: int) -> None:
    count = turning.num_pairs // turning.num_sections
    for row in range(run.count if count else 0):
        cos = pointer(turning.table, np.float32) + ((run.first + row) * turning.stride + 1)
        for first in range(0, turning.num_pairs, count):
            rotate(heads + (row * width + 2 * first), cos + first, cos + (turning.num_pairs + first), count)


@kernel
def _lay_out_heads(op: Record, batch: Record, run: Record, rows: Record, array: int, count: int, gain: int) -> None:
    size, width = op.heads.size, _padded(op.heads.size)
    for row in range(run.count):
        source, target = row_of(rows, run.first + row), _head(batch, array, 0, size, run.slot + run.position + row)
        for head in range(count):
            _copy_head(source + head * size, gain, op, target + head * width * batch.num_places)
    for head in range(count if array != op.heads.values else 0):
        _turn(op.turning, run, _head(batch, array, head, size, run.slot + run.position), width)


@operation(
    heads=HEADS,
    turning=TURNING,
    queries=ROWS,
    keys=ROWS,
    values=ROWS,
    query_gain=ADDRESS,
    key_gain=ADDRESS,
    value_gain=ADDRESS,
    epsilon=FLOAT,
)
def lay_out(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Write the rows' queries, keys and values to their slots, through their norms and RoPE."""
    heads = op.heads
    for task in share(seat, 3 * batch.num_runs):
        run = record_at(batch.runs, task // 3, INPUT_RUN)
        if task % 3 == 0:
            _lay_out_heads(op, batch, run, op.queries, heads.queries, heads.count * heads.group_size, op.query_gain)
        elif task % 3 == 1:
            _lay_out_heads(op, batch, run, op.keys, heads.keys, heads.count, op.key_gain)
        else:
            _lay_out_heads(op, batch, run, op.values, heads.values, heads.count, op.value_gain)


@inlined_kernel
def _product(sums: Tile, x: Pointer, row_stride: int, step: int, panel: Pointer, depth: int) -> Tile:
    for i in range(depth):
        sums = fma(column(x + i * step, row_stride, sums), load(panel + i * LANES), sums)
    return sums


@kernel
def _score(keys: Pointer, count: int, width: int, queries: Pointer, size: int, scores: Pointer) -> None:
    for key in range(0, count, FLOAT_HEIGHT):
        tile = _product(zeros(FLOAT_HEIGHT), keys + key * width, width, 1, queries, size)
        store_rows(scores + key * LANES, LANES, tile, FLOAT_HEIGHT, False)


@kernel
def _add_biases(scores: Pointer, count: int, biases: Pointer, reach: int, first_distance: int) -> None:
    for key in range(count):
        distance = min(max(first_distance + key, -reach), reach + LANES - 1)
        store(scores + key * LANES, load(scores + key * LANES) + load(biases + (reach + LANES - 1 - distance)))


@kernel
def _mask(scores: Pointer, count: int, window: int, first_distance: int) -> None:
    distances = np.float32(first_distance) - load(pointer(_LANE_NUMBERS, np.float32))
    for i in range(0, count * LANES, LANES):
        store(scores + i, where_less(absolute(distances), np.float32(window), load(scores + i), -np.inf))
        distances = distances + 1.0


@kernel
def _soften(scores: Pointer, count: int, peaks: Pointer, totals: Pointer) -> Tile:
    """One stretch of a running softmax: turn scores into weights. Return the factor for what earlier stretches gave."""
    peak = other = load(peaks)
    for key in range(-(-count // 2)):
        peak, other = (
            maximum(load(scores + key * LANES), peak),
            maximum(load(scores + (count - 1 - key) * LANES), other),
        )
    peak = maximum(peak, other)
    fade, added = exp2(load(peaks) - peak), zeros(1)
    for i in range(0, count * LANES, LANES):
        weights = exp2(load(scores + i) - peak)
        store(scores + i, weights)
        added = added + weights
    store(peaks, peak)
    store(totals, fma(load(totals), fade, added))
    return fade


@kernel
def _add_values(
    values: Pointer, count: int, width: int, weights: Pointer, size: int, fade: Tile, sums: Pointer
) -> None:
    done = 0
    while done < size:
        target, left = sums + done * LANES, size - done
        if left <= _LOWER_HEIGHT or left == 2 * _LOWER_HEIGHT:
            few = _product(load_rows(target, zeros(_LOWER_HEIGHT)) * fade, values + done, 1, width, weights, count)
            store_rows(target, LANES, few, _LOWER_HEIGHT, False)
            done += _LOWER_HEIGHT
        else:
            full = _product(load_rows(target, zeros(FLOAT_HEIGHT)) * fade, values + done, 1, width, weights, count)
            store_rows(target, LANES, full, FLOAT_HEIGHT, False)
            done += FLOAT_HEIGHT


@kernel
def _state_size(width: int) -> int:
    """Of 16 queries: they themselves, their peaks, their totals, and their sums with room for a last tile."""
    return (2 * width + 2 + FLOAT_HEIGHT) * LANES


@kernel
def _begin(source: Pointer, width: int, scale: np.float32, state: Pointer) -> None:
    for i in range(0, width, LANES):
        store_rows(state + i * LANES, LANES, transposed(source + i, width) * scale, LANES, False)
    store(state + width * LANES, zeros(1) - _FLOAT32_MAX)
    for i in range((width + 1) * LANES, _state_size(width), LANES):
        store(state + i, zeros(1))


@kernel
def _end(totals: Pointer, size: int, num_rows: int, out: Pointer, stride: int) -> None:
    inverse, sums, whole = 1.0 / load(totals), totals + LANES, size - size % LANES
    for i in range(0, size * LANES, LANES):
        store(sums + i, load(sums + i) * inverse)
    for i in range(0, whole, LANES):
        store_rows(out + i, stride, transposed(sums + i * LANES, LANES), num_rows, False)
    for i in range(whole, size):
        for row in range(min(num_rows, LANES)):
            out[row * stride + i] = sums[i * LANES + row]


@operation(heads=HEADS, scale=FLOAT, window=INT, score_cap=FLOAT, biases=ADDRESS, reach=INT, out=ROWS)
def attend_whole(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """`biases` has what each head adds to a score by how far the query lies after the key, up to `reach` either way.

    The outermost are repeated 15 more times. Weights are powers of 2, so `scale`, the cap and biases hold log2(e).
    """
    heads, size, width = op.heads, op.heads.size, _padded(op.heads.size)
    scores, states, num_heads = scratch, scratch + _STRETCH * LANES, heads.count * heads.group_size
    for task in share(seat, batch.num_runs * num_heads):
        index, head = divmod(task, num_heads)
        run = record_at(batch.runs, index, INPUT_RUN)
        queries = _head(batch, heads.queries, head, size, run.slot + run.position)
        keys = _head(batch, heads.keys, head // heads.group_size, size, run.slot)
        values = _head(batch, heads.values, head // heads.group_size, size, run.slot)
        biases = pointer(op.biases, np.float32) + head * (2 * (op.reach + LANES) - 1)
        for row in range(0, run.count, LANES):
            _begin(queries + row * width, width, np.float32(op.scale), states + row // LANES * _state_size(width))

        oldest = max(0, run.position + 1 - op.window)
        for stretch in range(
            oldest - oldest % _STRETCH, min(run.length, run.position + run.count + op.window), _STRETCH
        ):
            for row in range(0, run.count, LANES):
                position, state = run.position + row, states + row // LANES * _state_size(width)
                first = max(stretch, position + 1 - op.window)
                count = min(run.length, position + LANES - 1 + op.window, stretch + _STRETCH) - first
                if count <= 0:
                    continue
                _score(keys + first * width, count, width, state, size, scores)
                if op.biases:
                    _add_biases(scores, count, biases, op.reach, first - position)
                if op.score_cap:
                    cap_scores(scores, count * LANES, np.float32(op.score_cap))
                if op.window < run.length:
                    _mask(scores, count, op.window, first - position)
                peaks = state + width * LANES
                fade = _soften(scores, count, peaks, peaks + LANES)
                _add_values(values + first * width, count, width, scores, size, fade, peaks + 2 * LANES)

        for row in range(0, run.count, LANES):
            totals = states + (row // LANES * _state_size(width) + (width + 1) * LANES)
            _end(totals, size, run.count - row, row_of(op.out, run.first + row) + head * size, op.out.stride)
