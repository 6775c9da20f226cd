"""What our runners need of a checkpoint, whatever its format."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.matrix import Matrix


class QuantizedMatrix(Protocol):
    """The weights of one linear module that come quantised. They are read when they are asked for."""

    @property
    def bits(self) -> int: ...

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)"""

    def layout(self) -> Hashable:
        """Matrices are stacked into one if this is the same for all."""

    def slabs(self, all_rows: range) -> Iterator[Matrix]:
        """These outputs, packed with their values unchanged, in the runs that `slabs_of` gives."""

    def widened_slabs(self, all_rows: range) -> Iterator[NDArray[np.float32]]:
        """The same runs, as the weights that the codes stand for."""


class Checkpoint(Protocol):
    """Fields and tensors have transformers' names. Tensors are not opened before they are asked for."""

    @property
    def config(self) -> Mapping[str, Any]:
        """As in config.json, without a quantisation that `quantized` takes care of."""

    @property
    def vocabulary(self) -> Mapping[str, int]:
        """Token ids by token, without the added ones. Empty if the tokenizer is not in a form that tells."""

    @property
    def num_bytes(self) -> int:
        """Of the weights, as they are stored."""

    @property
    def quantized(self) -> Mapping[str, QuantizedMatrix]:
        """By module."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """Of the tensors that are no part of a quantised matrix."""

    def read(self, name: str, rows: slice = ...) -> NDArray[Any]: ...
