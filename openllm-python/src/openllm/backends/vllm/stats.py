"""Turns what vLLM reports after each step into `BackendStats`."""

from collections.abc import Callable

import attrs
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats

from openllm_core.backend import BackendStats


class StatsRecorder:
    def __init__(self, on_step: Callable[[], None]) -> None:
        self.stats = BackendStats()
        self._on_step = on_step

    def new_logger(self, vllm_config: VllmConfig, engine_index: int) -> StatLoggerBase:
        """vLLM calls this once its KV cache is allocated."""
        self.stats = BackendStats(num_blocks=vllm_config.cache_config.num_gpu_blocks or 0)
        return _Logger(self)

    def record(self, scheduler: SchedulerStats | None, iteration: IterationStats | None) -> None:
        stats = self.stats
        if scheduler is not None:
            num_used = round(scheduler.kv_cache_usage * stats.num_blocks)
            stats = attrs.evolve(stats, num_running=scheduler.num_running_reqs, num_used_blocks=num_used)
            if drafts := scheduler.spec_decoding_stats:
                stats = attrs.evolve(
                    stats,
                    num_draft_tokens=stats.num_draft_tokens + drafts.num_draft_tokens,
                    num_accepted_draft_tokens=stats.num_accepted_draft_tokens + drafts.num_accepted_tokens,
                )
        # vLLM 0.32 counts them in the one report, and 0.35 in the other.
        if num_preempted := sum(getattr(report, "num_preempted_reqs", 0) for report in (iteration, scheduler)):
            stats = attrs.evolve(stats, num_preemptions=stats.num_preemptions + num_preempted)
        self.stats = stats
        self._on_step()


class _Logger(StatLoggerBase):  # type: ignore[misc, unused-ignore]  # It is Any where vLLM is not installed.
    def __init__(self, recorder: StatsRecorder) -> None:
        self._recorder = recorder

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        self._recorder.record(scheduler_stats, iteration_stats)

    def log_engine_initialized(self) -> None:
        """The backend says so itself."""
