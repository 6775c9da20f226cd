"""A checkpoint as transformers saves it: a folder with a config, a tokenizer and files of tensors."""

from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from openllm.weights.gptq_awq import TENSORS, GroupedMatrix, grouped_matrices
from openllm.weights.quantized_config import read_quantization
from openllm.weights.tensor_files import TensorFiles, stored_bytes
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json


class FolderCheckpoint:
    def __init__(self, folder: Path, *, may_change: bool = False) -> None:
        self._folder = folder
        self._may_change = may_change

    @cached_property
    def config(self) -> dict[str, Any]:
        if not (file := self._folder / "config.json").is_file():
            raise UnsupportedError("it has no config.json")
        return read_json(file) | ({"quantization_config": None} if read_quantization(self._folder) else {})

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
    def quantized(self) -> dict[str, GroupedMatrix]:
        quantization = read_quantization(self._folder)
        return grouped_matrices(self._files, quantization) if quantization else {}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        taken = {f"{module}.{tensor}" for module in self.quantized for tensor in TENSORS}
        return {name: shape for name, shape in self._files.shapes.items() if name not in taken}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        return self._files.read(name, rows)

    @cached_property
    def _files(self) -> TensorFiles:
        return TensorFiles(self._folder, may_change=self._may_change)
