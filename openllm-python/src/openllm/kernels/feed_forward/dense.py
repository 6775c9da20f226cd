"""The gate between a feed-forward block's two products."""

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import load, store
from openllm.kernels.pointers import Pointer
from openllm.kernels.program import FLOAT, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.rows import exp
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, fma, maximum, minimum

ACTIVATION = record_type(slope=FLOAT, cubic=FLOAT, limit=FLOAT, up_offset=FLOAT, is_relu=INT, is_erf=INT, is_gated=INT)
"""`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`, which covers SiLU and GELU's tanh form.

The gate is first held below `limit`, and `up` within it on both sides. With `is_relu` it is `relu(gate) * up`.
"""


@kernel
def gate_row(activation: Record, gate: Pointer, up: Pointer, size: int, out: Pointer) -> None:
    slope, cubic, limit = np.float32(activation.slope), np.float32(activation.cubic), np.float32(activation.limit)
    up_offset = np.float32(activation.up_offset)
    for i in range(0, size, LANES):
        gates, ups = minimum(limit, load(gate + i)), minimum(limit, maximum(-limit, load(up + i)))
        if activation.is_relu:
            store(out + i, maximum(0.0, gates) * ups)
        else:
            store(out + i, gates / (1.0 + exp(0.0 - gates * fma(gates * cubic, gates, slope))) * (ups + up_offset))


@operation(activation=ACTIVATION, gate=ROWS, up=ROWS, size=INT, out=ROWS)
def activate(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    for row in share(seat, batch.num_rows):
        gate_row(op.activation, row_of(op.gate, row), row_of(op.up, row), op.size, row_of(op.out, row))
