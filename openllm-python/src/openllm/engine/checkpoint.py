"""A checkpoint's tensors as NumPy arrays, read a slice at a time."""

import math
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from openllm_core.exceptions import ModelLoadError, UnsupportedError
from openllm_core.json_files import read_json


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or the one that AutoGPTQ named after its settings."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = [folder / shard for shard in sorted(set(read_json(index).get("weight_map", {}).values()))]
            if missing := [shard for shard in shards if not shard.is_file()]:
                raise ModelLoadError(f"{missing[0]} is missing. Download or save the model again.")
            return shards
    if len(named := list(folder.glob("*model*bit*.safetensors"))) == 1:
        return named
    raise UnsupportedError("it has neither model.safetensors nor pytorch_model.bin")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        self._unpickled: dict[str, NDArray[Any]] = {}
        for file in weight_files(folder):
            try:
                shapes = _shapes_in(file) if file.suffix == ".safetensors" else self._unpickle(file)
            except pickle.UnpicklingError as error:
                raise ModelLoadError(
                    f"{file} holds more than tensors, so it is not loaded. Use safetensors."
                ) from error
            except (OSError, EOFError, RuntimeError, SafetensorError) as error:
                raise ModelLoadError(f"{file} is damaged ({error}). Download or save the model again.") from error
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, file)

    def num_weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        index: Any = rows if self.shapes[name] else ...  # A scalar has no rows.
        if name in self._unpickled:
            return np.asarray(self._unpickled[name][index])
        # Opened anew each time: pages read through a lasting map would add up to a second copy of the model.
        with safe_open(self._files[name], "numpy") as file:
            return np.asarray(file.get_slice(name)[index])

    def _unpickle(self, file: Path) -> dict[str, tuple[int, ...]]:
        import torch

        tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        for name, tensor in tensors.items():
            is_bfloat16 = tensor.dtype == torch.bfloat16
            array = tensor.detach().view(torch.int16).numpy().view(bfloat16) if is_bfloat16 else tensor.detach().numpy()
            self._unpickled[name] = array
        return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _shapes_in(file: Path) -> dict[str, tuple[int, ...]]:
    with safe_open(file, "numpy") as tensors:
        return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
