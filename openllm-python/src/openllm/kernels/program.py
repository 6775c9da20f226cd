"""A model's step is a program: a list of operations, which the whole team runs through in one call.

Each kind of operation is compiled by itself, when a model first needs it. An instruction is its address, the length of
its arguments, and those arguments as a record of 64-bit words.

A member that wakes late runs through a program that has ended, and finds no task. So outside of a task an operation
reads only its own record and the batch's, and the number of its tasks depends on nothing else.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.jit import Routine, call, entry_point, kernel
from openllm.kernels.matrix import address
from openllm.kernels.pointers import FLOAT_POINTER, Pointer, pointer
from openllm.kernels.team import SEAT, Board, take_seat

Record: TypeAlias = Any
Words: TypeAlias = NDArray[np.int64]

INT, FLOAT = np.int64, np.float64
ADDRESS = np.int64
"""Of an array, or 0 for None."""
ROWS = np.dtype([("address", ADDRESS), ("stride", INT)])
"""A float32 array with a row for each token. Rows are padded with zeros to the depth of the matrix that reads them."""


def record_type(**fields: Any) -> "np.dtype[Any]":
    return np.dtype(list(fields.items()))


BATCH = record_type(
    num_rows=INT,
    runs=ADDRESS,  # For each short run of one sequence's rows: a RUN.
    num_runs=INT,
    blocks=ADDRESS,  # As [table, place]. Within a table the sequences' places lie end to end.
    num_places=INT,
    adapted=ADDRESS,  # For each short run of rows with one adapter: an ADAPTED_RUN.
    num_adapted=INT,
    chunks=ADDRESS,  # For each sequence, if they have recurrent states: a CHUNK.
    num_chunks=INT,
    cache=ADDRESS,
    block_bytes=INT,
)
RUN = record_type(first=INT, count=INT, position=INT, place=INT)
ADAPTED_RUN = record_type(first=INT, count=INT, adapter=INT)


class Instruction(NamedTuple):
    words: Words
    arguments: object
    """They own the memory to which the words point."""


class Operation:
    """Called with its record's fields, it gives an instruction. Its kernel takes (seat, record, batch, scratch)."""

    def __init__(self, function: Callable[..., None], fields: "np.dtype[Any]", variant: object = "") -> None:
        self._fields = fields
        self._routine = Routine(function, (SEAT, *map(numba.from_dtype, (fields, BATCH)), FLOAT_POINTER), variant)

    def __call__(self, **arguments: Any) -> Instruction:
        record = np.zeros(1, self._fields)
        for name in self._fields.names or ():
            value = arguments[name]
            if self._fields[name] == ROWS:
                value = address(value), value.strides[0] // value.itemsize
            record[name] = address(value) if value is None or isinstance(value, np.ndarray) else value
        words = record.view(np.int64)
        return Instruction(np.concatenate([[self._routine.address, len(words)], words]), arguments)


def operation(**fields: Any) -> Callable[[Callable[..., None]], Operation]:
    return lambda function: Operation(function, record_type(**fields))


@entry_point
def run(board: Board, member: int, code: Words, batch: Words, scratch: NDArray[np.float32]) -> None:
    """`batch` is a BATCH, and `scratch` has a row for each member."""
    seat, at = take_seat(board, member), 0
    words, own = pointer(code, np.int64), pointer(scratch, np.float32) + member * scratch.shape[1]
    while at < len(code):
        call(words[at], (seat, words + (at + 2), pointer(batch, np.int64), own))
        at += 2 + words[at + 1]


@kernel
def row_of(rows: Record, index: int) -> Pointer:
    return pointer(rows.address, np.float32) + index * rows.stride
