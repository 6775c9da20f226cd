"""The flax and tf backends beside pt, over HTTP. The loads are shortened, and the run ends within four minutes."""

import contextlib
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from tools.bench import servers
from tools.bench.laps import Contender, Round, lead, run_round
from tools.bench.options import Options
from tools.bench.report import Row
from tools.race import Load

BACKENDS = ("flax", "tf")
MAX_NEW_TOKENS = 32
LAST_ROUND_ENDS_S = 190
GIVE_UP_S = 215


def keras(options: Options) -> Iterator[Row]:
    began = time.monotonic()
    # The laps run in other threads, so that giving up stops the servers first and waits for no request.
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        signal.signal(signal.SIGALRM, lambda *_: sys.exit(f"The benchmark gave up after {GIVE_UP_S} s."))
        signal.alarm(GIVE_UP_S)
        stack.callback(signal.alarm, 0)
        contenders: dict[str, Contender] = {
            name: stack.enter_context(servers.ours(options, "default", "--backend", name, warm_up=False)).lap
            for name in ("pt", *BACKENDS)
        }
        for name in options.loads:
            usual = options.load(name)
            load = usual._replace(
                requests=min(usual.requests, usual.users), new_tokens=min(usual.new_tokens, MAX_NEW_TOKENS)
            )
            # Untimed and side by side: this compiles the shapes that the load needs.
            for warm_up in [pool.submit(contender, load, "warm-up") for contender in contenders.values()]:
                warm_up.result()
            rounds = pool.submit(_rounds_until, began + LAST_ROUND_ENDS_S, contenders, load, options).result()
            for backend in BACKENDS:
                label = f"{backend}, {name} ({load.requests} x {load.new_tokens} tokens): share of pt's speed"
                yield lead(label, rounds, backend, ["pt"])


def _rounds_until(deadline: float, contenders: Mapping[str, Contender], load: Load, options: Options) -> list[Round]:
    """At least one, and more for as long as another would end in time."""
    rounds = []
    for number in range(options.rounds):
        began = time.monotonic()
        rounds.append(run_round(contenders, load, f"{options.seed} {load.users} {number}"))
        if 2 * time.monotonic() - began > deadline:
            break
    return rounds
