"""Start a server with a small KV cache, keep it under mixed traffic, and fail unless it stays right and level."""

import argparse
import contextlib
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from openllm import store
from openllm.store import layout
from openllm_core.conversion import ByteSize, structure
from tools.bench import servers
from tools.bench.__main__ import positive
from tools.bench.costs import save_random_loras
from tools.bench.options import SMALL_MODEL
from tools.bench.report import Row, print_table
from tools.soak.crashes import kill_in_a_write
from tools.soak.traffic import Caller, WrongAnswerError, make_cases

HANG_S = 300
"""A request that takes longer has hung. It also bounds the wait for the last ones."""
SAMPLE_S = 2
DRAIN_S = 10
MAX_GROWTH_MB = 10
NUM_KILLS = 4


class Outcome(NamedTuple):
    kind: str
    verdict: str
    seconds: float


def call_until(caller: Caller, end: float) -> list[Outcome]:
    outcomes = []
    while (start := time.monotonic()) < end:
        request, verdict = caller.pick(), "right"
        try:
            request()
        except (httpx.HTTPError, WrongAnswerError, KeyError, ValueError) as error:
            verdict = "lost" if isinstance(error, httpx.HTTPError) else "wrong"
            print(f"{request.__name__}: {error!r}", file=sys.stderr, flush=True)
        seconds = time.monotonic() - start
        outcomes.append(Outcome(request.__name__, "hung" if seconds >= HANG_S else verdict, seconds))
    return outcomes


def soak(server: servers.Server, callers: Sequence[Caller], seconds: float) -> Iterator[Row]:
    workers = psutil.Process(server.process.pid).children()
    with ThreadPoolExecutor(len(callers)) as pool:
        list(pool.map(Caller.warm_up, callers))
        end, megabytes = time.monotonic() + seconds, []
        running = [pool.submit(call_until, caller, end) for caller in callers]
        while wait(running, timeout=SAMPLE_S).not_done:
            megabytes.append(own_megabytes(server))
            if time.monotonic() > end + HANG_S:  # Keep-alive comments would hold a hung stream open for ever.
                server.process.kill()
                raise SystemExit(f"A request has hung for over {HANG_S} s.")
    yield from judge_replies([outcome for future in running for outcome in future.result()])
    yield judge_memory(megabytes)
    yield Row("Workers replaced", sum(not worker.is_running() for worker in workers), at_most=0)
    yield from judge_metrics(callers[0].http)


def own_megabytes(server: servers.Server) -> float:
    """Without mapped files, whose share changes with what else runs. What forked processes share counts once."""
    kibibytes = 0
    for process in server.processes():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # Constraints' processes come and go.
            totals = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kibibytes += sum(map(int, re.findall(r"Pss_Anon: +(\d+)", totals)))
    return kibibytes * 1024 / 1e6


def judge_replies(outcomes: Sequence[Outcome]) -> Iterator[Row]:
    kinds = Counter(outcome.kind.replace("_", " ") for outcome in outcomes)
    yield Row("Requests", len(outcomes), at_least=1, figures=dict(sorted(kinds.items())))
    for verdict in ("lost", "hung", "wrong"):
        yield Row(f"Requests {verdict}", sum(outcome.verdict == verdict for outcome in outcomes), at_most=0)
    seconds = [outcome.seconds for outcome in outcomes]
    yield Row("Seconds for the slowest request", max(seconds), figures={"median": statistics.median(seconds)})


def judge_memory(megabytes: Sequence[float]) -> Row:
    """The first quarter of the run is the warm-up."""
    size = max(1, len(megabytes) // 4)
    quarters = [statistics.median(megabytes[number * size :][:size] or megabytes) for number in range(4)]
    figures = {f"quarter {number}": median for number, median in enumerate(quarters, 1)} | {"peak": max(megabytes)}
    return Row("MB gained after the warm-up", quarters[3] - quarters[1], at_most=MAX_GROWTH_MB, figures=figures)


def judge_metrics(http: httpx.Client) -> Iterator[Row]:
    def total(name: str) -> float:
        return sum(sample.value for sample in samples if sample.name == f"openllm_{name}")

    deadline = time.monotonic() + DRAIN_S  # The last hang-ups are a step or two behind.
    while (samples := scrape(http)) and total("kv_blocks_used") and time.monotonic() < deadline:
        time.sleep(0.2)
    failed = sum(s.value for s in samples if s.name == "openllm_requests_total" and int(s.labels["status"]) >= 500)
    yield Row("Replies with a 5xx status", failed, at_most=0)
    yield Row("Preemptions", total("preemptions_total"), at_least=1)
    yield Row("Blocks held at the end", total("kv_blocks_used"), at_most=0, figures={"budget": total("kv_blocks")})
    yield Row("Sequences left at the end", total("requests_running") + total("requests_waiting"), at_most=0)
    figures = {"read": total("prompt_tokens_total"), "of those cached": total("cached_prompt_tokens_total")}
    yield Row("Tokens made", total("completion_tokens_total"), figures=figures)


def scrape(http: httpx.Client) -> list[Sample]:
    families = text_string_to_metric_families(http.get("/metrics").raise_for_status().text)
    return [sample for family in families for sample in family.samples]


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m tools.soak", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default=SMALL_MODEL, help="one that the fused runner takes")
    parser.add_argument("--seconds", type=positive, default=600, help="how long new requests are sent")
    parser.add_argument("--clients", type=positive, default=64, help="each sends one request at a time")
    parser.add_argument("--cases", type=positive, default=96, help="requests that are first answered alone")
    parser.add_argument("--kv-cache-size", default="32MiB", help="small enough to force preemption")
    parser.add_argument("--quantize", help="as for the server")
    parser.add_argument("--disk-cache-size", help="with it, servers are first killed while they write that cache")
    parser.add_argument("--seed", default="soak", help="picks the traffic")
    return parser.parse_args()


@contextlib.contextmanager
def served(command: Sequence[str], home: Path) -> Iterator[tuple[servers.Server, httpx.Client]]:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=None)
    with (
        servers.serve(command, "/readyz", {"BENTOML_HOME": str(home)}) as server,
        httpx.Client(base_url=server.url, timeout=HANG_S, limits=limits, trust_env=False) as http,
    ):
        yield server, http


def main() -> int:
    args, rows = read_arguments(), []
    with tempfile.TemporaryDirectory() as folder:
        adapters, home = save_random_loras(args.model, Path(folder)), Path(folder, "home")
        command = [sys.executable, "-m", "openllm", "start", str(store.resolve(args.model).path)]
        command += ["--kv-cache-size", args.kv_cache_size, *(f"--adapter-id={path}" for path in adapters)]
        command += ["--quantize", args.quantize] if args.quantize else []
        with served(command, home) as (_, http):
            cases = make_cases(http, random.Random(args.seed), [path.name for path in adapters], args.cases)
        if args.disk_cache_size:
            command += ["--disk-cache-size", args.disk_cache_size]
            num_torn = 0
            for number in range(NUM_KILLS):
                with served(command, home) as (server, http):
                    num_torn += kill_in_a_write(server, http, cases[number::NUM_KILLS], home)
            rows.append(Row("Servers killed in the middle of a write", num_torn, at_least=1))
        with served(command, home) as (server, http):
            print(f"Sending for {args.seconds} s", file=sys.stderr, flush=True)
            callers = [Caller(http, random.Random(f"{args.seed} {number}"), cases) for number in range(args.clients)]
            rows += soak(server, callers, args.seconds)
        if args.disk_cache_size:
            share = sum(map(layout.size_of, home.rglob("prefixes-v*/"))) / structure(args.disk_cache_size, ByteSize)
            rows.append(Row("Share of the disk cache's limit in use", share, at_most=1))
    print_table(rows)
    return any(row.is_missed for row in rows)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Unwinding stops the server.
    sys.exit(main())
