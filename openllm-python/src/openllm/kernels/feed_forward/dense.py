"""The gate between a feed-forward block's two products."""

import numpy as np

from openllm.kernels.jit import inlined_kernel, kernel
from openllm.kernels.memory import load_rows, store_rows
from openllm.kernels.pointers import Pointer
from openllm.kernels.program import FLOAT, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.rows import exp, exp2
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, Tile, absolute, fma, height_of, maximum, minimum, zeros

_HEIGHT = 3
"""Of a tile. With one row, each step of a long formula would wait for the one before."""

ACTIVATION = record_type(slope=FLOAT, cubic=FLOAT, limit=FLOAT, up_offset=FLOAT, is_relu=INT, is_erf=INT, is_gated=INT)
"""`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`, which covers SiLU and GELU's tanh form.

The gate is first held below `limit`, and `up` within it on both sides. With `is_relu` it is `relu(gate) * up`, and with
`is_erf` it is `gelu(gate) * up`. Without `is_gated`, `up` is 1.
"""


@inlined_kernel
def _gelu(x: Tile) -> Tile:
    """The polynomial is fitted to log2 of the normal distribution's tail, so that the result is off by about 1e-7."""
    size = minimum(6.0, absolute(x))
    series = fma(fma(fma(size, 2.65747662e-05, -0.000711021489), size, 0.00788569777), size, -0.05310524)
    series = fma(fma(fma(series, size, -0.459001817), size, -1.15112768), size, -1.0)
    return maximum(x, 0.0) - size * exp2(series)


@inlined_kernel
def _gate_tile(activation: Record, gate: Pointer, up: Pointer, shape: Tile, out: Pointer) -> None:
    slope, cubic, limit = np.float32(activation.slope), np.float32(activation.cubic), np.float32(activation.limit)
    gates = minimum(limit, load_rows(gate, shape))
    if activation.is_relu:
        gates = maximum(0.0, gates)
    elif activation.is_erf:
        gates = _gelu(gates)
    else:
        gates = gates / (1.0 + exp(0.0 - gates * fma(gates * cubic, gates, slope)))
    if activation.is_gated:
        gates = gates * (minimum(limit, maximum(-limit, load_rows(up, shape))) + np.float32(activation.up_offset))
    store_rows(out, LANES, gates, height_of(shape), False)


@kernel
def gate_row(activation: Record, gate: Pointer, up: Pointer, size: int, out: Pointer) -> None:
    whole = size - size % (_HEIGHT * LANES)
    for i in range(0, whole, _HEIGHT * LANES):
        _gate_tile(activation, gate + i, up + i, zeros(_HEIGHT), out + i)
    for i in range(whole, size, LANES):
        _gate_tile(activation, gate + i, up + i, zeros(1), out + i)


@operation(activation=ACTIVATION, gate=ROWS, up=ROWS, size=INT, out=ROWS)
def activate(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    for row in share(seat, batch.num_rows):
        gate_row(op.activation, row_of(op.gate, row), row_of(op.up, row), op.size, row_of(op.out, row))
