"""Matrices that are stored as FP8 or MXFP4, moved into the kernels' layout with every value unchanged.

FP8     weight [output, input] in E4M3, and weight_scale or weight_scale_inv: a factor for each block of it
MXFP4   blocks [output, span, 16], two E2M1 numbers to a byte, the first in the low bits; exponents [output, span]
"""

import math
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np
from ml_dtypes import float4_e2m1fn, float8_e4m3fn
from numpy.typing import NDArray

from openllm.kernels.blocks import Blocks
from openllm.kernels.formats import SPAN
from openllm.kernels.matrix import FLOAT_FORMATS, WIDEST_GROUP, Matrix, pack_fp8
from openllm.kernels.memory import MXFP4
from openllm.weights.naming import Tensors
from openllm.weights.packed_file import slabs_of
from openllm_core.exceptions import ModelLoadError, UnsupportedError

TENSORS = ("weight", "weight_scale", "weight_scale_inv", "blocks", "exponents")
UNUSED_SCALES = (
    *("activation_scale", ".input_scale", ".input_scale_ub", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)
"""They serve to round activations and the KV cache to FP8, and we round neither."""
_EXPONENT_BIAS = 127


@attrs.frozen
class Fp8Matrix:
    _tensors: Tensors
    _module: str
    _scales: str
    _block: tuple[int, int]
    shape: tuple[int, int]
    bits = 8

    def layout(self) -> tuple[str, int]:
        return "fp8", self._group_size

    def slabs(self, all_rows: range) -> Iterator[Matrix]:
        for codes, scales in self._read(all_rows, self._group_size):
            yield pack_fp8(codes.view(np.uint8), scales, self._group_size)

    def widened_slabs(self, all_rows: range) -> Iterator[NDArray[np.float32]]:
        return (codes.astype(np.float32) * scales for codes, scales in self._read(all_rows, 1))

    @property
    def _group_size(self) -> int:
        return WIDEST_GROUP if self._block[1] >= self.shape[1] else math.gcd(self._block[1], WIDEST_GROUP)

    def _read(self, all_rows: range, group_size: int) -> Iterator[tuple[NDArray[Any], NDArray[np.float32]]]:
        """Each slab's codes, and its scales as [output, group]."""
        scales = _typed(self._tensors, self._scales, slice(None), *FLOAT_FORMATS).astype(np.float32)
        scales = scales.reshape(-(-self.shape[0] // self._block[0]), -1)
        columns = np.arange(0, self.shape[1], group_size) // self._block[1]
        for rows in slabs_of(all_rows, self.shape[1]):
            codes = _typed(self._tensors, f"{self._module}.weight", slice(rows.start, rows.stop), float8_e4m3fn)
            yield codes, scales[np.array(rows) // self._block[0]][:, columns]


@attrs.frozen
class Mxfp4Matrix:
    _tensors: Tensors
    _module: str
    shape: tuple[int, int]
    bits = 4

    def layout(self) -> str:
        return "mxfp4"

    def slabs(self, all_rows: range) -> Iterator[Matrix]:
        return (Blocks(MXFP4, codes, exponents).pack() for codes, exponents in self._read(all_rows))

    def widened_slabs(self, all_rows: range) -> Iterator[NDArray[np.float32]]:
        for codes, exponents in self._read(all_rows):
            powers = np.repeat(exponents.astype(np.int32) - _EXPONENT_BIAS, SPAN, axis=1)
            yield np.ldexp(codes.view(float4_e2m1fn).astype(np.float32), powers)

    def _read(self, all_rows: range) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.uint8]]]:
        for rows in slabs_of(all_rows, self.shape[1]):
            blocks, exponents = (
                _typed(self._tensors, f"{self._module}.{name}", slice(rows.start, rows.stop), np.uint8)
                for name in ("blocks", "exponents")
            )
            yield np.stack([blocks & 15, blocks >> 4], axis=-1).reshape(len(rows), -1), exponents


def small_float_matrices(tensors: Tensors, block: tuple[int, int]) -> dict[str, Fp8Matrix | Mxfp4Matrix]:
    """By module. `block` is the (outputs, inputs) that share an FP8 scale, where the scales' shape leaves a doubt."""
    matrices: dict[str, Fp8Matrix | Mxfp4Matrix] = {}
    for name, shape in tensors.shapes.items():
        module, _, tensor = name.rpartition(".")
        if tensor in ("weight_scale", "weight_scale_inv"):
            matrices[module] = _fp8_matrix(tensors, module, name, block)
        elif tensor == "exponents":
            if len(shape) != 2 or tensors.shapes.get(f"{module}.blocks") != (*shape, SPAN // 2):
                raise _misfit(module)
            matrices[module] = Mxfp4Matrix(tensors, module, (shape[0], shape[1] * SPAN))
    return matrices


def _fp8_matrix(tensors: Tensors, module: str, scales: str, block: tuple[int, int]) -> Fp8Matrix:
    shape, counts = tensors.shapes.get(f"{module}.weight", ()), (*tensors.shapes[scales], 1, 1)
    if len(shape) != 2 or len(counts) > 4 or 0 in (*shape, *counts):
        raise _misfit(module)
    sizes = [
        usual if count > 1 and -(-size // usual) == count else size // count if size % count == 0 else 0
        for size, count, usual in zip(shape, counts, block, strict=False)
    ]
    if 0 in sizes:
        raise _misfit(module)
    return Fp8Matrix(tensors, module, scales, (sizes[0], sizes[1]), (shape[0], shape[1]))


def _typed(tensors: Tensors, name: str, rows: slice, *dtypes: Any) -> NDArray[Any]:
    array = tensors.read(name, rows)
    if array.dtype not in dtypes:
        raise UnsupportedError(f"{name} is stored as {array.dtype}")
    return array


def _misfit(module: str) -> ModelLoadError:
    return ModelLoadError(f"The scales of {module} do not fit its weights. Download or save the model again.")
