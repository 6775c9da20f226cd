"""Many LoRAs in one packed batch. PEFT picks an adapter for each row of a batch, and ours has a single row."""

import functools
from collections.abc import Mapping

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from openllm.weights.adapters import Adapter

_Pairs = dict[str, tuple[torch.Tensor, torch.Tensor]]


def linear_shapes(model: torch.nn.Module) -> dict[str, tuple[int, int]]:
    """Name -> (out, in) of every linear layer, quantised or not."""
    shapes = {}
    for name, module in model.named_modules():
        num_in, num_out = getattr(module, "in_features", None), getattr(module, "out_features", None)
        if isinstance(module, Conv1D):
            shapes[name] = (module.nf, module.nx)
        elif isinstance(num_in, int) and isinstance(num_out, int):
            shapes[name] = (num_out, num_in)
    return shapes


def can_pack(model: PreTrainedModel, adapter: Adapter) -> bool:
    """Whether it is plain LoRA, on layers that see every packed token in order. The head and experts do not."""
    shapes, head = linear_shapes(model), model.get_output_embeddings()
    return adapter.lora is not None and all(
        name in shapes and ".experts." not in name and model.get_submodule(name) is not head for name in adapter.lora
    )


class PackedLoras:
    """Hooks that add each adapter's product to its own rows of a layer's output, whatever the layer's weights are."""

    def __init__(self, model: PreTrainedModel, adapters: Mapping[str, Adapter]) -> None:
        self.rows: Mapping[str, slice] = {}
        """Each adapter's tokens in the step that is running."""
        by_layer: dict[str, _Pairs] = {}
        for name, adapter in adapters.items():
            adapter.check_fit(linear_shapes(model))
            for layer, (a, b) in (adapter.lora or {}).items():
                device = next(model.get_submodule(layer).parameters(), model).device
                by_layer.setdefault(layer, {})[name] = (
                    torch.tensor(a.T, device=device),
                    torch.tensor(b.T, device=device),
                )
        for layer, pairs in by_layer.items():
            model.get_submodule(layer).register_forward_hook(functools.partial(self._add, pairs))

    def _add(self, pairs: _Pairs, _: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
        for name, rows in self.rows.items():
            if name in pairs:
                a, b = pairs[name]
                # In float32 over a 16-bit base too, as PEFT does.
                output[..., rows, :].add_(inputs[0][..., rows, :].to(a) @ a @ b)
