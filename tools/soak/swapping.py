"""Keep `openllm serve` under random requests for four models, of which two fit, and fail unless it stays right.

Each reply must be the one that `openllm start` gives for that model alone. See docs/internals/soak.md.
"""

import argparse
import contextlib
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil

from openllm import store
from openllm.llm.footprint import estimate_footprint
from openllm.server.catalog.sizing import plan_share
from openllm_core import EngineConfig
from tools.bench import servers
from tools.bench.__main__ import positive
from tools.bench.options import SMALL_MODEL
from tools.bench.report import Row, print_table
from tools.soak.__main__ import HANG_S, call_until, judge_replies, scrape, served
from tools.soak.traffic import Caller, Case, make_cases

NAMES = ("north", "east", "south", "west")
NUM_THAT_FIT = 2
SAMPLE_S = 0.05
NOISE = 0.02
SETTLE_S = 3
MOST_KEPT = 0.2
"""Of one model's share, what a server may still hold once all have left: compiled code, and threads' stacks."""


def save_variants(model_id: str, folder: Path) -> None:
    """Copies of one size, each with its own noise on the weights."""
    import torch
    from safetensors.torch import load_file, save_file

    source = store.resolve(model_id).path
    for seed, name in enumerate(NAMES):
        torch.manual_seed(seed)
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors"))
        for file in source.glob("*.safetensors"):
            tensors = {key: each * (1 + NOISE * torch.randn_like(each)) for key, each in load_file(file).items()}
            save_file(tensors, folder / name / file.name, {"format": "pt"})


def answers_alone(folder: Path, flags: Sequence[str], args: argparse.Namespace) -> list[Case]:
    cases = []
    for name in NAMES:
        command = [sys.executable, "-m", "openllm", "start", str(folder / name), "--served-model-name", name, *flags]
        with served(command, folder / "home") as (_, http):
            own = make_cases(http, random.Random(args.seed), [name], args.cases)
        cases += [Case(case.path, case.body | {"model": name}, case.text) for case in own]
    if len({case.text for case in cases}) < len(cases):
        raise SystemExit("Two models give one answer, so a mix-up would not show. Give another --seed.")
    return cases


def resident_bytes(server: servers.Server) -> int:
    """With the mapped weights. Of the processes that constraints fork, only what they do not share."""
    supervisor, worker, *others = server.processes()
    total = supervisor.memory_info().rss + worker.memory_info().rss
    for process in others:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return int(total)


def soak(server: servers.Server, cases: Sequence[Case], budget: int, args: argparse.Namespace) -> Iterator[Row]:
    waits: list[float] = []

    def note_wait(response: httpx.Response) -> None:
        """A stream's head is sent as soon as its model has taken the request."""
        if response.headers["content-type"].startswith("text/event-stream"):
            waits.append(time.monotonic() - response.request.extensions["sent"])

    hooks = {"request": [lambda request: request.extensions.update(sent=time.monotonic())], "response": [note_wait]}
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    worker, empty, sizes = server.processes()[1], resident_bytes(server), []
    with (
        httpx.Client(base_url=server.url, timeout=HANG_S, limits=limits, trust_env=False, event_hooks=hooks) as http,
        ThreadPoolExecutor(args.clients) as pool,
    ):
        end = time.monotonic() + args.seconds
        callers = [Caller(http, random.Random(f"{args.seed} {number}"), cases) for number in range(args.clients)]
        running = [pool.submit(call_until, caller, end) for caller in callers]
        while wait(running, timeout=SAMPLE_S).not_done:
            sizes.append(resident_bytes(server) - empty)
            if time.monotonic() > end + HANG_S:
                server.process.kill()
                raise SystemExit(f"A request has hung for over {HANG_S} s.")
        for name in NAMES:
            http.post("/v1/models/unload", json={"model": name}).raise_for_status()
        time.sleep(SETTLE_S)
        kept, samples = resident_bytes(server) - empty, scrape(http)
    yield from judge_replies([outcome for future in running for outcome in future.result()])
    figures = {"median": statistics.median(waits), "--max-wait": args.max_wait}
    yield Row("Seconds of the longest wait for a model", max(waits), figures=figures)
    megabytes = {"peak MB": max(sizes) / 1e6, "budget": budget / 1e6, "the empty server": empty / 1e6}
    yield Row("Share of the budget in use at the peak", max(sizes) / budget, at_most=1, figures=megabytes)
    yield Row("MB kept once all have left", kept / 1e6, at_most=round(MOST_KEPT * budget / NUM_THAT_FIT / 1e6))
    loads = {each.labels["model"]: each.value for each in samples if each.name == "openllm_model_loads_total"}
    yield Row("Loads", sum(loads.values()), at_least=len(NAMES) + 1, figures=loads)
    failed = [each for each in samples if each.name == "openllm_requests_total" and int(each.labels["status"]) >= 500]
    yield Row("Replies with a 5xx status", sum(each.value for each in failed), at_most=0)
    yield Row("Workers replaced", not worker.is_running(), at_most=0)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tools.soak.swapping",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    parser.add_argument("--model", default=SMALL_MODEL, help="the four are made from it; the fused runner must take it")
    parser.add_argument("--seconds", type=positive, default=300, help="how long new requests are sent")
    parser.add_argument("--clients", type=positive, default=32, help="each sends one request at a time")
    parser.add_argument("--cases", type=positive, default=12, help="requests that each model first answers alone")
    parser.add_argument("--kv-cache-size", default="64MiB", help="of each model")
    parser.add_argument("--quantize", help="as for the server")
    parser.add_argument("--max-wait", type=float, default=2.0, help="as for the server")
    parser.add_argument("--seed", default="soak", help="picks the traffic")
    return parser.parse_args()


def main() -> int:
    args = read_arguments()
    flags = ["--kv-cache-size", args.kv_cache_size, *(["--quantize", args.quantize] if args.quantize else [])]
    with tempfile.TemporaryDirectory() as name:
        save_variants(args.model, folder := Path(name))
        cases = answers_alone(folder, flags, args)
        engine = EngineConfig(kv_cache_size=args.kv_cache_size, quantize=args.quantize)
        # Not a byte to spare, so that a share that is estimated too low shows.
        budget = NUM_THAT_FIT * plan_share(estimate_footprint(folder / NAMES[0], engine), engine, sys.maxsize).memory
        flags += ["--memory-budget", str(budget), "--max-wait", str(args.max_wait)]
        models = {name: {"model_id": str(folder / name)} for name in NAMES}
        with servers.catalog(models, *flags, environment={"BENTOML_HOME": str(folder / "home")}) as server:
            print(f"Sending for {args.seconds} s", file=sys.stderr, flush=True)
            rows = list(soak(server, cases, budget, args))
    print_table(rows)
    return any(row.is_missed for row in rows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding stops the server.
    sys.exit(main())
