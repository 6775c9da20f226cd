"""Where a transformers model lies, in which type, and how much room it has there."""

import re

import torch

from openllm.machine import gpus as selection
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ACTIVATION_BYTES = 2**30
"""Left free on each GPU for a step's activations and logits."""


def visible_gpus() -> list[str]:
    """Their UUIDs."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [f"GPU-{torch.cuda.get_device_properties(index).uuid}" for index in range(count)]


def usable_gpus() -> list[int]:
    """The indices of those that this build has kernels for. It sees others too, such as a Ryzen's own graphics."""
    return list(filter(_has_kernels, range(len(visible_gpus()))))


def select_gpus(device: tuple[str, ...], visible: list[str]) -> list[int]:
    """The indices of the GPUs to load on: those that are named, or else the usable ones. Empty for the CPU."""
    if not selection.is_named(device):
        return list(filter(_has_kernels, range(len(visible))))
    return [visible.index(gpu) for gpu in selection.select_gpus(visible, device)]


def _has_kernels(index: int) -> bool:
    built_for = torch.cuda.get_arch_list() if torch.version.cuda or torch.version.hip else []
    if not built_for or any("generic" in name for name in built_for):
        return True
    gpu = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        return gpu.gcnArchName.partition(":")[0] in {name.partition(":")[0] for name in built_for}
    # Machine code runs on later GPUs of the same generation, and `compute_` code on any later one.
    targets = [(name.startswith("compute_"), divmod(int(re.sub(r"\D", "", name)), 10)) for name in built_for]
    return any(
        (major, minor) <= (gpu.major, gpu.minor) and (is_portable or major == gpu.major)
        for is_portable, (major, minor) in targets
    )


def choose_dtype(name: str, stored: torch.dtype | None, *, as_stored: bool) -> torch.dtype:
    """`auto` loses nothing: it is the checkpoint's own type where `as_stored`, as on a GPU, or else float32."""
    if name == "auto":
        return stored if as_stored and stored is not None else torch.float32
    if name not in _DTYPES:
        raise UnsupportedError(f"The pt backend has no dtype {name!r}. Use auto, {', '.join(_DTYPES)}.", param="dtype")
    return _DTYPES[name]


def gpu_allowance(gpus: list[int], config: EngineConfig) -> dict[int, int]:
    """The bytes that may still be taken on each GPU: what is left of this process's share, if that much is free."""
    allowance = {}
    for index in gpus:
        free, total = torch.cuda.mem_get_info(index)
        unspent = int(total * config.gpu_memory_utilization) - torch.cuda.memory_reserved(index)
        allowance[index] = max(0, min(unspent, free) - _ACTIVATION_BYTES)
    return allowance


def gpu_kv_budget(model: torch.nn.Module, config: EngineConfig) -> int | None:
    """The bytes left for the KV cache beside a loaded model, or None if it is on the CPU."""
    gpus = sorted({weight.device.index for weight in model.parameters() if weight.is_cuda})
    if not gpus:
        return None
    torch.cuda.empty_cache()
    # A layer's cache lies on the layer's GPU, and the GPUs hold unequal numbers of layers. Half again is their margin.
    least = min(gpu_allowance(gpus, config).values())
    return max(least, int(least * len(gpus) / 1.5))
