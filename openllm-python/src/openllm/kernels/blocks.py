"""Quantised weights as plain arrays, on their way from a file or from the quantiser into panels.

A panel is a run of groups, and each of a group's rows holds one thing for all 16 outputs:

    scales | zero points or minimums | steps | the codes of each span

Codes and steps lie four to a 32-bit lane, which is a quad. Where they are narrower than a byte, later quads take the
higher bits of the same rows: at 4 bits a span has its first 16 inputs in the low nibbles and the rest in the high ones.
At 3, 5 and 6 bits, further rows hold the top bits in the same way.
"""

from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.formats import LAYOUTS, SPAN, WITH_ZERO_POINTS, planes
from openllm.kernels.matrix import Matrix, as_panels, in_groups, padded
from openllm.kernels.tiles import LANES


@attrs.frozen(eq=False)
class Blocks:
    format: int
    codes: NDArray[np.uint8]
    """As [output, input]. The last group may be short."""
    scales: NDArray[Any]
    """As [output, group], in the type that the format stores. So are the offsets."""
    offsets: NDArray[Any] | None = None
    steps: NDArray[np.uint8] | None = None
    """As [output, group, step]: those of the scale, and then those of the minimum."""
    group_size: int = attrs.field(default=attrs.Factory(lambda self: LAYOUTS[self.format].group_size, takes_self=True))

    def pack(self) -> Matrix:
        layout, num_groups = LAYOUTS[self.format], self.scales.shape[1]
        parts = [as_panels(each) for each in (self.scales, self.offsets) if each is not None]
        if self.steps is not None:
            parts.append(_in_planes(self.steps, layout.step_bits))
        spans = padded(self.codes, 1, self.group_size).reshape(len(self.codes), -1, SPAN)
        parts.append(_in_planes(spans, layout.bits).reshape(len(parts[0]), num_groups, -1))
        return Matrix(in_groups(*parts), self.format, self.group_size)

    @np.errstate(all="ignore")  # A scale that is not finite gives weights that are not, and the runner reports those.
    def widen(self) -> NDArray[np.float32]:
        """The weights, as [output, input]."""
        layout, shape = LAYOUTS[self.format], (*self.scales.shape, -1)
        values = np.array(layout.table or range(1 << layout.bits), np.float32) - layout.zero
        codes = padded(self.codes, 1, self.group_size).reshape(*self.scales.shape, layout.num_runs, -1)
        weights = values.take(codes) if layout.table else np.subtract(codes, layout.zero, dtype=np.float32)
        stored = np.ldexp(np.float32(1), self.scales.astype(np.int32) - 128) if layout.has_exponents else self.scales
        scales = stored.astype(np.float32).reshape(shape)
        offsets = None if self.offsets is None else self.offsets.astype(np.float32).reshape(shape)
        if self.steps is not None:
            scales = scales * (self.steps[..., : layout.num_runs].astype(np.float32) - layout.step_zero)
            offsets = None if offsets is None else offsets * self.steps[..., layout.num_runs :]
        if offsets is not None and layout.offset == "zero point":
            offsets = offsets * scales / -(1 << 8 - layout.bits)
        weights *= scales[..., None]
        if offsets is not None:
            weights += offsets[..., None]
        return weights.reshape(len(weights), -1)[:, : self.codes.shape[1]]


def with_zero_points(
    codes: NDArray[np.uint8], scales: NDArray[Any], zeros: NDArray[Any], bits: int, group_size: int
) -> Blocks:
    """Weights that are `scale * (code - zero)`."""
    zero_bytes = np.rint(zeros.astype(np.float32) * 2 ** (8 - bits)).astype(np.uint8)
    return Blocks(WITH_ZERO_POINTS[bits], codes, scales.astype(np.float16), zero_bytes, group_size=group_size)


def _in_planes(numbers: NDArray[np.uint8], bits: int) -> NDArray[np.uint32]:
    """Numbers [output, set, number] as [panel, set, row, lane]."""
    quads = np.ascontiguousarray(numbers).view(np.uint32)
    # With the quads' axis first, every operation below runs over long stretches of memory.
    quads = np.ascontiguousarray(padded(quads, LANES, 1, 1).reshape(-1, LANES, *quads.shape[1:]).transpose(3, 0, 2, 1))
    rows = []
    for width, lowest in planes(bits):
        parts = (quads >> lowest & ((1 << width) - 1) * 0x01010101).reshape(8 // width, -1, *quads.shape[1:])
        for index in range(1, len(parts)):
            parts[0] |= parts[index] << index * width
        rows.append(parts[0])
    return np.concatenate(rows).transpose(1, 2, 0, 3)
