"""One whole step of a Llama-style decoder, as a single kernel."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.jit import entry_point, kernel
from openllm.kernels.matrix import MATRIX
from openllm.kernels.mixers.attention import Pages, Queries, attend, write_token
from openllm.kernels.pointers import Pointer, pointer
from openllm.kernels.products import ADD, REPLACE, Rows, linear, multiply_panel, rows_of
from openllm.kernels.rows import rms_norm, rotate, swiglu
from openllm.kernels.team import Board, Seat, share, take_seat
from openllm.kernels.tiles import LANES

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int64]
Record: TypeAlias = Any

QKV, OUT, GATE_UP, DOWN = np.arange(4)  # Not Python ints, for each of which `_project` would be compiled anew.
"""A layer's products. Those that read one input are stacked into one matrix."""
MOST_PARTS = 3


def _ints(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


# Gains are addresses of float32 vectors, or 0.
MODEL = np.dtype(
    [
        ("head", MATRIX),
        *_ints("final_gain", "hidden_size", "num_kv_heads", "group_size", "head_size"),
        *_ints("key_column", "value_column", "up_column", "block_bytes"),
        ("epsilon", np.float64),
    ]
)
LAYER = np.dtype(
    _ints("attention_gain", "mlp_gain", "query_gain", "key_gain", "window", "num_rotary_pairs")
    + _ints("cache_format", "page_bytes", "block_offset")
)
"""`block_offset` counts the bytes of one block that the layers before it take."""
LORA = np.dtype([("a", MATRIX), ("b", MATRIX), *_ints("column")])
"""What one adapter adds to one part of a product, from `column` on. All zeros if nothing."""


class Weights(NamedTuple):
    model: Record
    layers: NDArray[Any]
    matrices: NDArray[Any]
    """MATRIX[layer, product]"""
    loras: NDArray[Any]
    """LORA[adapter, layer, product, part]"""


class Batch(NamedTuple):
    """A step's tokens, one row each."""

    blocks: Ints
    """Every sequence's block table, end to end."""
    runs: Ints
    """For each short run of one sequence's rows: its first row, its length, its first position, its table's offset."""
    adapted: Ints
    """For each short run of rows with one adapter: its first row, its length, the adapter."""
    wanted: Ints
    """The rows that need logits."""
    cos: Floats
    sin: Floats


class Workspace(NamedTuple):
    """Activations by row. Rows are padded with zeros to the depth of the matrix that reads them."""

    hidden: Floats
    normed: Floats
    projected: Floats
    attended: Floats
    activated: Floats
    spans: Floats
    queries: Floats
    """[KV head, row * head of the group * dimension]"""
    private: Floats
    """A row of scratch for each member of the team."""


class _Step(NamedTuple):
    seat: Seat
    num_rows: int
    spans: Rows
    private: Pointer
    adapted: Ints


@entry_point
def forward(
    board: Board, member: int, weights: Weights, cache: NDArray[np.uint8], batch: Batch, work: Workspace, logits: Floats
) -> None:
    """`work.hidden` holds the tokens' embeddings. `cache` is the bytes of pages, by layer, KV head and block."""
    seat, model, num_rows = take_seat(board, member), weights.model, len(batch.cos)
    step = _Step(seat, num_rows, rows_of(work.spans), pointer(work.private[member], np.float32), batch.adapted)
    hidden, normed, projected = rows_of(work.hidden), rows_of(work.normed), rows_of(work.projected)
    attended, activated = rows_of(work.attended), rows_of(work.activated)

    for index, layer in enumerate(weights.layers):
        matrices, loras = weights.matrices[index], weights.loras[:, index]
        _normalize(step, model, hidden, layer.attention_gain, normed)
        _project(step, matrices, loras, QKV, normed, projected)
        _remember(step, model, layer, cache, batch, projected)
        if index == len(weights.layers) - 1 and not len(batch.wanted):
            return  # The rest of the last layer serves only the logits.
        _attention(step, model, layer, cache, batch, projected, rows_of(work.queries), attended)
        _project(step, matrices, loras, OUT, attended, hidden)
        _normalize(step, model, hidden, layer.mlp_gain, normed)
        _project(step, matrices, loras, GATE_UP, normed, projected)
        for row in share(seat, num_rows):
            gate = _row(projected, row)
            swiglu(gate, gate + model.up_column, model.up_column, _row(activated, row))
        _project(step, matrices, loras, DOWN, activated, hidden)

    gain = pointer(model.final_gain, np.float32)
    for row in share(seat, len(batch.wanted)):
        rms_norm(_row(hidden, batch.wanted[row]), gain, model.hidden_size, model.epsilon, _row(normed, row))
    linear(seat, model.head, normed, len(batch.wanted), rows_of(logits), REPLACE, step.spans)


@kernel
def _row(rows: Rows, index: int) -> Pointer:
    return rows[0] + index * rows[1]


@kernel
def _normalize(step: _Step, model: Record, x: Rows, gain: int, out: Rows) -> None:
    for row in share(step.seat, step.num_rows):
        rms_norm(_row(x, row), pointer(gain, np.float32), model.hidden_size, model.epsilon, _row(out, row))


@kernel
def _project(step: _Step, matrices: Any, loras: Any, product: Any, x: Rows, out: Rows) -> None:
    """One of a layer's products, with each row's adapter. OUT and DOWN add to the residual stream."""
    linear(step.seat, matrices[product], x, step.num_rows, out, product in (OUT, DOWN), step.spans)
    for task in share(step.seat, len(step.adapted) * MOST_PARTS):
        part, run = divmod(task, len(step.adapted))
        first, count, adapter = step.adapted[run]
        lora = loras[adapter, product, part]
        narrow = (step.private, lora.a.num_panels * LANES)
        for panel in range(lora.a.num_panels):
            multiply_panel(lora.a, panel, (_row(x, first), x[1]), count, narrow, REPLACE)
        for panel in range(lora.b.num_panels):
            multiply_panel(lora.b, panel, narrow, count, (_row(out, first) + lora.column, out[1]), ADD)


@kernel
def _remember(step: _Step, model: Record, layer: Record, cache: Any, batch: Batch, qkv: Rows) -> None:
    """Write the step's keys and values to the cache."""
    size, cos, sin = model.head_size, rows_of(batch.cos), rows_of(batch.sin)
    for task in share(step.seat, model.num_kv_heads * len(batch.runs)):
        head, run = divmod(task, len(batch.runs))
        first, count, position, table = batch.runs[run]
        pages = _pages(model, layer, cache, head, batch.blocks, table)
        for row in range(first, first + count):
            key = _row(qkv, row) + model.key_column + head * size
            value = _row(qkv, row) + model.value_column + head * size
            _position(key, layer.key_gain, model, layer, _row(cos, row), _row(sin, row))
            write_token(pages, position + row - first, key, value, step.private)


@kernel
def _attention(
    step: _Step, model: Record, layer: Record, cache: Any, batch: Batch, qkv: Rows, queries: Rows, out: Rows
) -> None:
    size, group_width = model.head_size, model.group_size * model.head_size
    cos, sin, scale = rows_of(batch.cos), rows_of(batch.sin), np.float32(1 / np.sqrt(size))
    for task in share(step.seat, model.num_kv_heads * len(batch.runs)):
        head, run = divmod(task, len(batch.runs))
        first, count, position, table = batch.runs[run]
        for row in range(first, first + count):
            group, scaled = _row(qkv, row) + head * group_width, _row(queries, head) + row * group_width
            for start in range(0, group_width, size):
                _position(group + start, layer.query_gain, model, layer, _row(cos, row), _row(sin, row))
            for i in range(group_width):
                scaled[i] = group[i] * scale
        asking = Queries(_row(queries, head) + first * group_width, count, model.group_size, position, layer.window)
        pages = _pages(model, layer, cache, head, batch.blocks, table)
        attend(asking, pages, step.private, _row(out, first) + head * group_width, out[1])


@kernel
def _pages(model: Record, layer: Record, cache: Any, head: int, blocks: Ints, table: int) -> Pages:
    num_blocks = len(cache) // model.block_bytes
    start = pointer(cache, np.uint8) + (layer.block_offset + head * layer.page_bytes) * num_blocks
    return Pages(start, layer.page_bytes, model.head_size, layer.cache_format, pointer(blocks, np.int64) + table)


@kernel
def _position(head: Pointer, gain: int, model: Record, layer: Record, cos: Pointer, sin: Pointer) -> None:
    if gain:
        rms_norm(head, pointer(gain, np.float32), model.head_size, model.epsilon, head)
    rotate(head, cos, sin, layer.num_rotary_pairs)
