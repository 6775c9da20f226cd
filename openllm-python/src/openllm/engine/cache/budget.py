"""How large the KV cache may grow, and the context that fits it."""

import logging

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.windows import Windows, blocks_for, blocks_needed
from openllm.machine.memory import available_memory
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

_HOST_SHARE = 0.5
_MAX_IDLE_BYTES = 512 * 2**20
_MIN_IDLE_TOKENS = 8192
_RESIDENT_TOKENS = 16384


def plan_pool(
    config: EngineConfig,
    block_bytes: int,
    max_tokens: int,
    *,
    num_weight_bytes: int = 0,
    gpu_bytes: int | None = None,
    state_bytes: int = 0,
    windows: Windows = (None,),
) -> BlockPool:
    """Size the pool for sequences of up to `max_tokens`, each of which also has `state_bytes` of recurrent state.

    `gpu_bytes` is the room on the GPU, if the cache is there.
    """
    block_bytes = max(block_bytes, 1)
    max_idle = max(_MAX_IDLE_BYTES // block_bytes, len(windows) * blocks_for(_MIN_IDLE_TOKENS))
    max_cached = max_idle if config.kv_cache_size is None and gpu_bytes is None else None
    budget, all_states = _budget(config, num_weight_bytes, gpu_bytes), config.max_num_seqs * state_bytes
    if budget < (least := all_states + 2 * len(windows) * block_bytes):
        raise ModelLoadError(
            f"The KV cache has {max(budget, 0)} bytes and needs at least {least}: "
            "raise kv_cache_size or gpu_memory_utilization, or free some memory."
        )
    num_usable = config.max_num_seqs * blocks_needed(windows, blocks_for(max_tokens)) + max_idle
    return BlockPool(min((budget - all_states) // block_bytes, num_usable), max_cached, windows)


def num_states(config: EngineConfig, state_bytes: int, num_weight_bytes: int = 0) -> int:
    """How many sequences may run at once, if their recurrent states are to leave half of the budget to the blocks."""
    room = _budget(config, num_weight_bytes, None) // 2
    return min(config.max_num_seqs, max(1, room // state_bytes)) if state_bytes else config.max_num_seqs


def _budget(config: EngineConfig, num_weight_bytes: int, gpu_bytes: int | None) -> int:
    if config.kv_cache_size is not None:
        return int(config.kv_cache_size)
    if gpu_bytes is not None:
        return gpu_bytes
    # Mapped weights count as available, since the system could drop them. It would then read them for every token.
    available = available_memory()
    return int(max(available - num_weight_bytes, available / 4) * _HOST_SHARE)


def num_resident_blocks(
    config: EngineConfig, block_bytes: int, max_tokens: int, num_weight_bytes: int = 0, state_bytes: int = 0
) -> int:
    """For a cache that takes all of its memory at the start, and so is smaller by default."""
    pool = plan_pool(config, block_bytes, max_tokens, num_weight_bytes=num_weight_bytes, state_bytes=state_bytes)
    if config.kv_cache_size is not None:
        return pool.num_blocks
    num_tokens = max(_RESIDENT_TOKENS, config.max_model_len or 0)
    return min(pool.num_blocks, blocks_for(num_tokens), config.max_num_seqs * blocks_for(max_tokens))


def fit_context(full_length: int, num_cache_tokens: int) -> int:
    if num_cache_tokens < full_length:
        message = "The context is %d tokens and not %d, as the KV cache holds no more. For more, raise kv_cache_size."
        logger.warning(message, num_cache_tokens, full_length)
    return min(full_length, num_cache_tokens)
