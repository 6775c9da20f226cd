"""Computes our products on torch's own OpenMP threads.

Those threads spin for milliseconds after each parallel operation, such as every layer's attention. A team of ours
would have to fight them for the cores, and be woken for each product. They take a product up at once.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite.binding
import numba
import numpy as np
import torch
from numpy.typing import NDArray

from openllm.engine.kernels.jit import SOURCE_DIGEST
from openllm.engine.kernels.matrix import MATRIX, MatrixRecord, address
from openllm.engine.kernels.pointers import pointer
from openllm.engine.kernels.products import multiply
from openllm.engine.kernels.team import Team

Floats: TypeAlias = NDArray[np.float32]
Multiply: TypeAlias = Callable[[MatrixRecord, Floats, Floats, Floats], None]
"""The kernel `multiply` from its matrix on, run by a whole team."""

_ARRAY = np.dtype([("address", np.int64), ("height", np.int64), ("width", np.int64)])
_JOB = np.dtype([("matrix", MATRIX), *((name, _ARRAY) for name in ("board", "x", "out", "scratch"))])
_BOARD_WIDTH = 16
_thread_number = numba.types.ExternalFunction("omp_get_thread_num", numba.int32())


def team_multiply(num_threads: int) -> Multiply:
    """A team of our own does it where torch has no such threads, as on macOS and Windows."""
    if (start := _start_on_torchs_threads()) is None:
        return functools.partial(Team(num_threads).run, multiply)

    def run(matrix: MatrixRecord, x: Floats, out: Floats, scratch: Floats) -> None:
        board = np.zeros((2 + num_threads, _BOARD_WIDTH), np.int64)
        job = np.array([(matrix, *((address(array), *array.shape) for array in (board, x, out, scratch)))], _JOB)
        start(address(job), num_threads, 0)

    return run


@functools.cache
def _start_on_torchs_threads() -> Callable[[int, int, int], None] | None:
    """It takes a job's address, the number of threads and OpenMP's flags, and returns when all threads are done."""
    try:
        # Symbols are looked for in its dependencies too, so this is the very runtime that torch uses.
        runtime = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
        parallel, thread_number = runtime.GOMP_parallel, runtime.omp_get_thread_num
    except (OSError, AttributeError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    llvmlite.binding.add_symbol(_thread_number.symbol, ctypes.cast(thread_number, ctypes.c_void_p).value)
    _take_part.__qualname__ += f"_{SOURCE_DIGEST}"  # As for any entry point.
    signature = numba.void(numba.types.CPointer(numba.from_dtype(_JOB)))
    return functools.partial(parallel, numba.cfunc(signature, cache=True)(_take_part).ctypes)


def _take_part(jobs: Any) -> None:
    job = numba.carray(jobs, 1)[0]
    board = numba.carray(pointer(job.board.address, np.int64), (job.board.height, job.board.width))
    x = numba.carray(pointer(job.x.address, np.float32), (job.x.height, job.x.width))
    out = numba.carray(pointer(job.out.address, np.float32), (job.out.height, job.out.width))
    scratch = numba.carray(pointer(job.scratch.address, np.float32), (job.scratch.height, job.scratch.width))
    member: Any = np.int64(_thread_number())  # The type that Python passes, so that `multiply` is compiled only once.
    multiply(board, member, job.matrix, x, out, scratch)
