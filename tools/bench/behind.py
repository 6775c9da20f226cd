"""How long a one-token chat waits while the same server embeds large requests."""

import json
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from tools.bench import servers
from tools.bench.chat import ask
from tools.bench.options import EMBEDDER, Options, quantize_of
from tools.bench.report import Row

NUM_REQUESTS = 4
PASSAGE = "The ferry leaves at nine every morning, unless the river has frozen over. " * 15


def behind(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        ids = {"chat": options.model_for(mode), "vectors": EMBEDDER}
        models = {name: {"model_id": id_, "quantize": quantize_of(mode)} for name, id_ in ids.items()}
        for command in ("start", "serve"):
            with servers.ours(options, mode) if command == "start" else servers.catalog(models) as server:
                waits = _waits(server.url, options.num_requests(64))
            name = f"{mode}, {command}: a one-token chat's longest wait in seconds behind embeddings"
            yield Row(name, max(waits), at_most=1, details={"seconds": waits})


def _waits(url: str, num_passages: int) -> list[float]:
    _embed(url, 1)
    ask(url, ["Hello"], max_tokens=1)
    waits: list[float] = []
    with ThreadPoolExecutor(NUM_REQUESTS) as pool:
        requests = [pool.submit(_embed, url, num_passages) for _ in range(NUM_REQUESTS)]
        while not (waits and all(request.done() for request in requests)):
            time.sleep(0.2)
            waits.append(ask(url, [f"Say {len(waits)}."], max_tokens=1).seconds)
        for request in requests:
            request.result()
    return waits


def _embed(url: str, num_passages: int) -> None:
    body = json.dumps({"input": [PASSAGE] * num_passages}).encode()
    request = urllib.request.Request(f"{url}/v1/embeddings", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as reply:
        reply.read()
