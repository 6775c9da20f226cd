"""The gate between a feed-forward block's two products."""

import numpy as np

from openllm.kernels.jit import inlined_kernel, kernel
from openllm.kernels.memory import load, store
from openllm.kernels.pointers import Pointer
from openllm.kernels.program import FLOAT, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.rows import exp, exp2
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, Tile, absolute, fma, maximum, minimum

_PEAK_DENSITY = (2 * np.pi) ** -0.5
_HALF_LOG2_E = 0.5 / float(np.log(2))

ACTIVATION = record_type(slope=FLOAT, cubic=FLOAT, limit=FLOAT, up_offset=FLOAT, is_relu=INT, is_erf=INT, is_gated=INT)
"""`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`, which covers SiLU and GELU's tanh form.

The gate is first held below `limit`, and `up` within it on both sides. With `is_relu` it is `relu(gate) * up`, and with
`is_erf` it is `gelu(gate) * up`. Without `is_gated`, `up` is 1.
"""


@inlined_kernel
def _gelu(x: Tile) -> Tile:
    """The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun, which is off by under 1e-7."""
    size = absolute(x)
    t = 1.0 / fma(size, 0.2316419, 1.0)
    series = fma(fma(fma(fma(t, 1.330274429, -1.821255978), t, 1.781477937), t, -0.356563782), t, 0.319381530)
    return maximum(x, 0.0) - size * (t * _PEAK_DENSITY) * series * exp2(x * x * -_HALF_LOG2_E)


@kernel
def gate_row(activation: Record, gate: Pointer, up: Pointer, size: int, out: Pointer) -> None:
    slope, cubic, limit = np.float32(activation.slope), np.float32(activation.cubic), np.float32(activation.limit)
    up_offset, is_relu, is_erf = np.float32(activation.up_offset), activation.is_relu, activation.is_erf
    is_gated = activation.is_gated
    for i in range(0, size, LANES):
        gates = minimum(limit, load(gate + i))
        if is_relu:
            gates = maximum(0.0, gates)
        elif is_erf:
            gates = _gelu(gates)
        else:
            gates = gates / (1.0 + exp(0.0 - gates * fma(gates * cubic, gates, slope)))
        store(out + i, gates * (minimum(limit, maximum(-limit, load(up + i))) + up_offset) if is_gated else gates)


@operation(activation=ACTIVATION, gate=ROWS, up=ROWS, size=INT, out=ROWS)
def activate(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    for row in share(seat, batch.num_rows):
        gate_row(op.activation, row_of(op.gate, row), row_of(op.up, row), op.size, row_of(op.out, row))
