"""The small layers after the pooling, in NumPy. They take a row for each input, and no row depends on another."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np

from openllm.embedding.recipe import unsupported
from openllm.embedding.transformer import Floats
from openllm.weights.naming import Tensors
from openllm_core.exceptions import ModelLoadError

Layer: TypeAlias = Callable[[Floats], Floats]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


_ACTIVATIONS: dict[str, Layer] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": _sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * _sigmoid(x),
    "GELU": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
}


def activation(dotted_name: str, path: Path) -> Layer:
    """One of torch's own modules. The name comes from the checkpoint, so it is looked up and never imported."""
    name = dotted_name.rpartition(".")[2] if dotted_name.startswith("torch.nn.") else ""
    if name in _ACTIVATIONS:
        return _ACTIVATIONS[name]
    import torch

    found = getattr(torch.nn, name, None)
    if not (isinstance(found, type) and issubclass(found, torch.nn.Module)):
        raise unsupported(path, f"its activation {dotted_name} is not one of torch's")
    module = found()
    return lambda x: module(torch.from_numpy(x)).detach().numpy()


def linear(tensors: Tensors, module: str, num_inputs: int, num_outputs: int) -> Layer:
    weight, bias = _parameters(tensors, module, (num_outputs, num_inputs))
    # Not BLAS: its sums depend on the batch, and its threads would spin beside ours.
    return lambda x: np.stack([np.einsum("oi,i->o", weight, row) for row in x]) + bias


def layer_norm(tensors: Tensors, module: str, size: int, epsilon: float) -> Layer:
    gain, bias = _parameters(tensors, module, (size,))
    return lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + epsilon) * gain + bias


def normalize(x: Floats) -> Floats:
    return np.asarray(x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-12))


def _parameters(tensors: Tensors, module: str, shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Copies, so that nothing stays mapped from a file that may be overwritten."""

    def read(name: str, expected: tuple[int, ...]) -> Floats:
        if (found := tensors.shapes.get(name)) != expected:
            problem = "is missing" if found is None else f"has the shape {found}, not {expected}"
            raise ModelLoadError(f"The weights do not match config.json: {name} {problem}.")
        return tensors.read(name).astype(np.float32)

    has_bias = f"{module}.bias" in tensors.shapes
    bias = read(f"{module}.bias", shape[:1]) if has_bias else np.zeros(shape[:1], np.float32)
    return read(f"{module}.weight", shape), bias
