"""A quick measurement of the two things that bound a model's speed on a CPU. Each is the best of a few tries."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from openllm.machine.cpus import usable_cpus
from openllm.machine.memory import available_memory

_NUM_TRIES = 5
_MOST_BYTES = 2**29
"""More than the processor's caches hold."""
_MATRIX_SIZE = 1024


def memory_bandwidth(num_threads: int) -> float:
    """The bytes that these threads read in a second."""
    num_bytes = min(_MOST_BYTES, available_memory() // 4)
    memory = np.ones((num_threads, max(1, num_bytes // (4 * num_threads))), np.int32)
    with ThreadPoolExecutor(num_threads) as pool:
        return memory.nbytes / _best_seconds(lambda: list(pool.map(np.max, memory)))


def arithmetic_speed(num_threads: int) -> float:
    """The float32 operations that these threads do in a second of multiplying matrices."""
    left, right = np.ones((2, _MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    share = min(1, num_threads / usable_cpus())  # NumPy takes every core.
    return share * 2 * _MATRIX_SIZE**3 / _best_seconds(lambda: left @ right)


def _best_seconds(work: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return min(seconds() for _ in range(_NUM_TRIES))
