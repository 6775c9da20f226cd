"""A causal convolution of each channel by itself.

A strip of channels keeps its inputs of the last `reach` tokens before the state's position, and those of the tokens
since, each as [token, channel].
"""

from typing import NamedTuple

from openllm.kernels.jit import kernel
from openllm.kernels.memory import load, store
from openllm.kernels.mixers.state import BLOCK_TOKENS, CHUNK, piece
from openllm.kernels.pointers import Pointer, prefetch_floats, record_at
from openllm.kernels.program import ADDRESS, INT, ROWS, Record, operation, row_of
from openllm.kernels.rows import sigmoid
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, fma

STRIP = 128
_ROWS_AHEAD = 4
"""Rows lie too far apart for the processor to fetch the next by itself."""


class Inputs(NamedTuple):
    """Where one strip's inputs lie: before the state's position, from there to the chunk, and in the chunk."""

    state: Pointer
    recent: Pointer
    rows: Pointer
    stride: int
    reach: int


def piece_bytes(size: int, dilation: int) -> tuple[int, int]:
    """Of a strip's state, and of its recent inputs."""
    return 4 * STRIP * max(1, (size - 1) * dilation), 4 * STRIP * BLOCK_TOKENS


@operation(
    x=ROWS,
    weights=ROWS,  # The biases, and then the taps from the oldest on. Each row is padded with zeros to whole tiles.
    num_channels=INT,
    size=INT,
    dilation=INT,
    is_activated=INT,  # By SiLU.
    places=ADDRESS,
    recent_places=ADDRESS,
    out=ROWS,
)
def convolve(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    reach = (op.size - 1) * op.dilation
    for task in share(seat, -(-op.num_channels // STRIP) * batch.num_chunks):
        strip, index = divmod(task, batch.num_chunks)
        chunk, first = record_at(batch.chunks, index, CHUNK), strip * STRIP
        width, end = min(STRIP, op.num_channels - first), chunk.position + chunk.count
        state, recent = (
            piece(batch, chunk.blocks, op.places, strip),
            piece(batch, chunk.recent, op.recent_places, strip),
        )
        inputs = Inputs(state, recent, row_of(op.x, chunk.first) + first, op.x.stride, reach)
        for token in range(chunk.count):
            if token + _ROWS_AHEAD < chunk.count:
                prefetch_floats(row_of(op.x, chunk.first + token + _ROWS_AHEAD) + first, width)
                prefetch_floats(row_of(op.out, chunk.first + token + _ROWS_AHEAD) + first, width)
            _filter(
                op, chunk, inputs, chunk.position + token, first, width, row_of(op.out, chunk.first + token) + first
            )

        last_block = (end - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        if last_block > chunk.state_position:
            moved = piece(batch, chunk.next_blocks, op.places, strip)
            for row in range(reach):
                _copy(_input(chunk, inputs, last_block - reach + row), moved + row * STRIP, width)
        for position in range(max(chunk.position, last_block), end):
            _copy(_input(chunk, inputs, position), recent + (position - last_block) * STRIP, width)


@kernel
def _input(chunk: Record, inputs: Inputs, position: int) -> Pointer:
    if position >= chunk.position:
        return inputs.rows + (position - chunk.position) * inputs.stride
    if position >= chunk.state_position:
        return inputs.recent + (position - chunk.state_position) * STRIP
    return inputs.state + (position - chunk.state_position + inputs.reach) * STRIP


@kernel
def _filter(op: Record, chunk: Record, inputs: Inputs, position: int, first: int, width: int, out: Pointer) -> None:
    sums = row_of(op.weights, 0) + first
    for tap in range(op.size):
        x, weights = _input(chunk, inputs, position - inputs.reach + tap * op.dilation), row_of(op.weights, 1 + tap)
        for i in range(0, width, LANES):
            store(out + i, fma(load(x + i), load(weights + (first + i)), load(sums + i)))
        sums = out
    for i in range(0, width if op.is_activated else 0, LANES):
        store(out + i, load(out + i) * sigmoid(load(out + i)))


@kernel
def _copy(source: Pointer, target: Pointer, width: int) -> None:
    for i in range(0, width, LANES):
        store(target + i, load(source + i))
