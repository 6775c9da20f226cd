"""Tables of embeddings, which are read a few rows at a time."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.products import matrix_record
from openllm.kernels.unpack import row_routine, widen_rows
from openllm.models.description import HEAD
from openllm.weights.packed_file import PackedFile, table_name


class Table:
    """It is stored as floats, or as a quantised matrix, or not at all where the quantised head is the same."""

    def __init__(self, file: PackedFile, name: str) -> None:
        self._floats = file.arrays.get(name)
        if self._floats is None:
            self._matrix = file.matrix(table_name(name) if file.has_matrix(table_name(name)) else HEAD)
            self._record, self._routine = matrix_record(self._matrix), row_routine(self._matrix.format).address

    def rows(self, indices: list[int] | NDArray[np.int64]) -> NDArray[Any]:
        """Those of a quantised table may end with padding."""
        if self._floats is not None:
            return self._floats[indices]
        if min(indices) < 0 or max(indices) >= self._matrix.width:
            raise IndexError("A token is not in the table of embeddings.")
        out = np.empty((len(indices), self._matrix.depth), np.float32)
        widen_rows(self._routine, self._record, np.array(indices, np.int64), out)
        return out
