"""Prometheus metrics. Workers write theirs to files in PROMETHEUS_MULTIPROC_DIR, and whichever is scraped sums them."""

import asyncio
import os
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from openllm_core.backend import BackendStats
from openllm_core.schemas import Usage

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SAMPLE_SECONDS = 0.5

_REGISTRY = CollectorRegistry()
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


def _counter(name: str, description: str, *labels: str) -> Counter:
    return Counter(f"openllm_{name}", description, labels, registry=_REGISTRY)


def _gauge(name: str, description: str) -> Gauge:
    return Gauge(f"openllm_{name}", description, registry=_REGISTRY, multiprocess_mode="livesum")


def _histogram(name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"openllm_{name}", description, labels, registry=_REGISTRY, buckets=buckets)


REQUESTS = _counter("requests", "Requests that have ended.", "route", "status")
ERRORS = _counter("errors", "Requests that were refused, failed or were given up.", "code")
DURATION = _histogram("request_duration_seconds", "From a request's arrival to its end.", _SECONDS, "route")
FIRST_TOKEN = _histogram("time_to_first_token_seconds", "From a request's arrival to its first token.", _SECONDS)
PER_TOKEN = _histogram("time_per_output_token_seconds", "A request's mean time between tokens.", _TOKEN_SECONDS)
PROMPT_TOKENS = _counter("prompt_tokens", "Tokens read.")
CACHED_TOKENS = _counter("cached_prompt_tokens", "Tokens read that were found in the prefix cache.")
COMPLETION_TOKENS = _counter("completion_tokens", "Tokens made.")
WORKERS = _gauge("workers", "Workers whose model is healthy.")
RUNNING = _gauge("requests_running", "Sequences in the batch.")
WAITING = _gauge("requests_waiting", "Sequences in the queue.")
BLOCKS = _gauge("kv_blocks", "Blocks that the KV cache may hold.")
USED_BLOCKS = _gauge("kv_blocks_used", "Blocks that requests hold.")
PREEMPTIONS = _counter("preemptions", "Sequences that gave up their blocks, to be computed again.")
DRAFT_TOKENS = _counter("draft_tokens", "Tokens guessed by prompt lookup or a draft model.")
ACCEPTED_TOKENS = _counter("accepted_draft_tokens", "Guessed tokens that were right.")


def count_request(route: str, status: int, seconds: float) -> None:
    REQUESTS.labels(route, status).inc()
    DURATION.labels(route).observe(seconds)


def count_tokens(usage: Usage) -> None:
    PROMPT_TOKENS.inc(usage.prompt_tokens)
    CACHED_TOKENS.inc(usage.cached_tokens)
    COMPLETION_TOKENS.inc(usage.completion_tokens)


def render() -> bytes:
    return generate_latest(all_workers())


def all_workers() -> CollectorRegistry:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return _REGISTRY
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return registry


class EngineSampler:
    """Copies an engine's statistics to the metrics, often while it works and never while it rests."""

    def __init__(self, stats: Callable[[], BackendStats]) -> None:
        self._stats = stats
        self._last = BackendStats()
        self._timer: asyncio.TimerHandle | None = None
        self.sample()

    def sample(self) -> BackendStats:
        last, now = self._last, self._stats()
        self._last = now
        WORKERS.set(now.healthy)
        RUNNING.set(now.num_running)
        WAITING.set(now.num_waiting)
        BLOCKS.set(now.num_blocks)
        USED_BLOCKS.set(now.num_used_blocks)
        PREEMPTIONS.inc(max(0, now.num_preemptions - last.num_preemptions))
        DRAFT_TOKENS.inc(max(0, now.num_draft_tokens - last.num_draft_tokens))
        ACCEPTED_TOKENS.inc(max(0, now.num_accepted_draft_tokens - last.num_accepted_draft_tokens))
        return now

    def wake(self) -> None:
        """Keep sampling until the engine is idle, for the sake of scrapes that another worker answers."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SAMPLE_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        stats = self.sample()
        if stats.num_running or stats.num_waiting or stats.num_used_blocks:
            self.wake()
