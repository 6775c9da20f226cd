"""How much memory this process may still take."""

import psutil

from openllm.machine.cgroups import memory_room
from openllm_core.exceptions import ModelLoadError

_BUDGET_SHARE = 0.8


def available_memory() -> int:
    return int(max(min(psutil.virtual_memory().available, memory_room()), 0))


def default_budget() -> int:
    """What models may take together. The rest is for the server itself, its requests and the system's file cache."""
    return int(available_memory() * _BUDGET_SHARE)


def check_room_for_weights(num_bytes: float, cure: str, *, gpu_bytes: int | None = None) -> None:
    """Refuse weights that cannot fit, before the kernel kills the process for them."""
    kind, available = ("memory", available_memory()) if gpu_bytes is None else ("GPU memory", gpu_bytes)
    if num_bytes > available:
        sizes = f"at least {num_bytes / 2**30:.1f} GiB of {kind}, and {available / 2**30:.1f} GiB is free"
        raise ModelLoadError(f"The model's weights need {sizes}. Use {cure}.")
