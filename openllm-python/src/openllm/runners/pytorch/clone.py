"""A second module tree over the same weights, which a runner or an adapter may alter without touching the first."""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Model = TypeVar("Model", bound=torch.nn.Module)


def clone_sharing_weights(model: Model, is_private: Callable[[torch.Tensor], bool] = lambda _: False) -> Model:
    """Copy the modules and the config, and of the weights only those that `is_private` picks."""
    shared: dict[int, Any] = {}
    for weight in model.parameters():
        if type(weight) is not torch.nn.Parameter:  # A quantised type, whose state lies in its attributes.
            shared[id(weight)] = weight
        elif not is_private(weight):
            # A new parameter over the old storage: PEFT freezes parameters and assigns their `data`.
            shared[id(weight)] = torch.nn.Parameter(weight.data, requires_grad=False)
    for module in model.modules():
        if type(module).__module__.startswith("bitsandbytes."):
            # At its first call a layer moves its scales from the weight to this state, for all that share the weight.
            shared |= {id(state): state for name, state in vars(module).items() if name in ("state", "quant_state")}
    # Vectors are copied, as RoPE overwrites its frequencies.
    shared |= {id(buffer): buffer for buffer in model.buffers() if buffer.ndim > 1 and not is_private(buffer)}
    return copy.deepcopy(model, shared)
