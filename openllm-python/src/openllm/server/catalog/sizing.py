"""A model's share of the budget. Its KV cache is capped within that share, so the share is all that it can take."""

import bisect
from typing import NamedTuple

from openllm.llm.footprint import Footprint
from openllm_core.engine_config import EngineConfig

_CACHE_SHARE = 0.25
"""Of the budget, the most that a KV cache gets unasked. Else one long context would crowd other models out."""
_NUM_OTHERS, _OTHER_TOKENS = 4, 4096
"""The conversations that a cache has room for beside one whole context."""
_LEAST_TOKENS = 2048


class Share(NamedTuple):
    memory: int
    cache_bytes: int
    context_length: int


def plan_share(footprint: Footprint, engine: EngineConfig, budget: int, extra_bytes: int = 0) -> Share:
    """What else is loaded does not count, so a model has the same context each time. It may be over the budget."""
    fixed = footprint.weights + footprint.working + extra_bytes
    context = min(engine.max_model_len or footprint.context_length, footprint.context_length)
    least = footprint.cache_bytes(context if engine.max_model_len else min(context, _LEAST_TOKENS))
    ample = footprint.cache_bytes(context) + _NUM_OTHERS * footprint.cache_bytes(min(context, _OTHER_TOKENS))
    cache = engine.kv_cache_size or max(least, min(ample, int(budget * _CACHE_SHARE), budget - fixed))
    return Share(fixed + cache, cache, bisect.bisect(range(1, context + 1), cache, key=footprint.cache_bytes))
