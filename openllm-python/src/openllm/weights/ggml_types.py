"""ggml's quantised types, moved into the kernels' layout with every value unchanged.

A row of a tensor is a run of blocks. Each reader below takes the fields of one type's blocks apart.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels import formats
from openllm.kernels.blocks import Blocks
from openllm.kernels.matrix import Matrix
from openllm.kernels.memory import MXFP4
from openllm.weights.packed_file import slabs_of

Bytes: TypeAlias = NDArray[np.uint8]


class _Numbers(NamedTuple):
    """Each as [block, number]."""

    codes: Bytes
    scale: NDArray[Any]
    minimum: NDArray[np.float16] | None = None
    steps: Bytes | None = None


def _split(field: Bytes, bits: int, stretch: int) -> Bytes:
    """Numbers of so many bits. Each `stretch` of bytes gives its lowest bits first, and then the next higher ones."""
    word = np.dtype(f"u{min(stretch, 8)}")
    words, mask = np.ascontiguousarray(field).view(word), ((1 << bits) - 1) * (256**word.itemsize // 255)
    parts = [(words >> shift & mask).view(f"V{stretch}") for shift in range(0, 8, bits)]
    return np.stack(parts, axis=-1).view(np.uint8).reshape(len(field), -1)


def _half(field: Bytes) -> NDArray[np.float16]:
    return np.ascontiguousarray(field).view(np.float16)


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    return _split(low, 4, 16) | np.unpackbits(high, axis=1, bitorder="little") * np.uint8(16)


def _six_bit_pairs(field: Bytes) -> Bytes:
    """Eight steps of the scale and eight of the minimum. The last four of each borrow bits of the first four."""
    first = field[:, :8].reshape(-1, 2, 4)
    last = _split(field[:, 8:], 4, 4).reshape(-1, 2, 4) | first >> 6 << 4
    return np.concatenate([first & 63, last], axis=2).reshape(-1, 16).astype(np.uint8)


def _q8_0(scale: Bytes, codes: Bytes) -> _Numbers:
    return _Numbers(codes ^ np.uint8(128), _half(scale))


def _q4_0(scale: Bytes, codes: Bytes) -> _Numbers:
    return _Numbers(_split(codes, 4, 16), _half(scale))


def _q4_1(scale: Bytes, minimum: Bytes, codes: Bytes) -> _Numbers:
    return _Numbers(_split(codes, 4, 16), _half(scale), _half(minimum))


def _q5_0(scale: Bytes, high: Bytes, low: Bytes) -> _Numbers:
    return _Numbers(_five_bits(high, low), _half(scale))


def _q5_1(scale: Bytes, minimum: Bytes, high: Bytes, low: Bytes) -> _Numbers:
    return _Numbers(_five_bits(high, low), _half(scale), _half(minimum))


def _q2_k(steps: Bytes, codes: Bytes, scale: Bytes, depth: Bytes) -> _Numbers:
    return _Numbers(_split(codes, 2, 32), _half(scale), -_half(depth), _split(steps, 4, 16))


def _q3_k(high: Bytes, low: Bytes, low_steps: Bytes, high_steps: Bytes, scale: Bytes) -> _Numbers:
    steps = _split(low_steps, 4, 8) | _split(high_steps, 2, 4) * np.uint8(16)
    return _Numbers(_split(low, 2, 32) | _split(high, 1, 32) * np.uint8(4), _half(scale), None, steps)


def _q4_k(scale: Bytes, depth: Bytes, steps: Bytes, codes: Bytes) -> _Numbers:
    return _Numbers(_split(codes, 4, 32), _half(scale), -_half(depth), _six_bit_pairs(steps))


def _q5_k(scale: Bytes, depth: Bytes, steps: Bytes, high: Bytes, low: Bytes) -> _Numbers:
    codes = _split(low, 4, 32) | _split(high, 1, 32) * np.uint8(16)
    return _Numbers(codes, _half(scale), -_half(depth), _six_bit_pairs(steps))


def _q6_k(low: Bytes, high: Bytes, steps: Bytes, scale: Bytes) -> _Numbers:
    codes = _split(low, 4, 64) | _split(high, 2, 32) * np.uint8(16)
    return _Numbers(codes, _half(scale), None, steps ^ np.uint8(128))


def _iq4_xs(scale: Bytes, high_steps: Bytes, low_steps: Bytes, codes: Bytes) -> _Numbers:
    steps = _split(low_steps, 4, 1) | _split(high_steps, 2, 1) * np.uint8(16)
    return _Numbers(_split(codes, 4, 16), _half(scale), None, steps)


def _mxfp4(exponent: Bytes, codes: Bytes) -> _Numbers:
    return _Numbers(_split(codes, 4, 16), exponent)


class _Type(NamedTuple):
    format: int
    read: Callable[..., _Numbers]
    field_bytes: tuple[int, ...]


_TYPES = {
    2: _Type(formats.Q4_0, _q4_0, (2, 16)),
    3: _Type(formats.Q4_1, _q4_1, (2, 2, 16)),
    6: _Type(formats.Q5_0, _q5_0, (2, 4, 16)),
    7: _Type(formats.Q5_1, _q5_1, (2, 2, 4, 16)),
    8: _Type(formats.Q8_0, _q8_0, (2, 32)),
    10: _Type(formats.Q2_K, _q2_k, (16, 64, 2, 2)),
    11: _Type(formats.Q3_K, _q3_k, (32, 64, 8, 4, 2)),
    12: _Type(formats.Q4_K, _q4_k, (2, 2, 12, 128)),
    13: _Type(formats.Q5_K, _q5_k, (2, 2, 12, 32, 128)),
    14: _Type(formats.Q6_K, _q6_k, (128, 64, 16, 2)),
    20: _Type(formats.IQ4_NL, _q4_0, (2, 16)),
    23: _Type(formats.IQ4_XS, _iq4_xs, (2, 2, 4, 128)),
    39: _Type(MXFP4, _mxfp4, (1, 16)),
}

BLOCKS: Mapping[int, tuple[int, int]] = {
    type_id: (formats.LAYOUTS[each.format].group_size, sum(each.field_bytes)) for type_id, each in _TYPES.items()
}
"""By ggml's number for a quantised type that the kernels take: the weights in a block, and its bytes."""


def _blocks(type_id: int, raw: Bytes) -> Blocks:
    format, read, field_bytes = _TYPES[type_id]
    codes, scale, minimum, steps = read(*np.hsplit(raw.reshape(-1, sum(field_bytes)), np.cumsum(field_bytes[:-1])))
    return Blocks(
        format,
        codes.reshape(len(raw), -1),
        scale.reshape(len(raw), -1),
        None if minimum is None else minimum.reshape(len(raw), -1),
        None if steps is None else steps.reshape(len(raw), -1, steps.shape[1]),
    )


def widen(type_id: int, raw: Bytes) -> NDArray[np.float32]:
    """Rows of blocks, as the weights [row, input] that they stand for."""
    return _blocks(type_id, raw).widen()


@attrs.frozen(eq=False)
class BlockMatrix:
    type_id: int
    shape: tuple[int, int]
    read: Callable[[range], Bytes]
    """The bytes of some outputs, as [output, byte]."""
    order: NDArray[np.int32] | None = None
    """The model's input that each stored column stands for."""

    @property
    def bits(self) -> int:
        return formats.LAYOUTS[_TYPES[self.type_id].format].bits

    def layout(self) -> Hashable:
        return "ggml", self.type_id, None if self.order is None else self.order.tobytes()

    def slabs(self, all_rows: range) -> Iterator[Matrix]:
        order = None if self.order is None else self.order.astype(np.int32)
        return (attrs.evolve(blocks.pack(), order=order) for blocks in self._blocks(all_rows))

    def widened_slabs(self, all_rows: range) -> Iterator[NDArray[np.float32]]:
        columns = slice(None) if self.order is None else np.argsort(self.order)
        return (blocks.widen()[:, columns] for blocks in self._blocks(all_rows))

    def _blocks(self, all_rows: range) -> Iterator[Blocks]:
        for rows in slabs_of(all_rows, self.shape[1]):
            yield _blocks(self.type_id, self.read(rows).reshape(len(rows), -1))
