"""Work on one row of activations at a time. Rows are padded with zeros to whole tiles."""

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.memory import load, store
from openllm.kernels.pointers import Pointer, pointer
from openllm.kernels.program import ADDRESS, FLOAT, INT, ROWS, Record, operation, row_of
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import (
    LANES,
    Tile,
    bits_as_float,
    float_as_bits,
    fma,
    maximum,
    minimum,
    nearest,
    row_sum,
    to_int,
    zeros,
)

_LOG2_E = 1.4426950408889634
# ln 2 in two parts, the first so short that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = float(np.log(2)) - _LN2_HIGH
_EXPONENT_BIAS = 3 * 2.0**22 + 127
"""Adding it rounds a number to a whole one, and leaves that as an exponent in the sum's lowest bits."""


@kernel
def exp(x: Tile) -> Tile:
    """e to the power x, to float32's precision. It is exactly 0 from -88 down, and stops growing at 88."""
    x = minimum(88.0, maximum(-88.0, x))  # In this order they keep a NaN.
    exponent = maximum(nearest(x * _LOG2_E), -127.0)  # This drops it: NaN has no integer.
    rest = fma(exponent, -_LN2_LOW, fma(exponent, -_LN2_HIGH, x))
    series = fma(fma(fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 1 / 2), rest, 1.0), rest, 1.0)
    return series * bits_as_float((to_int(exponent) + 127) << 23)


@kernel
def exp2(x: Tile) -> Tile:
    """2 to the power x, for x up to 127, in half of `exp`'s time. It is exactly 1 at 0, and 0 from -127 down."""
    x = maximum(-127.0, x)
    biased = x + _EXPONENT_BIAS
    rest = x - (biased - _EXPONENT_BIAS)
    # The polynomial with the least greatest error from -1/2 to 1/2, which is 1e-7.
    series = fma(fma(fma(rest, 0.00132647271, 0.00967151286), rest, 0.0555073375), rest, 0.240222421)
    return fma(fma(series, rest, 0.693146978), rest, 1.0) * bits_as_float(float_as_bits(biased) << 23)


@kernel
def sigmoid(x: Tile) -> Tile:
    return 1.0 / (1.0 + exp(0.0 - x))


@kernel
def write_sigmoids(x: Pointer, size: int, out: Pointer) -> None:
    for i in range(0, size, LANES):
        store(out + i, sigmoid(load(x + i)))


@kernel
def rms_norm(x: Pointer, gain: Pointer, size: int, epsilon: float, out: Pointer) -> None:
    """Any size will do, and `out` may be `x`."""
    whole = size - size % LANES
    squares = zeros(1)
    for i in range(0, whole, LANES):
        squares = fma(load(x + i), load(x + i), squares)
    total = row_sum(squares)
    for i in range(whole, size):
        total += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(total / size + epsilon))
    for i in range(0, whole, LANES):
        store(out + i, load(x + i) * scale * load(gain + i))
    for i in range(whole, size):
        out[i] = x[i] * scale * gain[i]


@operation(x=ROWS, gain=ADDRESS, num_groups=INT, size=INT, gain_stride=INT, epsilon=FLOAT, out=ROWS)
def normalize(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    for row in share(seat, batch.num_rows):
        for group in range(op.num_groups):
            gain, start = pointer(op.gain, np.float32) + group * op.gain_stride, group * op.size
            rms_norm(row_of(op.x, row) + start, gain, op.size, op.epsilon, row_of(op.out, row) + start)


@operation(x=ROWS, gain=ADDRESS, bias=ADDRESS, size=INT, epsilon=FLOAT, out=ROWS)
def layer_norm(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    size, whole = op.size, op.size - op.size % LANES
    for row in share(seat, batch.num_rows):
        x, out, sums = row_of(op.x, row), row_of(op.out, row), zeros(1)
        for i in range(0, whole, LANES):
            sums = sums + load(x + i)
        total = row_sum(sums)
        for i in range(whole, size):
            total += x[i]
        mean = np.float32(total / size)
        for i in range(0, size, LANES):
            store(scratch + i, load(x + i) - mean)
        rms_norm(scratch, pointer(op.gain, np.float32), size, op.epsilon, out)
        if op.bias:
            bias = pointer(op.bias, np.float32)
            for i in range(size):
                out[i] += bias[i]


@operation(x=ROWS, size=INT, low=FLOAT, high=FLOAT, out=ROWS)
def clamp(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    low, high = np.float32(op.low), np.float32(op.high)
    for row in share(seat, batch.num_rows):
        x, out = row_of(op.x, row), row_of(op.out, row)
        for i in range(op.size):
            out[i] = low if x[i] < low else high if x[i] > high else x[i]


@operation(x=ROWS, gates=ROWS, num_heads=INT, size=INT, gate_stride=INT, is_by_head=INT)
def gate_by_sigmoid(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """In place. Each head has a gate for each of its channels, or one for all."""
    for row in share(seat, batch.num_rows):
        for head in range(op.num_heads):
            x, gates = row_of(op.x, row) + head * op.size, row_of(op.gates, row) + head * op.gate_stride
            for i in range(0, op.size, LANES):
                store(scratch + i, sigmoid(zeros(1) + gates[0] if op.is_by_head else load(gates + i)))
            for i in range(op.size):
                x[i] *= scratch[i]


@operation(x=ROWS, size=INT, out=ROWS)
def multiply(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """`out *= x`"""
    for row in share(seat, batch.num_rows):
        x, out = row_of(op.x, row), row_of(op.out, row)
        for i in range(op.size):
            out[i] *= x[i]


@operation(x=ROWS, x_scale=FLOAT, size=INT, out=ROWS, out_scale=FLOAT)
def add(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """`out = (out + x * x_scale) * out_scale`"""
    x_scale, out_scale = np.float32(op.x_scale), np.float32(op.out_scale)
    for row in share(seat, batch.num_rows):
        x, out = row_of(op.x, row), row_of(op.out, row)
        for i in range(op.size):
            out[i] = (out[i] + x[i] * x_scale) * out_scale


@kernel
def rotate(head: Pointer, cos: Pointer, sin: Pointer, num_pairs: int) -> None:
    """Rotary position embedding, in place: element `i` turns with element `i + num_pairs`."""
    for i in range(num_pairs):
        first, second = head[i], head[i + num_pairs]
        head[i] = first * cos[i] - second * sin[i]
        head[i + num_pairs] = second * cos[i] + first * sin[i]
