"""The flax and tf backends beside pt, over HTTP."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tools.bench import servers
from tools.bench.laps import lead, run_rounds
from tools.bench.options import Options
from tools.bench.report import Row

BACKENDS = ("flax", "tf")


def keras(options: Options) -> Iterator[Row]:
    # The servers stop before the pool, which then waits for no request.
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        contenders = {
            name: stack.enter_context(servers.ours(options, "default", "--backend", name, warm_up=False)).lap
            for name in ("pt", *BACKENDS)
        }
        for load in options.loads:
            # Untimed and side by side: this compiles most of the shapes that the load needs.
            for warm_up in [pool.submit(lap, options.load(load), "warm-up") for lap in contenders.values()]:
                warm_up.result()
            rounds = run_rounds(contenders, load, options)
            for backend in BACKENDS:
                yield lead(f"{backend}, {load}: share of pt's speed", rounds, backend, ["pt"])
