"""Prometheus metrics. Workers write theirs to files in PROMETHEUS_MULTIPROC_DIR, and whichever is scraped sums them."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator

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
    return Counter(f"openllm_{name}", description, (*labels, "model"), registry=_REGISTRY)


def _gauge(name: str, description: str, labels: tuple[str, ...] = ("model",)) -> Gauge:
    return Gauge(f"openllm_{name}", description, labels, registry=_REGISTRY, multiprocess_mode="livesum")


def _histogram(name: str, description: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    return Histogram(f"openllm_{name}", description, (*labels, "model"), registry=_REGISTRY, buckets=buckets)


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
BUDGET = _gauge("memory_budget_bytes", "What the loaded models may take together.", labels=())
MEMORY = _gauge("model_memory_bytes", "A loaded model's share of the budget.")
LOADS = _counter("model_loads", "Times that a model was loaded.")
LOAD_FAILURES = _counter("model_load_failures", "Times that a model did not load.")
AWAITING = _gauge("requests_awaiting_model", "Requests that wait for room for their model, or for it to load.")
MODEL_WAIT = _histogram("model_wait_seconds", "How long a request waited for its model.", _SECONDS)


def count_request(route: str, status: int, seconds: float, model: str) -> None:
    REQUESTS.labels(route, status, model).inc()
    DURATION.labels(route, model).observe(seconds)


@contextlib.contextmanager
def waiting_for(model: str) -> Iterator[None]:
    start = time.monotonic()
    with AWAITING.labels(model).track_inprogress():
        yield
    MODEL_WAIT.labels(model).observe(time.monotonic() - start)


def render() -> bytes:
    return generate_latest(all_workers())


def all_workers() -> CollectorRegistry:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return _REGISTRY
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return registry


class ModelMetrics:
    """Those of one loaded model. Its engine's statistics are copied often while it works, and never while it rests."""

    def __init__(self, model: str, stats: Callable[[], BackendStats], memory: int) -> None:
        self._model = model
        self._stats = stats
        self._memory = memory
        self._last = BackendStats()
        self._timer: asyncio.TimerHandle | None = None
        self.first_token, self.per_token = FIRST_TOKEN.labels(model), PER_TOKEN.labels(model)
        LOADS.labels(model).inc()
        # A series that appears only with its first event hides that event from `rate`.
        LOAD_FAILURES.labels(model)
        self.count_tokens(Usage())
        self.sample()

    def count_tokens(self, usage: Usage) -> None:
        PROMPT_TOKENS.labels(self._model).inc(usage.prompt_tokens)
        CACHED_TOKENS.labels(self._model).inc(usage.cached_tokens)
        COMPLETION_TOKENS.labels(self._model).inc(usage.completion_tokens)

    def sample(self) -> BackendStats:
        last, now = self._last, self._stats()
        self._last = now
        self._set_gauges(now, self._memory)
        PREEMPTIONS.labels(self._model).inc(max(0, now.num_preemptions - last.num_preemptions))
        DRAFT_TOKENS.labels(self._model).inc(max(0, now.num_draft_tokens - last.num_draft_tokens))
        ACCEPTED_TOKENS.labels(self._model).inc(max(0, now.num_accepted_draft_tokens - last.num_accepted_draft_tokens))
        return now

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self.sample()
        self._set_gauges(BackendStats(healthy=False), 0)

    def _set_gauges(self, stats: BackendStats, memory: int) -> None:
        WORKERS.labels(self._model).set(stats.healthy)
        RUNNING.labels(self._model).set(stats.num_running)
        WAITING.labels(self._model).set(stats.num_waiting)
        BLOCKS.labels(self._model).set(stats.num_blocks)
        USED_BLOCKS.labels(self._model).set(stats.num_used_blocks)
        MEMORY.labels(self._model).set(memory)

    def wake(self) -> None:
        """Keep sampling until the engine is idle, for the sake of scrapes that another worker answers."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(SAMPLE_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        stats = self.sample()
        if stats.num_running or stats.num_waiting or stats.num_used_blocks:
            self.wake()
