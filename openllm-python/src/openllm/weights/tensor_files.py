"""The tensors of safetensors and PyTorch files as NumPy arrays, read a slice at a time."""

import contextlib
import io
import json
import math
import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from openllm.machine.memory import available_memory
from openllm_core.exceptions import ModelLoadError, OpenLLMException, UnsupportedError
from openllm_core.json_files import read_json

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": bfloat16,
    "F8_E4M3": float8_e4m3fn,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
"""Those of safetensors' types that we read as NumPy arrays."""


def stored_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in weight_files(folder))


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load, or the one to which AutoGPTQ or SqueezeLLM gave a name of its own."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return _shards(index)
    if len(named := list(folder.glob("*model*bit*.safetensors"))) == 1:
        return named
    if (folder / "quant_config.json").is_file() and len(named := list(folder.glob("*.pt"))) == 1:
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


class _Stored(NamedTuple):
    file: Path
    dtype: str
    offset: int


class TensorFiles:
    """Safetensors are never read through a map, at which a file that is overwritten meanwhile ends the process."""

    def __init__(self, folder: Path, *, may_change: bool = False) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._stored: dict[str, _Stored] = {}
        self._unpickled: dict[str, NDArray[Any]] = {}
        # A pickle is either mapped or read whole, and then must leave room for what is made of it.
        may_map = not may_change or 2 * stored_bytes(folder) > available_memory()
        for file in weight_files(folder):
            self.shapes |= self._index(file) if file.suffix == ".safetensors" else self._unpickle(file, may_map)

    def num_weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """`rows` has no step."""
        if name not in self.shapes:
            raise ModelLoadError(f"The weights lack the tensor {name}. Download or save the model again.")
        shape = self.shapes[name]
        if name in self._unpickled:
            return np.asarray(self._unpickled[name][rows if shape else ...])
        file, dtype, offset = self._stored[name]
        if dtype not in _DTYPES:
            raise UnsupportedError(f"{name} is stored as {dtype}")
        with _opened(file) as stream:
            wanted = range(shape[0])[rows] if shape else range(1)  # A scalar has no rows.
            array = np.empty((len(wanted), *shape[1:]) if shape else (), _DTYPES[dtype])
            if array.size:
                stream.seek(offset + wanted.start * (array.nbytes // len(wanted)))
                if stream.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                    raise _damaged(file, f"it ends within {name}")
            return array

    def _index(self, file: Path) -> dict[str, tuple[int, ...]]:
        with _opened(file) as stream:
            with safe_open(file, "numpy") as checked:  # It checks the header, but does not tell the offsets.
                names = checked.keys()
            header = json.loads(stream.read(min(int.from_bytes(stream.read(8), "little"), file.stat().st_size)))
            start = stream.tell()
            for name in names:
                self._stored[name] = _Stored(file, header[name]["dtype"], start + header[name]["data_offsets"][0])
            return {name: tuple(header[name]["shape"]) for name in names}

    def _unpickle(self, file: Path, may_map: bool) -> dict[str, tuple[int, ...]]:
        import torch

        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=may_map and zipfile.is_zipfile(file))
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


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[io.BufferedReader]:
    try:
        with file.open("rb") as stream:
            yield stream
    except OpenLLMException:
        raise
    except (LookupError, OSError, OverflowError, SafetensorError, TypeError, ValueError) as error:
        raise _damaged(file, error) from error


def _damaged(file: Path, reason: object) -> ModelLoadError:
    text = " ".join(str(reason).split())[:300]
    return ModelLoadError(f"{file} is damaged ({text}). Download or save the model again.")
