"""An encoder's attention, in which each token sees all of its own input.

Each input has a run of slots, padded to whole panels. A KV head's keys lie as [panel, dimension, slot] and its values
as [16 dimensions, slot, dimension], in float32, so both of attention's products use the ordinary tile.
"""

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import FLOAT32, load, store, store_rows
from openllm.kernels.mixers.softmax import cap_scores, mask_scores, soften
from openllm.kernels.pointers import Pointer, pointer, record_at
from openllm.kernels.products import FLOAT_HEIGHT, SPARE_ROWS, Rows, add_float_product
from openllm.kernels.program import ADDRESS, FLOAT, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.rows import rms_norm, rotate
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, zeros

ROWS_PER_TASK = 48
_STRETCH = 256
"""Keys scored at a time. Stretches start at fixed positions, so that results do not depend on how rows are cut up."""
_SCORE_STRIDE = _STRETCH + LANES
_FLOAT32_MAX = 3e38

INPUT_RUN = record_type(first=INT, count=INT, position=INT, slot=INT, length=INT)
"""A short run of one input's rows, with that input's first slot and its length. A batch's `runs` are these, its
`num_places` is the number of slots, and its `cache` has a number of floats for each slot."""
HEADS = record_type(count=INT, size=INT, queries=INT, keys=INT, values=INT, group_size=INT)
"""A layer's KV heads, and where in the cache its three arrays begin, in floats for each slot."""
TURNING = record_type(table=ADDRESS, stride=INT, num_pairs=INT, num_sections=INT)
"""RoPE. The table has for each row the queries' scale, then the cosines, then the sines."""


def scratch_size(head_size: int) -> int:
    """The floats that one thread needs."""
    return (ROWS_PER_TASK + SPARE_ROWS) * (_SCORE_STRIDE + head_size + 2 * LANES)


@kernel
def _padded(size: int) -> int:
    return -(-size // LANES) * LANES


@kernel
def _head(batch: Record, array: int, head: int, size: int) -> Pointer:
    return pointer(batch.cache, np.float32) + (array + head * _padded(size)) * batch.num_places


@kernel
def _position(op: Record, row: int, head: Pointer, gain: int) -> None:
    size, turning = op.heads.size, op.turning
    if gain:
        rms_norm(head, pointer(gain, np.float32), size, op.epsilon, head)
    cos, count = (
        pointer(turning.table, np.float32) + (row * turning.stride + 1),
        turning.num_pairs // turning.num_sections,
    )
    for first in range(0, turning.num_pairs, max(count, 1)):
        rotate(head + 2 * first, cos + first, cos + (turning.num_pairs + first), count)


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
    scale=FLOAT,
)
def lay_out(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Write the rows' queries, keys and values to their slots. Values that have a norm may be the keys themselves."""
    heads, size, scale = op.heads, op.heads.size, np.float32(op.scale)
    for task in share(seat, batch.num_runs * heads.count):
        index, head = divmod(task, heads.count)
        run = record_at(batch.runs, index, INPUT_RUN)
        keys, values = _head(batch, heads.keys, head, size), _head(batch, heads.values, head, size)
        for row in range(run.first, run.first + run.count):
            slot = run.slot + run.position + row - run.first
            key, value = row_of(op.keys, row) + head * size, row_of(op.values, row) + head * size
            if op.value_gain:
                rms_norm(value, pointer(op.value_gain, np.float32), size, op.epsilon, scratch)
                value = scratch
            for i in range(0, size, LANES):
                store(values + (i * batch.num_places + slot * LANES), load(value + i))
            _position(op, row, key, op.key_gain)
            panel = keys + ((slot - slot % LANES) * size + slot % LANES)
            for i in range(size):
                panel[i * LANES] = key[i]
            for own in range(head * heads.group_size, (head + 1) * heads.group_size):
                query = row_of(op.queries, row) + own * size
                _position(op, row, query, op.query_gain)
                target = _head(batch, heads.queries, own, size) + slot * _padded(size)
                for i in range(0, size, LANES):
                    store(target + i, load(query + i) * scale)


@kernel
def _multiply(x: Rows, num_rows: int, panel: Pointer, depth: int, out: Rows, accumulate: bool) -> None:
    weights = pointer(panel, np.uint8)
    for row in range(0, num_rows, FLOAT_HEIGHT):
        rows, target, left = (x[0] + row * x[1], x[1]), out[0] + row * out[1], num_rows - row
        tile = add_float_product(zeros(FLOAT_HEIGHT), rows, weights, depth, FLOAT32, weights, 0)
        store_rows(target, out[1], tile, left, accumulate)


@kernel
def _add_biases(scores: Pointer, count: int, biases: Pointer, reach: int, first_distance: int) -> None:
    low = min(max(-reach - first_distance, 0), count)
    high = min(max(reach - first_distance, low), count)
    for i in range(low):
        scores[i] += biases[0]
    near = biases + (reach + first_distance)
    for i in range(low, high):
        scores[i] += near[i]
    for i in range(high, count):
        scores[i] += biases[2 * reach]


@operation(heads=HEADS, window=INT, score_cap=FLOAT, biases=ADDRESS, reach=INT, out=ROWS)
def attend_whole(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """`biases` has what each head adds to the score of a key from `-reach` to `reach` places after its query."""
    heads, size, width = op.heads, op.heads.size, _padded(op.heads.size)
    scores, sums = scratch, scratch + (ROWS_PER_TASK + SPARE_ROWS) * _SCORE_STRIDE
    peaks, totals = sums + ROWS_PER_TASK * width, sums + ROWS_PER_TASK * (width + 1)
    for task in share(seat, heads.count * heads.group_size * batch.num_runs):
        head, index = divmod(task, batch.num_runs)
        run = record_at(batch.runs, index, INPUT_RUN)
        queries = _head(batch, heads.queries, head, size) + (run.slot + run.position) * width
        keys = _head(batch, heads.keys, head // heads.group_size, size) + run.slot * size
        values = _head(batch, heads.values, head // heads.group_size, size) + run.slot * LANES
        for row in range(run.count):
            peaks[row], totals[row] = -_FLOAT32_MAX, 0
        for i in range(0, run.count * width, LANES):
            store(sums + i, zeros(1))

        oldest, end = max(0, run.position + 1 - op.window), min(run.length, run.position + run.count - 1 + op.window)
        for stretch in range(oldest - oldest % _STRETCH, end, _STRETCH):
            first = max(stretch, oldest - oldest % LANES)
            count = min(end, stretch + _STRETCH) - first
            for i in range(0, count, LANES):
                _multiply(
                    (queries, width), run.count, keys + (first + i) * size, size, (scores + i, _SCORE_STRIDE), False
                )
            for row in range(run.count):
                weights, own = scores + row * _SCORE_STRIDE, run.position + row - first
                if op.biases:
                    _add_biases(
                        weights, count, pointer(op.biases, np.float32) + head * (2 * op.reach + 1), op.reach, -own
                    )
                if op.score_cap:
                    cap_scores(weights, count, np.float32(op.score_cap))
                mask_scores(weights, _padded(count), own + 1 - op.window, min(own + op.window, count))
                soften(weights, count, peaks + row, totals + row, sums + row * width, width)
            for i in range(0, width, LANES):
                panel = values + (i * batch.num_places + first * LANES)
                _multiply((scores, _SCORE_STRIDE), run.count, panel, count, (sums + i, width), True)

        for row in range(run.count):
            source, target, inverse = sums + row * width, row_of(op.out, run.first + row) + head * size, 1 / totals[row]
            for i in range(size):
                target[i] = source[i] * np.float32(inverse)
