"""Several models in one server: how long one takes to load, and what two lose by being busy at once."""

import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx

from tools import race
from tools.bench import servers
from tools.bench.laps import lead, run_rounds
from tools.bench.options import Options, quantize_of
from tools.bench.report import Row

PAIR = ("first", "second")


def load(options: Options) -> Iterator[Row]:
    """A server's first load also reads the compiled kernels, so it is measured apart. Files are in the page cache."""
    for mode in options.modes:
        models = {"model": {"model_id": options.model_for(mode), "quantize": quantize_of(mode)}}
        with servers.catalog(models) as server:
            seconds_for(server, "load")  # It packs the weights.
        firsts, laters, reads = [], [], []
        for _ in range(options.rounds):
            with servers.catalog(models) as server:
                firsts.append(seconds_for(server, "load"))
                reads.append(seconds_to_read_weights(server))
                seconds_for(server, "unload")
                laters.append(seconds_for(server, "load"))
        for which, loads in (("first", firsts), ("later", laters)):
            figures = {"load": statistics.median(loads), "reading": statistics.median(reads)}
            name = f"{options.model_name}, {mode}: seconds of a {which} load beyond reading the file"
            yield Row(name, figures["load"] - figures["reading"], at_most=1, figures=figures)


def seconds_for(server: servers.Server, action: str) -> float:
    with httpx.Client(base_url=server.url, timeout=servers.START_TIMEOUT_S, trust_env=False) as http:
        start = time.perf_counter()
        reply = http.post(f"/v1/models/{action}", json={"model": "model"})
        seconds = time.perf_counter() - start
    if not reply.is_success:
        raise SystemExit(reply.text)
    return seconds


def seconds_to_read_weights(server: servers.Server) -> float:
    (path,) = {each.path for process in server.processes() for each in process.memory_maps() if ".packed" in each.path}
    buffer, start = bytearray(2**20), time.perf_counter()
    with Path(path).open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


def together(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        ids = (options.model_for(mode), options.draft_model)
        models = {name: {"model_id": id_, "quantize": quantize_of(mode)} for name, id_ in zip(PAIR, ids, strict=True)}
        with servers.catalog(models) as server:
            both(server, 1, race.WARM_UP, "warm-up")
            contenders = {"together": partial(both, server, 2), "in turn": partial(both, server, 1)}
            for name in options.loads:
                what = f"{name}: throughput kept by two busy models ({mode})"
                yield lead(what, run_rounds(contenders, name, options), "together", ["in turn"], at_least=0.85)


def both(server: servers.Server, num_at_once: int, load: race.Load, seed: str) -> race.Lap:
    """Each model gets the load. The prompts differ with `num_at_once`, or the second lap would find them cached."""
    start = time.perf_counter()
    with ThreadPoolExecutor(num_at_once) as pool:
        laps = list(pool.map(lambda name: race.run(server.url, load, f"{seed} {num_at_once}", [{"model": name}]), PAIR))
    num_tokens = len(PAIR) * load.requests * load.new_tokens
    return race.Lap(num_tokens / (time.perf_counter() - start), max(lap.first_token_s for lap in laps))
