"""A server in daily use: its start, its idle state, a long chat, and a stream beside a long prompt."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from openllm import store
from openllm.runners.step import BLOCK_SIZE
from tools import race
from tools.bench import servers
from tools.bench.chat import QUESTIONS, ask
from tools.bench.options import Options
from tools.bench.report import Row

T = TypeVar("T")

IDLE_S = 5
WEIGHT_SHARE = {"default": 1, "int8": 1 / 2, "int4": 1 / 4}
"""Of a 16-bit checkpoint. Scales are not counted as weights, which errs against us."""


def start(options: Options) -> Iterator[Row]:
    def seconds_to_answer(mode: str) -> float:
        with servers.ours(options, mode, warm_up=False) as server:
            ask(server.url, ["Hello"], max_tokens=1)
            return time.perf_counter() - server.started_at

    for mode in options.modes:
        seconds_to_answer(mode)  # It fills the caches of weights and kernels.
        seconds = [seconds_to_answer(mode) for _ in range(options.rounds)]
        name = f"{options.model_name}, {mode}: seconds from a second start to the first answer"
        yield Row(name, statistics.median(seconds), at_most=10, details={"seconds": seconds})


def idle(options: Options) -> Iterator[Row]:
    checkpoint_mb = sum(f.stat().st_size for f in store.resolve(options.model).files.path.glob("*.safetensors")) / 1e6
    for mode in options.modes:
        with servers.ours(options, mode) as server:
            time.sleep(1)  # Threads may spin briefly after the warm-up.
            before = cpu_seconds(server)
            time.sleep(IDLE_S)
            cpu_percent = 100 * (cpu_seconds(server) - before) / IDLE_S
            pss = sum(process.memory_full_info().pss for process in server.processes()) / 1e6
        weights = checkpoint_mb * WEIGHT_SHARE[mode]
        name = f"{options.model_name}, {mode}, idle"
        figures = {"PSS": pss, "weights": weights}
        yield Row(f"{name}: MB of PSS beyond the weights", pss - weights, at_most=600, figures=figures)
        yield Row(f"{name}: % of one core", cpu_percent, at_most=1)


def cpu_seconds(server: servers.Server) -> float:
    return sum(times.user + times.system for times in (process.cpu_times() for process in server.processes()))


def turns(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        history: list[str] = []
        usages = []
        with servers.ours(options, mode) as server:
            for question in QUESTIONS:
                reply = ask(server.url, [*history, question], options.num_tokens(48))
                history += [question, reply.text]
                usages.append(reply.usage)
        recomputed = [
            before["total_tokens"] - now["prompt_tokens_details"]["cached_tokens"]
            for before, now in itertools.pairwise(usages)
        ]
        name = f"{mode}, ten-turn chat: most old tokens that a turn computed again"
        yield Row(name, max(recomputed), at_most=BLOCK_SIZE, details={"recomputed": recomputed, "usage": usages})


def gap(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        with servers.ours(options, mode) as server:
            gaps = [longest_gap(server, f"{options.seed} gap {n}") for n in range(options.rounds)]
        name = f"{mode}: a stream's longest wait in seconds while a 1,800-word prompt is read"
        yield Row(name, max(gaps), at_most=0.5, details={"seconds": gaps})


def longest_gap(server: servers.Server, seed: str) -> float:
    return longest_wait(server, lambda: server.lap(race.LOADS["long"]._replace(requests=1), seed))[0]


def longest_wait(server: servers.Server, disturb: Callable[[], T]) -> tuple[float, T]:
    """A running stream's longest wait for a token while `disturb` runs, and what that returned."""
    body = {"model": race.served_model(server.url), "prompt": "Once upon a time", "max_tokens": 2000}
    stream = race.events(f"{server.url}/v1/completions", {**body, **race.SAMPLING, "ignore_eos": True})
    next(stream)
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as pool:
        disturbing = pool.submit(disturb)
        for _ in stream:
            times.append(time.perf_counter())
            if disturbing.done():
                return max(later - earlier for earlier, later in itertools.pairwise(times)), disturbing.result()
    raise SystemExit("The stream ended before the request beside it had been answered.")
