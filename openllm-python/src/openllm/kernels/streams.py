"""A residual of several streams, which lie side by side in a row."""

import numpy as np

from openllm.kernels.pointers import Pointer
from openllm.kernels.program import INT, ROWS, Record, operation, row_of
from openllm.kernels.rows import write_sigmoids
from openllm.kernels.team import Seat, share

_LEAST_MATCH = 1e-6


@operation(streams=ROWS, gates=ROWS, num_streams=INT, size=INT, out=ROWS)
def mix_streams(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """The mean of the streams, each channel of which is weighed by the sigmoid of its gate."""
    share_of_one = np.float32(1 / op.num_streams)
    for row in share(seat, batch.num_rows):
        out = row_of(op.out, row)
        for start in range(0, op.num_streams * op.size, op.size):
            write_sigmoids(row_of(op.gates, row) + start, op.size, scratch)
            stream = row_of(op.streams, row) + start
            for i in range(op.size):
                out[i] = stream[i] * scratch[i] * share_of_one + (out[i] if start else np.float32(0))


@operation(x=ROWS, gates=ROWS, num_streams=INT, size=INT, streams=ROWS)
def feed_streams(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Add `x` to each stream, times a weight between 0 and 2."""
    for row in share(seat, batch.num_rows):
        x = row_of(op.x, row)
        for index in range(op.num_streams):
            weight = np.float32(2 / (1 + np.exp(-row_of(op.gates, row)[index] / op.num_streams)))
            stream = row_of(op.streams, row) + index * op.size
            for i in range(op.size):
                stream[i] += x[i] * weight


@operation(queries=ROWS, keys=ROWS, values=ROWS, num_streams=INT, size=INT, out=ROWS)
def offer_to_streams(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    """Give each stream the one value, weighed by how well the stream's query matches its key."""
    for row in share(seat, batch.num_rows):
        value = row_of(op.values, row)
        for start in range(0, op.num_streams * op.size, op.size):
            query, key, out = row_of(op.queries, row) + start, row_of(op.keys, row) + start, row_of(op.out, row) + start
            match = 0.0
            for i in range(op.size):
                match += query[i] * key[i]
            root = np.sign(match) * np.sqrt(max(abs(match) / np.sqrt(op.size), _LEAST_MATCH))
            weight = np.float32(1 / (1 + np.exp(-root)))
            for i in range(op.size):
                out[i] = value[i] * weight
