"""Chooses what each token attends to, in groups of consecutive tokens.

A group's key lies in float32 beside the page of its last token. A rounded key could tip the choice.
"""

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import load
from openllm.kernels.mixers.attention import PAGE_TOKENS, POSITIONS, position_head
from openllm.kernels.pointers import Pointer, pointer, record_at
from openllm.kernels.program import ADDRESS, INT, ROWS, RUN, Record, operation, record_type, row_of
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, fma, row_sum, zeros

INDEX = record_type(table=INT, offset=INT, head_size=INT, group_size=INT)


def index_bytes(head_size: int, group_size: int) -> int:
    """What the groups' keys take of each block."""
    return 4 * -(-PAGE_TOKENS // group_size) * -(-head_size // LANES) * LANES


@kernel
def _key(index: Record, batch: Record, place: int, last_position: int) -> Pointer:
    page, slot = divmod(last_position, PAGE_TOKENS)
    block = pointer(batch.blocks, np.int64)[index.table * batch.num_places + place + page]
    keys = pointer(batch.cache + block * batch.block_bytes + index.offset, np.float32)
    return keys + slot // index.group_size * -(-index.head_size // LANES) * LANES


@kernel
def _prepare(positions: Record, row: int, source: Pointer, size: int, out: Pointer) -> None:
    for i in range(-(-size // LANES) * LANES):
        out[i] = source[i] if i < size else 0
    position_head(positions, row, out, size)


@operation(index=INDEX, positions=POSITIONS, means=ROWS)
def remember_groups(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """`means` has for each token the mean of the keys of a group that would end there."""
    for task in share(seat, batch.num_runs):
        run = record_at(batch.runs, task, RUN)
        for token in range(run.count):
            if (run.position + token + 1) % op.index.group_size == 0:
                key, row = _key(op.index, batch, run.place, run.position + token), run.first + token
                _prepare(op.positions, row, row_of(op.means, row), op.index.head_size, key)


@operation(index=INDEX, positions=POSITIONS, queries=ROWS, num_heads=INT, num_chosen=INT, masks=ADDRESS, stride=INT)
def choose_groups(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Write each row's mask, with a bit for each token that it sees: the best groups, and its own unfinished one."""
    group_size = op.index.group_size
    scores = scratch + op.num_heads * -(-op.index.head_size // LANES) * LANES
    for task in share(seat, batch.num_runs):
        run = record_at(batch.runs, task, RUN)
        for token in range(run.count):
            mask, end = pointer(op.masks, np.uint16) + (run.first + token) * op.stride, run.position + token + 1
            for page in range(-(-end // PAGE_TOKENS)):
                mask[page] = 0xFFFF
            if end // group_size > op.num_chosen:
                _score(op, batch, run.first + token, run.place, end // group_size, scratch, scores)
                _hide(pointer(scores, np.int32), end // group_size, op.num_chosen, group_size, mask)


@kernel
def _score(op: Record, batch: Record, row: int, place: int, num_groups: int, queries: Pointer, out: Pointer) -> None:
    size = op.index.head_size
    width = -(-size // LANES) * LANES
    for head in range(op.num_heads):
        _prepare(op.positions, row, row_of(op.queries, row) + head * size, size, queries + head * width)
    for group in range(num_groups):
        key, score = _key(op.index, batch, place, (group + 1) * op.index.group_size - 1), np.float32(0)
        for head in range(op.num_heads):
            sums = zeros(1)
            for i in range(0, width, LANES):
                sums = fma(load(queries + (head * width + i)), load(key + i), sums)
            score += max(np.float32(0), row_sum(sums))
        out[group] = score


@kernel
def _hide(scores: Pointer, num_groups: int, num_chosen: int, group_size: int, mask: Pointer) -> None:
    """Scores are not negative, so their bits are ordered as they are. Of equal ones the earlier are kept."""
    least = 0
    for bit in range(30, -1, -1):
        if _count_from(scores, num_groups, least | 1 << bit) >= num_chosen:
            least |= 1 << bit
    num_ties = num_chosen - _count_from(scores, num_groups, least + 1)
    for group in range(num_groups):
        num_ties -= scores[group] == least
        if scores[group] < least or (scores[group] == least and num_ties < 0):
            for position in range(group * group_size, (group + 1) * group_size):
                mask[position // PAGE_TOKENS] &= ~(1 << position % PAGE_TOKENS)


@kernel
def _count_from(scores: Pointer, num_groups: int, least: int) -> int:
    count = 0
    for group in range(num_groups):
        count += scores[group] >= least
    return count
