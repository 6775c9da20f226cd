"""How a weight matrix lies in memory.

It is cut into panels of 16 outputs. A panel is one contiguous run that holds, input by input, a tile row of weights,
so a product streams through it once. The layout is the same on every processor.

A quantised panel is a run of groups, each a header and then the codes of `group_size` inputs. `blocks.py` describes
those of the integer formats. An FP8 group has 16 float32 scales, and then a row of 16 bytes for each input. A TABLE4
panel is one group: 16 rows of float32, which are what each output's codes stand for, and then eight codes to a lane.
"""

from typing import Any, TypeAlias

import attrs
import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

from openllm.kernels.formats import LAYOUTS
from openllm.kernels.memory import BFLOAT16, FLOAT16, FLOAT32, FP8, TABLE4
from openllm.kernels.tiles import LANES

HEADER_BYTES = {FP8: 4 * LANES, TABLE4: 16 * 4 * LANES} | {key: each.header_bytes for key, each in LAYOUTS.items()}
FORMAT_BITS = {FLOAT32: 32, FLOAT16: 16, BFLOAT16: 16, FP8: 8, TABLE4: 4}
FORMAT_BITS |= {key: each.bits for key, each in LAYOUTS.items()}
WIDEST_GROUP = 128
"""Of those that may be padded. A format with wider groups is only for matrices that they divide."""

FLOAT_FORMATS = {np.dtype(np.float32): FLOAT32, np.dtype(np.float16): FLOAT16, np.dtype(bfloat16): BFLOAT16}

_FIELDS = (
    "panels",
    "num_panels",
    "panel_bytes",
    "depth",
    "group_size",
    "bias",
    "order",
    "multiply",
    "prepare",
    "words",
)
MATRIX = np.dtype([(name, np.int64) for name in _FIELDS])
MatrixRecord: TypeAlias = Any
"""A `Matrix` as kernels see it, with addresses for arrays and for its format's routines, and 0 for None.

An integer product takes rows that `prepare` has rounded. `words` is the length of a row as the product takes it.
"""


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


def pack_fp8(codes: NDArray[np.uint8], scales: NDArray[np.float32], group_size: int) -> Matrix:
    """Pack E4M3 bytes [output, input] with their scales [output, group]."""
    has_nan = (codes & 0x7F == 0x7F).any(axis=1, keepdims=True)  # The kernel would read that code as a number.
    headers = as_panels(np.where(has_nan, np.float32(np.nan), scales * 256))
    rows = as_panels(padded(codes, 1, group_size)).reshape(*headers.shape[:2], -1)
    return Matrix(in_groups(headers, rows), FP8, group_size)


def pack_tables(words: NDArray[np.uint32], tables: NDArray[np.float32]) -> Matrix:
    """Pack 4-bit codes [output, word], the first in a word's lowest bits, with what they stand for [output, code]."""
    return Matrix(in_groups(as_panels(tables)[:, None], as_panels(words)[:, None]), TABLE4, 8 * words.shape[1])


def in_groups(*parts: NDArray[Any]) -> NDArray[np.uint8]:
    """Panels whose groups hold these parts in turn. Each is [panel, group, ...]."""
    return _as_bytes(np.concatenate([_as_bytes(part, 2) for part in parts], axis=2), 1)
