"""Where a transformers model lies, in which type, and how much room it has there."""

import attrs
import torch

from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError, UnsupportedError

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ACTIVATION_BYTES = 2**30
"""Left free on each GPU for a step's activations and logits."""


@attrs.frozen
class Gpu:
    index: int
    uuid: str


def visible_gpus() -> list[Gpu]:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [Gpu(index, f"GPU-{torch.cuda.get_device_properties(index).uuid}") for index in range(count)]


def select_gpus(names: tuple[str, ...], visible: list[Gpu]) -> list[int]:
    """The indices that `--device` names, among the visible GPUs. An empty list means the CPU."""
    if names == ("cpu",):
        return []
    if names and not visible:
        raise GpuNotAvailableError(f"--device {','.join(names)} needs a GPU, and torch sees none. Use --device cpu.")
    if names in ((), ("all",)):
        return [gpu.index for gpu in visible]
    return list(dict.fromkeys(_find_gpu(name, visible) for name in names))


def _find_gpu(name: str, visible: list[Gpu]) -> int:
    wanted = "0" if name == "cuda" else name.removeprefix("cuda:")
    found = [
        gpu for gpu in visible if wanted == str(gpu.index) or (wanted[:4] == "GPU-" and gpu.uuid.startswith(wanted))
    ]
    if len(found) != 1:
        choices = ", ".join(f"{gpu.index} ({gpu.uuid})" for gpu in visible)
        raise GpuNotAvailableError(f"--device {name} does not name one visible GPU. Choose from {choices}.")
    return found[0].index


def choose_dtype(name: str, stored: torch.dtype | None, *, as_stored: bool) -> torch.dtype:
    """`auto` loses nothing: it is the checkpoint's own type where `as_stored`, as on a GPU, or else float32."""
    if name == "auto":
        return stored if as_stored and stored is not None else torch.float32
    if name not in _DTYPES:
        raise UnsupportedError(f"The pt backend has no dtype {name!r}. Use auto, {', '.join(_DTYPES)}.", param="dtype")
    return _DTYPES[name]


def gpu_allowance(gpus: list[int], config: EngineConfig) -> dict[int, int]:
    """The bytes that may still be taken on each GPU."""
    allowance = {}
    for index in gpus:
        free, total = torch.cuda.mem_get_info(index)
        allowance[index] = max(0, int(free - total * (1 - config.gpu_memory_utilization)) - _ACTIVATION_BYTES)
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
