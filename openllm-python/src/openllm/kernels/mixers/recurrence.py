"""Mamba-2 and the gated delta net. In both, a head's state is a matrix `S` of [key, value], and each token does

    S = decay * S + key ⊗ update        output = query · S

Mamba-2's update is the token's value times its step. The delta net's is a share of what `S` gets wrong about the value.

`S` itself is stored only where a block of 16 tokens begins. Within a block a token reads that, and attends to the keys
and updates of the block's tokens. So all tokens of a block share one pass over `S`, in ordinary tiles, and it is
written once in 16 tokens. Blocks begin at fixed positions, so results do not depend on chunks.
"""

from typing import NamedTuple

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import FLOAT32, load, store, store_rows
from openllm.kernels.mixers.state import BLOCK_TOKENS, CHUNK, piece
from openllm.kernels.pointers import Pointer, pointer, prefetch_floats, record_at
from openllm.kernels.products import ADD, INT_HEIGHT, REPLACE, Rows, add_float_product
from openllm.kernels.program import ADDRESS, FLOAT, INT, ROWS, Record, operation, row_of
from openllm.kernels.rows import rms_norm
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, fma, where_less, zeros

_HEIGHT = INT_HEIGHT
"""It divides a block."""
_PANEL = BLOCK_TOKENS * LANES
_NEGLIGIBLE = 1e-15
"""What has faded further counts as gone. The product of two such factors is still no subnormal, which would be slow."""
_L2_EPSILON = 1e-6


class Recent(NamedTuple):
    """What a head keeps of the tokens of its current block."""

    keys: Pointer
    """As a panel: [dimension, token]."""
    updates: Pointer
    """As panels: [16 dimensions, token, dimension]."""
    fades: Pointer
    """[token, earlier token]: how much of the earlier one's update is left."""
    totals: Pointer
    """[token]: how much of the stored state is left."""


def piece_bytes(key_size: int, value_size: int) -> tuple[int, int]:
    """Of each panel of a head's state, which has 16 of its values' dimensions, and of its `Recent`."""
    return 4 * key_size * LANES, 4 * (key_size * LANES + (-(-value_size // LANES) + 1) * _PANEL + LANES)


def scratch_size(key_size: int, value_size: int) -> int:
    return (2 * BLOCK_TOKENS + _HEIGHT) * (key_size + value_size + 4 * LANES)


@operation(
    queries=ROWS,
    keys=ROWS,
    values=ROWS,
    steps=ROWS,  # By head, before their bias and softplus.
    shares=ROWS,  # The delta net's, by head, before their sigmoid.
    is_delta=INT,
    num_heads=INT,
    group_size=INT,  # Heads that share their queries and keys.
    key_size=INT,
    value_size=INT,
    log_rates=ADDRESS,
    step_biases=ADDRESS,
    least_step=FLOAT,
    most_step=FLOAT,
    skips=ADDRESS,  # Mamba-2's: how much of its value a head adds to its output.
    unit_gains=ADDRESS,  # The delta net's: those of an RMSNorm that give a query its length, and then a key.
    places=ADDRESS,
    recent_places=ADDRESS,
    out=ROWS,
)
def recur(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    num_panels = -(-op.value_size // LANES)
    for task in share(seat, op.num_heads * batch.num_chunks):
        head, index = divmod(task, batch.num_chunks)
        chunk = record_at(batch.chunks, index, CHUNK)
        keys = piece(batch, chunk.recent, op.recent_places, head)
        updates = keys + op.key_size * LANES
        recent = Recent(keys, updates, updates + num_panels * _PANEL, updates + (num_panels + 1) * _PANEL)
        blocks, slot = chunk.blocks, chunk.position - chunk.state_position
        row, end = chunk.first, chunk.first + chunk.count
        while row < end:
            if slot == BLOCK_TOKENS:
                _fold(op, batch, head, blocks, chunk.next_blocks, recent, scratch)
                blocks, slot = chunk.next_blocks, 0
            count, stride = min(end - row, BLOCK_TOKENS - slot), (num_panels + 1) * LANES
            readings = scratch + 2 * LANES
            _read(op, batch, head, blocks, recent, row, slot, count, readings)
            for token in range(count):
                if row + count + token < end:
                    _fetch(op, head, row + count + token)
                own = readings + token * (1 + op.is_delta) * stride
                _emit(op, head, recent, row + token, slot + token, own, own + op.is_delta * stride, scratch)
            row, slot = row + count, slot + count


@kernel
def _fetch(op: Record, head: int, row: int) -> None:
    """Rows lie too far apart for the processor to fetch the next by itself."""
    for rows in (op.queries, op.keys):
        prefetch_floats(row_of(rows, row) + head // op.group_size * op.key_size, op.key_size)
    for rows in (op.values, op.out):
        prefetch_floats(row_of(rows, row) + head * op.value_size, op.value_size)


@kernel
def _read(
    op: Record, batch: Record, head: int, blocks: int, recent: Recent, row: int, slot: int, count: int, out: Pointer
) -> None:
    """Keep the tokens' keys. Multiply each query, and a delta net's key, by the stored state and the recent keys."""
    size, num_panels, first = op.key_size, -(-op.value_size // LANES), head // op.group_size * op.key_size
    stride, num_rows = (num_panels + 1) * LANES, count * (1 + op.is_delta)
    x = out + 2 * BLOCK_TOKENS * stride
    ahead = piece(batch, blocks, op.places, head * num_panels)
    prefetch_floats(ahead, size * LANES // 2)
    for token in range(count):
        query, key = row_of(op.queries, row + token) + first, row_of(op.keys, row + token) + first
        if op.is_delta:
            gains, own = pointer(op.unit_gains, np.float32), x + 2 * token * size
            rms_norm(query, gains, size, _L2_EPSILON / size, own)
            rms_norm(key, gains + size, size, _L2_EPSILON / size, own + size)
        else:
            for i in range(size):
                x[token * size + i] = query[i]
    for panel in range(num_panels):
        weights, ahead = ahead, recent.keys
        if panel + 1 < num_panels:
            ahead = piece(batch, blocks, op.places, head * num_panels + panel + 1)
        _multiply((x, size), num_rows, weights, size, (out + panel * LANES, stride), REPLACE, ahead)
    for token in range(count):
        key = x + (2 * token + 1) * size if op.is_delta else row_of(op.keys, row + token) + first
        for i in range(size):
            recent.keys[i * LANES + slot + token] = key[i]
    _multiply((x, size), num_rows, recent.keys, size, (out + num_panels * LANES, stride), REPLACE, recent.updates)


@kernel
def _multiply(x: Rows, num_rows: int, weights: Pointer, depth: int, out: Rows, adds: bool, next_up: Pointer) -> None:
    panel, ahead = pointer(weights, np.uint8), pointer(next_up, np.uint8)
    for row in range(0, num_rows, _HEIGHT):
        rows, target, left = (x[0] + row * x[1], x[1]), out[0] + row * out[1], num_rows - row
        if left <= 2:
            few = add_float_product(zeros(2), rows, panel, depth, FLOAT32, ahead, 4 * LANES)
            store_rows(target, out[1], few, left, adds)
        else:
            full = add_float_product(zeros(_HEIGHT), rows, panel, depth, FLOAT32, ahead, 4 * LANES)
            store_rows(target, out[1], full, left, adds)


@kernel
def _emit(
    op: Record, head: int, recent: Recent, row: int, slot: int, by_query: Pointer, by_key: Pointer, weights: Pointer
) -> None:
    """One token's update and output, from what `_read` gave for its query and its key."""
    step = row_of(op.steps, row)[head] + pointer(op.step_biases, np.float32)[head]
    step = max(step, 0.0) + np.log1p(np.exp(-abs(np.float64(step))))
    step = op.least_step if step < op.least_step else op.most_step if step > op.most_step else step
    total = _fade(recent, slot, np.exp(-step * np.exp(np.float64(pointer(op.log_rates, np.float32)[head]))))
    if op.is_delta:
        rate, skip = np.float32(1 / (1 + np.exp(-np.float64(row_of(op.shares, row)[head])))), np.float32(0)
    else:
        rate, skip = np.float32(step), pointer(op.skips, np.float32)[head]

    width, fades = -(-op.value_size // LANES) * LANES, load(recent.fades + slot * LANES)
    store(weights, load(by_query + width) * fades)
    store(weights + LANES, load(by_key + width) * fades)
    values = row_of(op.values, row) + head * op.value_size
    for i in range(0, width, LANES):
        updates, output, recalled = (
            recent.updates + i * BLOCK_TOKENS,
            load(by_query + i) * total,
            load(by_key + i) * total,
        )
        for earlier in range(slot):
            update = load(updates + earlier * LANES)
            output, recalled = fma(update, weights[earlier], output), fma(update, weights[LANES + earlier], recalled)
        value = load(values + i)
        update = (value - recalled if op.is_delta else value) * rate
        store(updates + slot * LANES, update)
        store(by_query + i, fma(value, skip, fma(update, weights[slot], output)))
    out = row_of(op.out, row) + head * op.value_size
    for i in range(op.value_size):
        out[i] = by_query[i]


@kernel
def _fade(recent: Recent, slot: int, decay: float) -> np.float32:
    """Record a token's decay, and return how much of the stored state is left."""
    factor = np.float32(0 if decay < _NEGLIGIBLE else decay)
    fades = load(recent.fades + (slot - 1) * LANES) * factor if slot else zeros(1)
    store(recent.fades + slot * LANES, where_less(fades, _NEGLIGIBLE, 0.0, fades))
    recent.fades[slot * LANES + slot] = 1
    total = recent.totals[slot - 1] * factor if slot else factor
    recent.totals[slot] = 0 if total < _NEGLIGIBLE else total
    return np.float32(recent.totals[slot])


@kernel
def _fold(
    op: Record, batch: Record, head: int, blocks: int, next_blocks: int, recent: Recent, scratch: Pointer
) -> None:
    """Move the state to the end of a full block."""
    size, num_panels, last = op.key_size, -(-op.value_size // LANES), BLOCK_TOKENS - 1
    fades, total = load(recent.fades + last * LANES), recent.totals[last]
    for i in range(0, size * LANES, LANES):
        store(scratch + i, load(recent.keys + i) * fades)
    for panel in range(num_panels):
        old = piece(batch, blocks, op.places, head * num_panels + panel)
        new = piece(batch, next_blocks, op.places, head * num_panels + panel)
        for i in range(0, size * LANES, LANES):
            store(new + i, load(old + i) * total)
        updates = recent.updates + panel * _PANEL
        _multiply((scratch, LANES), size, updates, BLOCK_TOKENS, (new, LANES), ADD, updates)
