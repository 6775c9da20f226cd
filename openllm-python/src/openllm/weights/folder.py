"""A checkpoint as transformers saves it: a folder with a config, a tokenizer and files of tensors."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from openllm.weights import gptq_awq, small_floats, squeezellm
from openllm.weights.checkpoint import QuantizedMatrix
from openllm.weights.naming import NamedTensors, Naming, Tensors
from openllm.weights.quantized_config import read_quantization, read_small_floats
from openllm.weights.tensor_files import TensorFiles, stored_bytes
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json


class FolderCheckpoint:
    def __init__(self, folder: Path, naming: Naming | None = None, *, may_change: bool = False) -> None:
        """Without a naming, tensors are given as they are stored."""
        self._folder = folder
        self._naming = naming
        self._may_change = may_change

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (file := self._folder / "config.json").is_file():
            raise UnsupportedError("it has no config.json")
        is_understood = read_quantization(self._folder) or read_small_floats(self._folder)
        return read_json(file) | ({"quantization_config": None} if is_understood else {})

    @property
    def vocabulary(self) -> dict[str, int]:
        vocabulary = read_json(self._folder / "tokenizer.json").get("model", {}).get("vocab", {})
        if isinstance(vocabulary, dict):
            return vocabulary
        return {token: token_id for token_id, (token, _) in enumerate(vocabulary)}

    @property
    def num_bytes(self) -> int:
        try:
            return stored_bytes(self._folder)
        except UnsupportedError:  # A user's own loader may take its weights from anywhere.
            return 0

    @cached_property
    def quantized(self) -> Mapping[str, QuantizedMatrix]:
        if quantization := read_quantization(self._folder):
            if quantization.method == "squeezellm":
                return squeezellm.table_matrices(self._files)
            return gptq_awq.grouped_matrices(self._files, quantization)
        floats = read_small_floats(self._folder)
        return small_floats.small_float_matrices(self._files, floats.block) if floats else {}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        if read_small_floats(self._folder):
            tensors: tuple[str, ...] = small_floats.TENSORS
            unused: tuple[str, ...] = small_floats.UNUSED_SCALES
        else:
            tensors, unused = (*gptq_awq.TENSORS, *squeezellm.TENSORS), ()
        taken = {f"{module}.{tensor}" for module in self.quantized for tensor in tensors}
        return {
            name: shape for name, shape in self._files.shapes.items() if name not in taken and not name.endswith(unused)
        }

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._files.read(name, rows)

    @cached_property
    def _files(self) -> Tensors:
        files = TensorFiles(self._folder, may_change=self._may_change)
        return NamedTensors(files, self._naming) if self._naming else files
