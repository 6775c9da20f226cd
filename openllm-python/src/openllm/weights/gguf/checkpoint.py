"""A GGUF model as a `Checkpoint`, once `models/gguf/` has said where each of its tensors lies."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from openllm.weights.checkpoint import QuantizedMatrix
from openllm.weights.ggml_types import BLOCKS, BlockMatrix, widen
from openllm.weights.gguf.file import GgufFile, read_bytes
from openllm.weights.gguf.header import Tensor, quoted
from openllm.weights.gguf.vocabulary import BYTE, NORMAL, GgufVocabulary
from openllm_core.exceptions import UnsupportedError

Indices: TypeAlias = NDArray[np.int64]

_FLOATS: dict[int, Any] = {0: np.float32, 1: np.float16, 30: bfloat16}
"""By ggml's number for the type."""


class Span(NamedTuple):
    """Some rows of a stored tensor, which is taken as `height` rows whatever its shape."""

    tensor: Tensor
    height: int
    rows: range

    @property
    def row_bytes(self) -> int:
        return (self.tensor.num_bytes or 0) // self.height


@attrs.frozen(eq=False)
class View:
    """A tensor as transformers has it: its spans one below the other, with the converter's changes undone."""

    shape: tuple[int, ...]
    spans: tuple[Span, ...]
    rows: Indices | None = None
    """Where each of its rows lies among the stored ones."""
    columns: Indices | None = None
    restore: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None
    """From the stored values to its own."""

    @property
    def num_bytes(self) -> int:
        return sum(span.row_bytes * len(span.rows) for span in self.spans)

    @property
    def type_id(self) -> int | None:
        """None if its spans differ in that."""
        first, *others = {span.tensor.type_id for span in self.spans}
        return None if others else first

    def read(self, rows: range) -> NDArray[Any]:
        pieces = [(_floats(span.tensor.type_id, raw)) for span, raw in self._pieces(rows)]
        values = self._picked([each.astype(np.float32) for each in pieces] if self.type_id is None else pieces, rows)
        if self.columns is not None:
            values = values.take(self.columns, axis=1)
        if self.restore:
            values = self.restore(values.astype(np.float32))
        return values.reshape(len(rows), *self.shape[1:])

    def read_blocks(self, rows: range) -> NDArray[np.uint8]:
        return self._picked([raw for _, raw in self._pieces(rows)], rows)

    def _pieces(self, rows: range) -> list[tuple[Span, NDArray[np.uint8]]]:
        """The bytes of one run of stored rows, from the first of these to the last."""
        places = self._places(rows)
        start, stop, pieces = int(places.min()), int(places.max()) + 1, []
        for span in self.spans:
            if own := span.rows[max(start, 0) : max(stop, 0)]:
                raw = read_bytes(span.tensor, own.start * span.row_bytes, own.stop * span.row_bytes)
                pieces.append((span, raw.reshape(len(own), -1)))
            start, stop = start - len(span.rows), stop - len(span.rows)
        return pieces

    def _picked(self, pieces: list[NDArray[Any]], rows: range) -> NDArray[Any]:
        run, places = pieces[0] if len(pieces) == 1 else np.concatenate(pieces), self._places(rows)
        return run if self.rows is None else run[places - places.min()]

    def _places(self, rows: range) -> Indices:
        return np.arange(rows.start, rows.stop) if self.rows is None else self.rows[rows.start : rows.stop]


class GgufCheckpoint:
    def __init__(
        self,
        file: GgufFile,
        config: Mapping[str, Any],
        views: Mapping[str, View],
        constants: Mapping[str, NDArray[Any]],
    ) -> None:
        """`constants` are tensors that have been read already, such as those that the file keeps in its metadata."""
        self.config = config
        self.views = views
        self.num_bytes = sum(view.num_bytes for view in views.values())
        self.shapes = {name: array.shape for name, array in constants.items()}
        self.quantized: dict[str, QuantizedMatrix] = {}
        self._file, self._constants = file, constants
        for name, view in views.items():
            if len(view.shape) == 2 and view.type_id is not None and view.type_id in BLOCKS:
                order = None if view.columns is None else np.argsort(view.columns).astype(np.int32)
                matrix = BlockMatrix(view.type_id, view.shape, view.read_blocks, order)
                self.quantized[name.removesuffix(".weight")] = matrix
            else:
                self.shapes[name] = view.shape

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        texts, types, *_ = GgufVocabulary(self._file).tokens
        return {text: id_ for id_, text in enumerate(texts) if types[id_] in (NORMAL, BYTE)}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        """`rows` has no step."""
        if name in self._constants:
            return self._constants[name][rows if self.shapes[name] else ...]
        view = self.views[name]
        return view.read(range(view.shape[0])[rows])


def check_type(tensor: Tensor, shape: tuple[int, ...]) -> None:
    """Refuse it unless it can be read by the rows of that shape."""
    from gguf.constants import GGMLQuantizationType

    if tensor.type_id in _FLOATS or (tensor.type_id in BLOCKS and math.prod(shape[1:]) == tensor.shape[-1]):
        return
    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    raise UnsupportedError(f"its tensor {quoted(tensor.name)} has the type {names.get(tensor.type_id, tensor.type_id)}")


def _floats(type_id: int, raw: NDArray[np.uint8]) -> NDArray[Any]:
    return raw.view(_FLOATS[type_id]) if type_id in _FLOATS else widen(type_id, raw)
