"""How near a step comes to what the processor can do: reading memory for one token, arithmetic for a prompt."""

import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import attrs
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
from openllm.models.description import HEAD, Architecture, Attention, Experts, Product
from openllm.models.gguf.reading import open_gguf
from openllm.models.reading import read_architecture
from openllm.runners.fused import load_fused
from openllm.runners.fused.products import matrices_of
from openllm.runners.step import lone_chunk
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.packed_file import PackedFile
from openllm_core.engine_config import EngineConfig
from tools.bench.options import FILE_MODES, Options, quantize_of
from tools.bench.random_checkpoints import CONFIGS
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


def bytes_per_token(architecture: Architecture, file: PackedFile) -> int:
    """The matrices that one token is multiplied by: the head, and of the experts only the chosen ones."""

    def size(product: Product) -> int:
        return sum(matrix.panels.nbytes for matrix in matrices_of(next(product.copies()), file).values())

    chosen = sum(mix.top_k * (size(mix.each.gate_up) + size(mix.each.down)) for mix in architecture.find(Experts))
    others = sum(size(product) for product in architecture.find(Product) if not product.num_experts)
    return chosen + others + file.matrix(HEAD).panels.nbytes


def prompt_operations(architecture: Architecture, num_tokens: int) -> int:
    """Those of the matrix products. After the last keys and values have been written, only the last row goes on."""
    mixers = architecture.find(Attention)
    last = max(index for index, mixer in enumerate(mixers) if mixer.source is None)
    before = attrs.evolve(architecture, layers=architecture.layers[:last])
    for_every_row = before.num_active_weights() + mixers[last].qkv.num_weights
    for_last_row = architecture.num_active_weights() + architecture.vocab_size * architecture.hidden_size
    return 2 * ((num_tokens - 1) * for_every_row + for_last_row)


def limits(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        yield from limits_of(options, mode)


def limits_of(options: Options, mode: str) -> Iterator[Row]:
    files, team, rng = store.resolve(options.model_for(mode)).files, Team(usable_cpus()), random.Random(options.seed)
    if mode in FILE_MODES:
        architecture = open_gguf(files.path).architecture
    else:
        architecture = read_architecture(FolderCheckpoint(files.path).config)
    with closing(load_fused(files, EngineConfig(quantize=quantize_of(mode)), {})) as runner:
        num_bytes = bytes_per_token(architecture, runner.weights)
        memory = aligned_zeros(NUM_TASKS, num_bytes // (4 * NUM_TASKS * LANES) * LANES)
        memory += 1  # Pages that were never written are all one page.
        runner.allocate(lone_chunk(runner.cache_needs, range(PROMPT_TOKENS), 0)[1])

        def step(num_tokens: int) -> None:
            token_ids = rng.choices(range(runner.vocab_size), k=num_tokens)  # Equal ones would share their experts.
            runner.run(lone_chunk(runner.cache_needs, token_ids, 1)[:1])

        works: list[Callable[[], object]] = [partial(step, count) for count in (1, PROMPT_TOKENS)]
        works += [partial(team.run, function, memory) for function in (read_memory, multiply_in_registers)]
        token, prompt, reading, multiplying = best_seconds(works, 4 * options.rounds)
    name, has_targets = f"{options.model_name}, {mode}", options.model_name in CONFIGS
    ours, limit = num_bytes / token / 1e9, memory.nbytes / reading / 1e9
    yield Row(
        f"{name}, one token's step: % of the memory's GB/s",
        100 * ours / limit,
        at_least=90 if mode in FILE_MODES else 80 if has_targets else None,
        figures={"ours": ours, "limit": limit, "MB": num_bytes / 1e6},
    )
    name, speed = f"{name}, a {PROMPT_TOKENS}-token prompt", PROMPT_TOKENS / prompt
    ours = prompt_operations(architecture, PROMPT_TOKENS) / prompt / 1e9
    limit = 2 * NUM_TASKS * FMA_STEPS * FLOAT_HEIGHT * LANES / multiplying / 1e9
    figures = {"ours": ours, "limit": limit, "tokens/s": speed}
    yield Row(f"{name}: % of the peak float32 GFLOP/s", 100 * ours / limit, figures=figures)
    if options.llama_bin:
        peer = llama_prompt_speed(options.llama_bin, options.gguf(mode), options.rounds)
        figures = {"ours": speed, "llama.cpp": peer}
        yield Row(f"{name}: lead over llama-bench", speed / peer, 1.5 if has_targets else None, figures=figures)


def llama_prompt_speed(llama_bin: Path, gguf: Path, num_rounds: int) -> float:
    """Its best round, as with ours."""
    sizes = ["-p", PROMPT_TOKENS, "-n", 0, "-t", usable_cpus(), "-r", num_rounds]
    command = [str(part) for part in (llama_bin / "llama-bench", "-m", gguf, *sizes, "-o", "json")]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"{done.stderr[-2000:]}\nllama-bench gave no result.")
    return float(max(json.loads(done.stdout)[0]["samples_ts"]))
