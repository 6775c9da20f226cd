"""A checkpoint's tensors as NumPy arrays, read a slice at a time."""

import contextlib
import math
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from openllm_core.exceptions import ModelLoadError, OpenLLMException, UnsupportedError
from openllm_core.json_files import read_json

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": bfloat16,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""Those of safetensors' types that it can give as NumPy arrays."""


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or the one that AutoGPTQ named after its settings."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return _shards(index)
    if len(named := list(folder.glob("*model*bit*.safetensors"))) == 1:
        return named
    raise UnsupportedError("it has neither model.safetensors nor pytorch_model.bin")


def _shards(index: Path) -> list[Path]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(n, str) and not Path(n).anchor and ".." not in Path(n).parts for n in names):
        raise _damaged(index, "its weight_map must name a file in its folder for each tensor")
    shards = [index.parent / name for name in sorted(set(names))]
    if missing := [shard for shard in shards if not os.path.isfile(shard)]:  # noqa: PTH113 (never raises)
        raise ModelLoadError(f"{str(missing[0])[:500]!r} is missing. Download or save the model again.")
    return shards


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, NDArray[Any]] = {}
        for file in weight_files(folder):
            shapes = _shapes_in(file) if file.suffix == ".safetensors" else self._unpickle(file)
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def num_weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """`rows` has no step."""
        if name not in self.shapes:
            raise ModelLoadError(f"The weights lack the tensor {name}. Download or save the model again.")
        shape = self.shapes[name]
        if name in self._unpickled:
            return np.asarray(self._unpickled[name][rows if shape else ...])
        # Opened anew each time: pages read through a lasting map would add up to a second copy of the model.
        with _opened(self._files[name]) as file:
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _DTYPES:
                raise UnsupportedError(f"{name} is stored as {tensor.get_dtype()}")
            if not shape:  # A scalar has no rows.
                return np.asarray(tensor[...])
            wanted = range(shape[0])[rows]
            if not wanted or 0 in shape:  # safetensors refuses an empty slice.
                return np.empty((len(wanted), *shape[1:]), _DTYPES[tensor.get_dtype()])
            return np.asarray(tensor[wanted.start : wanted.stop])

    def _unpickle(self, file: Path) -> dict[str, tuple[int, ...]]:
        import torch

        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError as error:
            raise ModelLoadError(f"{file} holds more than tensors, so it is not loaded. Use safetensors.") from error
        except Exception as error:  # The unpickler meets damage with whatever error comes first.
            raise _damaged(file, error) from error
        is_named = isinstance(tensors, dict) and all(isinstance(name, str) for name in tensors)
        if not is_named or not all(isinstance(tensor, torch.Tensor) for tensor in tensors.values()):
            raise ModelLoadError(f"{file} is not a state dict: save the model with save_pretrained.")
        for name, tensor in tensors.items():
            is_bfloat16 = tensor.dtype == torch.bfloat16
            try:
                array = (tensor.view(torch.int16) if is_bfloat16 else tensor).detach().numpy()
            except (TypeError, RuntimeError) as error:
                raise UnsupportedError(f"{name} is stored as {tensor.dtype}, {tensor.layout}") from error
            self._unpickled[name] = array.view(bfloat16) if is_bfloat16 else array
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    with _opened(file) as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "numpy") as tensors:
            yield tensors
    except OpenLLMException:
        raise
    except (OSError, OverflowError, SafetensorError, ValueError) as error:  # The last is for a shape that NumPy lacks.
        raise _damaged(file, error) from error


def _damaged(file: Path, reason: object) -> ModelLoadError:
    text = " ".join(str(reason).split())[:300]
    return ModelLoadError(f"{file} is damaged ({text}). Download or save the model again.")
