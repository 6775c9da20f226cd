"""How near a step comes to what the processor can do: reading memory for one token, arithmetic for a prompt."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import numba
import numpy as np
from numpy.typing import NDArray

from openllm import store
from openllm.kernels.matrix import aligned_zeros
from openllm.kernels.memory import column, load, store_rows
from openllm.kernels.pointers import pointer, prefetch
from openllm.kernels.products import FLOAT_HEIGHT
from openllm.kernels.team import Board, Team, share, take_seat
from openllm.kernels.tiles import LANES, fma, row_sum, zeros
from openllm.machine.cpus import usable_cpus
from openllm.models.reading import read_architecture
from openllm.runners.fused import load_fused
from openllm.runners.step import Chunk
from openllm.weights.tensor_files import stored_bytes
from openllm_core.engine_config import EngineConfig
from openllm_core.json_files import read_json
from tools.bench.options import Options
from tools.bench.report import Row

NUM_TASKS = 256
FMA_STEPS = 100_000
PROMPT_TOKENS = 256
PREFETCH_FLOATS = 1024


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def read_memory(board: Board, member: int, memory: NDArray[np.float32]) -> None:
    for task in share(take_seat(board, member), len(memory)):
        row, total = pointer(memory[task], np.float32), zeros(1)
        for i in range(0, memory.shape[1], LANES):
            prefetch(row + i + PREFETCH_FLOATS)
            total = total + load(row + i)
        row[0] = row_sum(total)


@numba.njit(nogil=True)  # type: ignore[untyped-decorator]
def multiply_in_registers(board: Board, member: int, memory: NDArray[np.float32]) -> None:
    for task in share(take_seat(board, member), len(memory)):
        row = pointer(memory[task], np.float32)
        # Rows that the compiler knew to be equal would be computed once.
        sums = column(row, 1, zeros(FLOAT_HEIGHT)) + load(row)
        for _ in range(FMA_STEPS):
            sums = fma(sums, 0.5, 1.0)
        store_rows(row, LANES, sums, FLOAT_HEIGHT, False)


def best_seconds(works: list[Callable[[], object]], num_rounds: int) -> list[float]:
    """They take turns. The best time of each counts, since a limit is what an undisturbed machine does."""
    best = [float("inf")] * len(works)
    for _ in range(num_rounds):
        for index, work in enumerate(works):
            start = time.perf_counter()
            work()
            best[index] = min(best[index], time.perf_counter() - start)
    return best


def limits(options: Options) -> Iterator[Row]:
    files, team = store.resolve(options.model).files, Team(usable_cpus())
    num_bytes = stored_bytes(files.path)
    shapes = read_architecture(read_json(files.path / "config.json")).linear_shapes().values()
    memory = aligned_zeros(NUM_TASKS, num_bytes // (4 * NUM_TASKS * LANES) * LANES)
    memory += 1  # Pages that were never written are all one page.
    with closing(load_fused(files, EngineConfig(), {})) as runner:
        runner.allocate(PROMPT_TOKENS)
        steps = [Chunk(0, range(count), 0, range(PROMPT_TOKENS), 1, count) for count in (1, PROMPT_TOKENS)]
        works: list[Callable[[], object]] = [partial(runner.run, [step]) for step in steps]
        works += [partial(team.run, function, memory) for function in (read_memory, multiply_in_registers)]
        token, prompt, reading, multiplying = best_seconds(works, 4 * options.rounds)
    prompt_flops = 2 * PROMPT_TOKENS * sum(rows * depth for rows, depth in shapes)
    peak_flops = 2 * NUM_TASKS * FMA_STEPS * FLOAT_HEIGHT * LANES
    for name, ours, limit in (
        ("one token's step: % of the memory's GB/s", num_bytes / token, memory.nbytes / reading),
        (f"a {PROMPT_TOKENS}-token prompt: % of the peak GFLOP/s", prompt_flops / prompt, peak_flops / multiplying),
    ):
        yield Row(
            f"{options.model_name}, default, {name}",
            100 * ours / limit,
            figures={"ours": ours / 1e9, "limit": limit / 1e9},
        )
