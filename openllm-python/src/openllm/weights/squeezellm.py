"""A dense SqueezeLLM checkpoint's matrices, with every value unchanged. Each output has its own 16 values.

qweight        [word of inputs, output], eight 4-bit codes to a word, the first in the lowest bits
lookup_table   [output, code]
"""

from collections.abc import Iterator

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.matrix import FLOAT_FORMATS, Matrix, pack_tables
from openllm.weights.naming import Tensors
from openllm.weights.packed_file import slabs_of
from openllm_core.exceptions import ModelLoadError

TENSORS = ("qweight", "lookup_table")
_SHIFTS = np.arange(0, 32, 4, dtype=np.uint32)


@attrs.frozen
class TableMatrix:
    _tensors: Tensors
    _module: str
    shape: tuple[int, int]
    bits = 4

    def layout(self) -> str:
        return "tables"

    def slabs(self, all_rows: range) -> Iterator[Matrix]:
        return (pack_tables(words, tables) for words, tables in self._read(all_rows))

    def widened_slabs(self, all_rows: range) -> Iterator[NDArray[np.float32]]:
        for words, tables in self._read(all_rows):
            yield np.take_along_axis(tables, (words[..., None] >> _SHIFTS & 15).reshape(len(words), -1), axis=1)

    def _read(self, all_rows: range) -> Iterator[tuple[NDArray[np.uint32], NDArray[np.float32]]]:
        words, tables = (self._tensors.read(f"{self._module}.{name}") for name in TENSORS)
        if words.dtype not in (np.int32, np.uint32) or tables.dtype not in FLOAT_FORMATS:
            raise _damaged(f"{self._module} has codes in {words.dtype} and a table in {tables.dtype}")
        for rows in slabs_of(all_rows, self.shape[1]):
            own = slice(rows.start, rows.stop)
            yield words.view(np.uint32)[:, own].T, tables[own].astype(np.float32)


def table_matrices(tensors: Tensors) -> dict[str, TableMatrix]:
    """By module. Kernels trust their sizes, so the tensors must agree with each other."""
    shapes = tensors.shapes
    matrices = {}
    for module in (name.removesuffix(".qweight") for name in shapes if name.endswith(".qweight")):
        words = shapes[f"{module}.qweight"]
        if len(words) != 2 or 0 in words or shapes.get(f"{module}.lookup_table") != (words[1], 16):
            raise _damaged(f"{module} lacks a table of 16 values for each output")
        matrices[module] = TableMatrix(tensors, module, (words[1], words[0] * len(_SHIFTS)))
    # Outliers that are kept apart would otherwise be left out without a word.
    for module, _, tensor in (name.rpartition(".") for name in shapes):
        if module in matrices and tensor not in (*TENSORS, "bias"):
            raise ModelLoadError(
                f"Only dense SqueezeLLM checkpoints run, and this one has {module}.{tensor}. "
                "Take one without sparse outliers, or use --quantize int4 on the unquantised model."
            )
    return matrices


def _damaged(problem: str) -> ModelLoadError:
    return ModelLoadError(f"The weights are not those of 4-bit SqueezeLLM: {problem}. Get the model again.")
