"""What a first start costs: the memory of packing, beside that of serving, and the time of compiling."""

import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from openllm import store
from tools.bench import servers
from tools.bench.options import Options
from tools.bench.report import Row

KV_CACHE_BYTES = 333 * 2**20
"""An odd size, by which the cache is told from a process's other mappings."""


def memory(options: Options) -> Iterator[Row]:
    folder = str(store.resolve(options.model).files.path)
    for mode in options.modes:
        seconds_to_serve(options, mode, {})  # Compiling is not to count.
        with tempfile.TemporaryDirectory(dir=options.out) as home:
            flags, environment = [f"--kv-cache-size={KV_CACHE_BYTES}"], {"BENTOML_HOME": str(Path(home).absolute())}
            with servers.ours(options, mode, *flags, warm_up=False, environment=environment, model=folder) as server:
                peaks = {"packing": (peak_mb(server), cache_mb(server))}
                for load in options.loads:
                    server.lap(options.load(load), f"{options.seed} {load}")
                peaks["packing and serving"] = peak_mb(server), cache_mb(server)
            (packed,) = (file.stat().st_size / 1e6 for file in Path(home).rglob("*.packed"))
        for stage, (peak, cache) in peaks.items():
            name = f"{options.model_name}, {mode}, {stage}: peak MB beyond the packed file and the KV cache"
            figures = {"peak": peak, "packed": packed, "KV cache": cache}
            yield Row(name, peak - packed - cache, at_most=600, figures=figures)


def peak_mb(server: servers.Server) -> float:
    """The sum of the processes' own peaks. A library that they share counts twice, which errs against us."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in server.processes())
    return sum(int(size) for status in statuses for size in re.findall(r"VmHWM:\s*(\d+)", status)) * 1024 / 1e6


def cache_mb(server: servers.Server) -> float:
    """The resident part of the KV cache, or 0 if its mapping cannot be told."""
    maps = (each for process in server.processes() for each in process.memory_maps(grouped=False))
    fitting = [each.rss for each in maps if each.path == "[anon]" and 0.99 < each.size / KV_CACHE_BYTES <= 1]
    return min(fitting, default=0) / 1e6


def compiling(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        seconds_to_serve(options, mode, {})  # It packs the weights.
        with tempfile.TemporaryDirectory() as cache:
            first, second = (seconds_to_serve(options, mode, {"NUMBA_CACHE_DIR": cache}) for _ in range(2))
        name = f"{options.model_name}, {mode}: seconds that a first start compiles"
        yield Row(name, first - second, at_most=30, figures={"first start": first, "second start": second})


def seconds_to_serve(options: Options, mode: str, environment: dict[str, str]) -> float:
    """Until the first requests have been answered, since a kernel may be compiled at its first use."""
    with servers.ours(options, mode, environment=environment) as server:
        return time.perf_counter() - server.started_at
