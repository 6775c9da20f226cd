"""Input past the server's caps: how soon it is refused, and what that costs a stream beside it."""

import io
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import httpx

from tools import race
from tools.bench import servers
from tools.bench.operation import longest_wait
from tools.bench.options import Options
from tools.bench.report import Row

PATH = "/v1/completions"


class Refusal(NamedTuple):
    seconds: float
    longest_wait: float
    megabytes: float


def oversized_bodies() -> dict[str, bytes]:
    schema = {"properties": {f"field {number}": {"type": "string"} for number in range(50_000)}}
    fields: dict[str, race.Json] = {
        "a 200 MB body": {"prompt": "word " * 40_000_000},
        "n of a million": {"n": 10**6},
        "a schema of 50,000 fields": {"structured_outputs": {"json": schema}},
        "a 5 MB prompt": {"prompt": "word " * 1_000_000},
        "a 250 kB prompt, which is tokenized first": {"prompt": "word " * 50_000},
        "two million token ids": {"prompt": [1] * 2_000_000},
    }
    bodies = {name: json.dumps({"prompt": "a"} | body).encode() for name, body in fields.items()}
    return bodies | {"JSON nested 10,000 deep": b"[" * 10_000 + b"]" * 10_000}


def refusals(options: Options) -> Iterator[Row]:
    bodies = oversized_bodies()
    for mode in options.modes:
        with servers.ours(options, mode) as server, httpx.Client(base_url=server.url, trust_env=False) as http:
            for name, body in bodies.items():
                rounds = [beside_a_stream(server, http, body) for _ in range(options.rounds)]
                worst = Refusal(*map(max, zip(*rounds, strict=True)))
                figures = {"a stream's longest wait": worst.longest_wait, "MB at the peak": worst.megabytes}
                yield Row(f"{mode}: seconds to refuse {name}", worst.seconds, at_most=1, figures=figures)


def beside_a_stream(server: servers.Server, http: httpx.Client, body: bytes) -> Refusal:
    def refuse() -> tuple[float, float]:
        before, start = peak_megabytes(server, since_now=True), time.perf_counter()
        # As a file: of plain bytes, httpx copies all that is left after each write.
        if not (reply := http.post(PATH, content=io.BytesIO(body))).is_client_error:
            raise SystemExit(f"The server answered {reply.status_code}, which is no refusal.")
        return time.perf_counter() - start, before

    wait, (seconds, before) = longest_wait(server, refuse)
    return Refusal(seconds, wait, peak_megabytes(server) - before)


def peak_megabytes(server: servers.Server, *, since_now: bool = False) -> float:
    """Linux's own high-water mark, since a peak between two samples would be missed."""
    total = 0
    for process in server.processes():
        if since_now:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        total += int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
    return total * 1024 / 1e6
