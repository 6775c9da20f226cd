#!/usr/bin/env python3
"""Race OpenAI-compatible servers on loopback over the same requests. Standard library only.

    race.py ours=http://127.0.0.1:3000 llama=http://127.0.0.1:8080 [--loads solo,crowd] [--rounds 3]

The servers take turns within each round, so a drifting machine slows them alike. Every round has
prompts of its own, so only `rag` can gain from a prefix cache. Requests are sampled, not greedy: a
small model loops under greedy decoding, which flatters speculation. Token counts are the server's
own `usage`, and a reply that stops short of `max_tokens` fails the race.
"""

import argparse
import itertools
import json
import random
import statistics
import time
import urllib.parse
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple

Json = dict[str, Any]

WORDS = [word for name in sorted(topics) for word in topics[name].split() if word.isalpha()]
SAMPLING: Json = {"temperature": 0.8, "top_p": 0.95, "top_k": 40}


class Lap(NamedTuple):
    tokens_per_s: float
    first_token_s: float
    """The median wait for the first token; NaN where replies are not streamed."""


class Load(NamedTuple):
    users: int
    requests: int
    shared_words: int
    own_words: int
    new_tokens: int


LOADS = {
    "solo": Load(users=1, requests=3, shared_words=0, own_words=48, new_tokens=128),
    "crowd": Load(users=16, requests=32, shared_words=0, own_words=96, new_tokens=64),
    "rag": Load(users=8, requests=16, shared_words=900, own_words=24, new_tokens=32),
    "long": Load(users=1, requests=2, shared_words=0, own_words=1800, new_tokens=16),
}
WARM_UP = Load(users=2, requests=2, shared_words=0, own_words=32, new_tokens=8)


def passage(rng: random.Random, words: int) -> str:
    start = rng.randrange(len(WORDS) - words)
    return " ".join([str(rng.randrange(10**6)), *WORDS[start : start + words]]) if words else ""


def prompts_of(load: Load, seed: str) -> list[str]:
    rng = random.Random(seed)
    shared = passage(rng, load.shared_words)
    return [f"{shared} {passage(rng, load.own_words)}".strip() for _ in range(load.requests)]


def served_model(url: str) -> str:
    with urllib.request.urlopen(f"{url}/v1/models", timeout=30) as reply:
        return str(json.load(reply)["data"][0]["id"])


def events(url: str, body: Json) -> Iterator[Json]:
    """Stream a request. The last event holds the usage."""
    body = {**body, "stream": True, "stream_options": {"include_usage": True}}
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=300) as reply:
        for line in reply:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield json.loads(line[5:])


def first_token_seconds(url: str, body: Json) -> float:
    start, first = time.perf_counter(), None
    last: Json = {}
    for last in events(f"{url}/v1/completions", body):
        if first is None and any(choice.get("text") for choice in last.get("choices", [])):
            first = time.perf_counter() - start
    made = (last.get("usage") or {}).get("completion_tokens")
    if made != body["max_tokens"] or first is None:
        raise SystemExit(f"{url} made {made} tokens of {body['max_tokens']}; last event: {str(last)[:200]}")
    return first


def run(url: str, load: Load, seed: str, variants: Sequence[Json] = ({},)) -> Lap:
    """Send one load. Its requests take turns to add the fields of each variant, such as an adapter's name."""
    common = {"model": served_model(url), "max_tokens": load.new_tokens, "ignore_eos": True, **SAMPLING}
    bodies = [
        {**common, "prompt": prompt, **variant}
        for prompt, variant in zip(prompts_of(load, seed), itertools.cycle(variants))
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(load.users) as pool:
        firsts = list(pool.map(lambda body: first_token_seconds(url, body), bodies))
    return Lap(load.requests * load.new_tokens / (time.perf_counter() - start), statistics.median(firsts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--loads", default=",".join(LOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", default=str(time.time_ns()))
    args = parser.parse_args()
    servers = dict(server.split("=", 1) for server in args.servers)
    for url in servers.values():
        if urllib.parse.urlsplit(url).hostname not in {"127.0.0.1", "localhost", "::1"}:
            parser.error(f"{url} is not on loopback")
        run(url, WARM_UP, f"{args.seed} warm-up")
    for name in args.loads.split(","):
        rounds = [
            {server: run(url, LOADS[name], f"{args.seed} {name} {n}") for server, url in servers.items()}
            for n in range(args.rounds)
        ]
        first = next(iter(servers))
        for server in servers:
            row = {
                "load": name,
                "server": server,
                "tokens_per_s": round(statistics.median(r[server].tokens_per_s for r in rounds), 1),
                "first_token_ms": round(1000 * statistics.median(r[server].first_token_s for r in rounds)),
                "lead_of_first": round(
                    statistics.median(r[first].tokens_per_s / r[server].tokens_per_s for r in rounds), 2
                ),
            }
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
