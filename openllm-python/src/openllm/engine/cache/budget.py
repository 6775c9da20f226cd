"""How large the KV cache may grow, and the context that fits it."""

import logging

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.needs import blocks_for, blocks_needed
from openllm.machine.memory import available_memory
from openllm.runners.step import CacheNeeds
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

_HOST_SHARE = 0.5
_IDLE_SHARE = 0.25
"""Of the free memory, for prefixes that no request is using."""
_RESIDENT_TOKENS = 16384
_ENCODED_SHARE = 0.125
"""Encoded images may take this much again as past prompts do. A token's row is about a tenth of its keys and values."""
_MOST_ENCODED_BYTES = 2**28


def plan_pool(
    config: EngineConfig,
    block_bytes: int,
    max_tokens: int,
    *,
    num_weight_bytes: int = 0,
    gpu_bytes: int | None = None,
    state_bytes: int = 0,
    needs: CacheNeeds | None = None,
) -> BlockPool:
    """Size the pool for sequences of up to `max_tokens`, each of which also has `state_bytes` outside the pool.

    `gpu_bytes` is the room on the GPU, if the cache is there.
    """
    block_bytes, needs = max(block_bytes, 1), needs or CacheNeeds()
    budget, all_states = cache_budget(config, num_weight_bytes, gpu_bytes), config.max_num_seqs * state_bytes
    if budget < (least := all_states + blocks_needed(needs, 2) * block_bytes):
        raise ModelLoadError(
            f"The KV cache has {max(budget, 0)} bytes and needs at least {least}: "
            "raise kv_cache_size or gpu_memory_utilization, or free some memory."
        )

    def idle_share(num_cached: int) -> int:
        return int((_free_bytes(num_weight_bytes) / block_bytes + num_cached) * _IDLE_SHARE)

    num_blocks = (budget - all_states) // block_bytes
    num_running = config.max_num_seqs * blocks_needed(needs, blocks_for(max_tokens))
    if config.kv_cache_size is not None or gpu_bytes is not None:
        return BlockPool(min(num_blocks, max(num_running, available_memory() // block_bytes)), needs=needs)
    return BlockPool(min(num_blocks, num_running + idle_share(0)), idle_share(0), needs, idle_share)


def encoded_budget(pool: BlockPool, block_bytes: int) -> int:
    """The bytes for encoded images that no request is using."""
    return min(int(pool.max_cached * block_bytes * _ENCODED_SHARE), _MOST_ENCODED_BYTES)


def num_states(config: EngineConfig, state_bytes: int, num_weight_bytes: int = 0) -> int:
    """How many sequences may run at once, if their recurrent states are to leave half of the budget to the blocks."""
    room = cache_budget(config, num_weight_bytes, None) // 2
    return min(config.max_num_seqs, max(1, room // state_bytes)) if state_bytes else config.max_num_seqs


def cache_budget(config: EngineConfig, num_weight_bytes: int, gpu_bytes: int | None) -> int:
    if config.kv_cache_size is not None:
        return int(config.kv_cache_size)
    if gpu_bytes is not None:
        return gpu_bytes
    return int(_free_bytes(num_weight_bytes) * _HOST_SHARE)


def _free_bytes(num_weight_bytes: int) -> float:
    # Mapped weights count as available, since the system could drop them. It would then read them for every token.
    available = available_memory()
    return max(available - num_weight_bytes, available / 4)


def num_resident_blocks(
    config: EngineConfig, block_bytes: int, max_tokens: int, num_weight_bytes: int = 0, state_bytes: int = 0
) -> int:
    """For a cache that takes all of its memory at the start, and so is smaller by default."""
    pool = plan_pool(config, block_bytes, max_tokens, num_weight_bytes=num_weight_bytes, state_bytes=state_bytes)
    if config.kv_cache_size is not None:
        return min(pool.num_blocks, (config.max_num_seqs + 1) * blocks_for(max_tokens))
    num_tokens = max(_RESIDENT_TOKENS, config.max_model_len or 0)
    return min(pool.num_blocks, blocks_for(num_tokens), config.max_num_seqs * blocks_for(max_tokens))


def fit_context(full_length: int, num_cache_tokens: int) -> int:
    if num_cache_tokens < full_length:
        message = "The context is %d tokens and not %d, as the KV cache holds no more. For more, raise kv_cache_size."
        logger.warning(message, num_cache_tokens, full_length)
    return min(full_length, num_cache_tokens)
