"""How large the KV cache may grow, and the context that fits it."""

import logging
from pathlib import Path

import psutil

from openllm.engine.blocks import BlockPool
from openllm.engine.sequence import blocks_for
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, ValidationError

logger = logging.getLogger("openllm")

_HOST_SHARE = 0.5
_MAX_IDLE_BYTES = 512 * 2**20
_MIN_IDLE_TOKENS = 8192
_RESIDENT_TOKENS = 16384
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def plan_pool(
    config: EngineConfig,
    block_bytes: int,
    max_tokens: int,
    *,
    num_weight_bytes: int = 0,
    gpu_bytes: int | None = None,
    state_bytes: int = 0,
) -> BlockPool:
    """Size the pool for sequences of up to `max_tokens`, each of which also has `state_bytes` of recurrent state.

    `gpu_bytes` is the room on the GPU, if the cache is there.
    """
    block_bytes = max(block_bytes, 1)
    max_idle = max(_MAX_IDLE_BYTES // block_bytes, blocks_for(_MIN_IDLE_TOKENS))
    max_cached = max_idle if config.kv_cache_size is None and gpu_bytes is None else None
    budget, all_states = _budget(config, num_weight_bytes, gpu_bytes), config.max_num_seqs * state_bytes
    if budget < (least := all_states + 2 * block_bytes):
        raise ModelLoadError(
            f"The KV cache has {max(budget, 0)} bytes and needs at least {least}: "
            "raise kv_cache_size or gpu_memory_utilization, or free some memory."
        )
    num_usable = config.max_num_seqs * blocks_for(max_tokens) + max_idle
    return BlockPool(min((budget - all_states) // block_bytes, num_usable), max_cached)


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


def asked_length(max_model_len: int | None, limit: int) -> int:
    if max_model_len is not None and max_model_len > limit:
        message = f"--max-model-len {max_model_len} is more than the model's {limit} positions. Use at most {limit}."
        raise ValidationError(message, param="max_model_len")
    return max_model_len or limit


def fit_context(full_length: int, num_cache_tokens: int) -> int:
    if num_cache_tokens < full_length:
        message = "The context is %d tokens and not %d, as the KV cache holds no more. For more, raise kv_cache_size."
        logger.warning(message, num_cache_tokens, full_length)
    return min(full_length, num_cache_tokens)


def check_room_for_weights(num_bytes: float, cure: str, *, gpu_bytes: int | None = None) -> None:
    """Refuse weights that cannot fit, before the kernel kills the process for them."""
    kind, available = ("memory", available_memory()) if gpu_bytes is None else ("GPU memory", gpu_bytes)
    if num_bytes > available:
        sizes = f"at least {num_bytes / 2**30:.1f} GiB of {kind}, and {available / 2**30:.1f} GiB is free"
        raise ModelLoadError(f"The model's weights need {sizes}. Use {cure}.")


def available_memory(cgroup_root: Path = _CGROUP_ROOT, membership: Path = Path("/proc/self/cgroup")) -> int:
    """The bytes that this process could still use, within every control group above it."""
    rooms = [int(psutil.virtual_memory().available)]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:
            root, files = cgroup_root, ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root, files = (
                cgroup_root / "memory",
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            )
        else:
            continue
        own = Path(group.lstrip("/"))
        rooms += [room for folder in (own, *own.parents) if (room := _cgroup_room(root / folder, *files)) is not None]
    return max(min(rooms), 0)


def _cgroup_room(folder: Path, limit_file: str, usage_file: str, reclaimable_key: str) -> int | None:
    try:
        limit, usage = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
        stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no such group in this container, or a limit of "max"
        return None
    return limit - usage + int(stats.get(reclaimable_key, 0))
