"""A GPTQ, AWQ or SqueezeLLM checkpoint as a transformers model whose linear layers are our products.

transformers is given the checkpoint with a placeholder for each quantised weight. It renames and ties tensors as it
would for any checkpoint, and wherever a placeholder lands, a product takes the layer's place.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from ml_dtypes import bfloat16
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from openllm.kernels.matrix import Matrix
from openllm.kernels.team import Team
from openllm.machine.cpus import usable_cpus
from openllm.machine.memory import check_room_for_weights
from openllm.runners.pytorch.devices import choose_dtype
from openllm.runners.pytorch.quantized_linear import (
    IntegerProduct,
    QuantizedLinear,
    is_plain_linear,
    placeholder,
    probe,
    weight_of,
)
from openllm.weights.checkpoint import Checkpoint, QuantizedMatrix
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.packed_file import Entry, PackedFile, matrix_entries
from openllm.weights.quantized_config import Quantization
from openllm_core.backend import ModelSpec
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")


class ScaledActivation(torch.nn.Module):
    """Where AWQ finds no weight to fold its scales into, it divides an activation by them."""

    def __init__(self, activation: torch.nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.activation, self.scales = activation, scales

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return torch.div(self.activation(input), self.scales)


def load_quantized(
    spec: ModelSpec,
    quantization: Quantization,
    skeleton: PreTrainedModel,
    build: Callable[[dict[str, torch.Tensor]], PreTrainedModel],
) -> PreTrainedModel:
    """`skeleton` is the model without weights, and `build` makes it in float32 from a state dict."""
    checkpoint = FolderCheckpoint(spec.files.path, may_change=spec.files.may_change)
    matrices, others = checkpoint.quantized, checkpoint.shapes
    # transformers stacks a mixture's experts into one tensor, and has no linear layer for each.
    experts = {name: matrix for name, matrix in matrices.items() if ".experts." in name}
    packed = {name: matrix for name, matrix in matrices.items() if name not in experts}
    _check_memory([*others.values(), *(matrix.shape for matrix in experts.values())], packed)
    if experts:
        logger.warning("The experts are widened to float32, so they take as much memory as unquantised ones.")

    dtype = choose_dtype(spec.engine.dtype, None, as_stored=False)
    tensors = {name: _read(checkpoint, name, dtype) for name in others}
    tensors |= {f"{name}.weight": _widened(matrix) for name, matrix in experts.items()}
    tensors |= {f"{name}.weight": _placeholder_for(name, matrix, skeleton) for name, matrix in packed.items()}
    model = build(dict(tensors))

    _install_products(model, _pack(spec, quantization, packed), tensors, Team(spec.engine.threads or usable_cpus()))
    for name in (name.removesuffix(".scales") for name in others if name.endswith(".scales")):
        activation = _full_name(model, name)
        model.set_submodule(activation, ScaledActivation(model.get_submodule(activation), tensors[f"{name}.scales"]))
    # A NaN that is not a placeholder's fails as it would in any checkpoint.
    if probe(model).isnan().any() and all(tensors[name].isfinite().all() for name in others):
        message = f"{type(model).__name__} reads a quantised weight outside a linear layer. Use the unquantised model."
        raise UnsupportedError(message, param="model")
    return model


def _check_memory(float_shapes: list[tuple[int, ...]], packed: Mapping[str, QuantizedMatrix]) -> None:
    code_bytes = sum(math.prod(matrix.shape) * matrix.bits / 8 for matrix in packed.values())
    check_room_for_weights(code_bytes + 4 * sum(map(math.prod, float_shapes)), "a smaller model")


def _read(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> torch.Tensor:
    """Rounded to `dtype`, and in float32."""
    array = checkpoint.read(name)
    tensor = torch.tensor(array.astype(np.float32) if array.dtype == bfloat16 else array)
    return tensor.to(dtype).float() if tensor.is_floating_point() else tensor


def _widened(matrix: QuantizedMatrix) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(list(matrix.widened_slabs(range(matrix.shape[0])))))


def _full_name(model: PreTrainedModel, name: str) -> str:
    """A checkpoint may have been saved without the base model's prefix."""
    return name if hasattr(model, name.partition(".")[0]) else f"{model.base_model_prefix}.{name}"


def _placeholder_for(name: str, matrix: QuantizedMatrix, skeleton: PreTrainedModel) -> torch.Tensor:
    weight = placeholder(torch.Size(matrix.shape))
    try:
        return weight.T if isinstance(skeleton.get_submodule(_full_name(skeleton, name)), Conv1D) else weight
    except AttributeError:  # transformers knows it by another name.
        return weight


def _pack(spec: ModelSpec, quantization: Quantization, matrices: Mapping[str, QuantizedMatrix]) -> dict[str, Matrix]:
    def entries() -> Iterator[Entry]:
        for name, matrix in matrices.items():
            yield from matrix_entries(name, matrix.slabs(range(matrix.shape[0])))

    file = PackedFile(spec.files.cache_dir, f"linear-{quantization.format}", entries, spec.files.reading)
    return {name: file.matrix(name) for name in matrices}


def _install_products(
    model: PreTrainedModel, matrices: Mapping[str, Matrix], tensors: Mapping[str, torch.Tensor], team: Team
) -> None:
    stored_names = {tensors[f"{name}.weight"].data_ptr(): name for name in matrices}
    for name, module in list(model.named_modules()):
        if is_plain_linear(module) and (stored := stored_names.get(weight_of(module).data_ptr())):
            bias = getattr(module, "bias", None)
            # Some tools store a bias for every layer, also where the architecture has none. It is mostly zeros.
            if bias is None and (extra := tensors.get(f"{stored}.bias")) is not None and extra.any():
                bias = torch.nn.Parameter(extra)
            model.set_submodule(
                name, QuantizedLinear(IntegerProduct(matrices[stored], team), weight_of(module).shape, bias)
            )
