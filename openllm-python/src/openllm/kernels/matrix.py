"""How a weight matrix lies in memory.

It is cut into panels of 16 outputs. A panel is one contiguous run that holds, input by input, a tile row of weights,
so a product streams through it once. The layout is the same on every processor.

A quantised panel is a run of groups. A weight is `scale * (code - zero)`, and a group is

    16 float16 scales | 16 zero points, a byte each | the codes of `group_size` inputs

Codes lie four inputs to a 32-bit lane. At 4 bits, a span of 32 inputs has its first 16 in the low nibbles and
the rest in the high ones, and a zero point counts in sixteenths.
"""

from typing import Any, TypeAlias

import attrs
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from openllm.kernels.memory import BFLOAT16, FLOAT16, FLOAT32, INT4, INT8
from openllm.kernels.tiles import LANES

SPAN = 32
"""Inputs that share one activation scale. A group is a whole number of spans."""
GROUP_HEADER_BYTES = 3 * LANES
WIDEST_GROUP = 128

FLOAT_FORMATS = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16, np.dtype(bfloat16): BFLOAT16}

MATRIX = np.dtype(
    [
        (name, np.int64)
        for name in ("panels", "num_panels", "panel_bytes", "format", "depth", "group_size", "bias", "order")
    ]
)
MatrixRecord: TypeAlias = Any
"""A `Matrix` as kernels see it, with addresses for arrays and 0 for None."""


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
        panel_bytes: int = self.panels.shape[1]
        if not self.group_size:
            return panel_bytes // (LANES * (4 if self.format == FLOAT32 else 2))
        code_bytes = self.group_size * LANES // (2 if self.format == INT4 else 1)
        return panel_bytes // (GROUP_HEADER_BYTES + code_bytes) * self.group_size

    def record(self) -> MatrixRecord:
        """It is valid only while this matrix lives."""
        arrays = (address(self.bias), address(self.order))
        fields = (address(self.panels), *self.panels.shape, self.format, self.depth, self.group_size, *arrays)
        return np.array([fields], MATRIX)[0]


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
    num_panels, num_groups, _ = scales.shape
    quads = padded(codes, 1, group_size, 1).reshape(num_panels, num_groups, -1, SPAN // 4, 4, LANES)
    if bits == 4:
        quads = quads[:, :, :, : SPAN // 8] | quads[:, :, :, SPAN // 8 :] << 4
    zero_bytes = np.rint(zeros.astype(np.float32) * 2 ** (8 - bits)).astype(np.uint8)
    parts = [_as_bytes(part, 2) for part in (scales.astype(np.float16), zero_bytes, quads.swapaxes(-1, -2))]
    return Matrix(_as_bytes(np.concatenate(parts, axis=2), 1), INT4 if bits == 4 else INT8, group_size)
