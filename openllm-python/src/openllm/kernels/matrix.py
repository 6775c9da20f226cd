"""How a weight matrix lies in memory.

It is cut into panels of 16 outputs. A panel is one contiguous run that holds, input by input, a tile row of weights,
so a product streams through it once. The layout is the same on every processor.

A quantised panel is a run of groups. A weight is `scale * (code - zero)`, and a group is

    16 float16 scales | 16 zero points, a byte each | the codes of `group_size` inputs

Codes lie four inputs to a 32-bit lane. At 4 bits, a span of 32 inputs has its first 16 in the low nibbles and
the rest in the high ones, and a zero point counts in sixteenths.

An MXFP4 group has 16 exponents, a byte each, and then one span's codes. An FP8 group has 16 float32 scales, and then a
row of 16 bytes for each input.
"""

from typing import Any, TypeAlias

import attrs
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from openllm.kernels.memory import BFLOAT16, FLOAT16, FLOAT32, FP8, INT4, INT8, MXFP4
from openllm.kernels.tiles import LANES

SPAN = 32
"""Inputs that share one activation scale. A group is a whole number of spans."""
GROUP_HEADER_BYTES = 3 * LANES
HEADER_BYTES = {INT8: GROUP_HEADER_BYTES, INT4: GROUP_HEADER_BYTES, MXFP4: LANES, FP8: 4 * LANES}
FORMAT_BITS = {FLOAT32: 32, FLOAT16: 16, BFLOAT16: 16, INT8: 8, FP8: 8, INT4: 4, MXFP4: 4}
INTEGER_FORMATS = (INT8, INT4, MXFP4)
"""Their products take activations that are rounded to bytes."""
WIDEST_GROUP = 128

FLOAT_FORMATS = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16, np.dtype(bfloat16): BFLOAT16}

_FIELDS = ("panels", "num_panels", "panel_bytes", "depth", "group_size", "bias", "order", "multiply", "prepare")
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS])
MatrixRecord: TypeAlias = Any
"""A `Matrix` as kernels see it, with addresses for arrays and for its format's routines, and 0 for None."""


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@attrs.frozen(eq=False)
class Matrix:
    """Packed weights. Outputs are padded with zeros to whole panels, and quantised inputs to whole groups."""

    panels: NDArray[np.uint8]
    format: int
    group_size: int = 0
    bias: NDArray[np.float32] | None = None
    """Padded like the outputs."""
    order: NDArray[np.int32] | None = None
    """The input that each packed position stands for, where a quantiser has reordered them."""

    @property
    def width(self) -> int:
        return len(self.panels) * LANES

    @property
    def depth(self) -> int:
        size = self.group_size or 1
        group_bytes = HEADER_BYTES.get(self.format, 0) + size * LANES * FORMAT_BITS[self.format] // 8
        return int(self.panels.shape[1]) // group_bytes * size


def address(array: NDArray[Any] | None) -> int:
    return 0 if array is None else array.ctypes.data


def padded(array: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """The array, with zeros added to make each axis a multiple."""
    extra = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, extra) if any(after for _, after in extra) else array


def aligned_zeros(num_rows: int, width: int) -> NDArray[np.float32]:
    """Zeros that start on a cache line, so that no tile straddles two."""
    memory = np.zeros(num_rows * width + LANES, np.float32)
    start = -address(memory) // memory.itemsize % LANES
    return memory[start : start + num_rows * width].reshape(num_rows, width)


def as_panels(array: NDArray[Any]) -> NDArray[Any]:
    """[output, input] as [panel, input, lane]."""
    return padded(array, LANES, 1).reshape(-1, LANES, array.shape[1]).swapaxes(1, 2)


def _as_bytes(array: NDArray[Any], num_leading_axes: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(*array.shape[:num_leading_axes], -1).view(np.uint8)


def pack_floats(weights: NDArray[Any]) -> Matrix:
    """Pack [output, input] weights without changing a bit of them."""
    format = FLOAT_FORMATS[weights.dtype]
    panels = as_panels(weights.view(f"u{weights.itemsize}"))
    if format == BFLOAT16:
        panels = panels[..., np.arange(LANES).reshape(2, -1).T.ravel()]
    return Matrix(_as_bytes(panels, 1), format)


def pack_codes(
    codes: NDArray[np.uint8], scales: NDArray[Any], zeros: NDArray[Any], bits: int, group_size: int
) -> Matrix:
    """Pack codes [panel, input, lane] with their scales and zero points [panel, group, lane]."""
    zero_bytes = np.rint(zeros.astype(np.float32) * 2 ** (8 - bits)).astype(np.uint8)
    groups = in_groups(scales.astype(np.float16), zero_bytes, _lanes_of(codes, bits, group_size))
    return Matrix(groups, INT4 if bits == 4 else INT8, group_size)


def pack_mxfp4(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Matrix:
    """Pack E2M1 codes [output, input] with their exponents [output, span]."""
    return Matrix(in_groups(as_panels(exponents), _lanes_of(as_panels(codes), 4, SPAN)), MXFP4, SPAN)


def pack_fp8(codes: NDArray[np.uint8], scales: NDArray[np.float32], group_size: int) -> Matrix:
    """Pack E4M3 bytes [output, input] with their scales [output, group]."""
    has_nan = (codes & 0x7F == 0x7F).any(axis=1, keepdims=True)  # The kernel would read that code as a number.
    headers = as_panels(np.where(has_nan, np.float32(np.nan), scales * 256))
    rows = as_panels(padded(codes, 1, group_size)).reshape(*headers.shape[:2], -1)
    return Matrix(in_groups(headers, rows), FP8, group_size)


def _lanes_of(codes: NDArray[np.uint8], bits: int, group_size: int) -> NDArray[np.uint8]:
    """Codes [panel, input, lane] in the order of a group's bytes, as [panel, group, ...]."""
    quads = padded(codes, 1, group_size, 1).reshape(len(codes), -1, group_size // SPAN, SPAN // 4, 4, LANES)
    if bits == 4:
        quads = quads[:, :, :, : SPAN // 8] | quads[:, :, :, SPAN // 8 :] << 4
    return quads.swapaxes(-1, -2)


def in_groups(*parts: NDArray[Any]) -> NDArray[np.uint8]:
    return _as_bytes(np.concatenate([_as_bytes(part, 2) for part in parts], axis=2), 1)
