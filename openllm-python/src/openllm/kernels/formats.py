"""The integer formats. One description covers them all, and the kernels are generated from it.

A row of weights is cut into groups, and a group into runs. With whatever a format lacks left out, a weight is

    scale * (step - step_zero) * (table[code] - zero)  +  minimum * minimum_step

A group has the scale and the minimum, and each of its runs the two steps. In place of a minimum, a group may have a
zero point of its own. A format with the name of a ggml type holds that type's numbers, in another order.
"""

from typing import Literal, NamedTuple

from openllm.kernels.memory import INT4, INT8, MXFP4
from openllm.kernels.tiles import LANES

SPAN = 32
"""Inputs whose codes are stored together. A group is a whole number of spans."""

Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS = range(MXFP4 + 1, MXFP4 + 13)
INT5, INT6, INT6_K, BRISK_INT8 = range(IQ4_XS + 1, IQ4_XS + 5)


class Layout(NamedTuple):
    bits: int
    zero: int = 0
    offset: Literal["zero point", "minimum"] | None = None
    """A zero point is a byte, whose bits beyond those of a code are a fraction. A minimum is a float16."""
    group_size: int = SPAN
    """0 if each matrix has its own."""
    run: int = SPAN
    step_bits: int = 0
    step_zero: int = 0
    table: tuple[int, ...] = ()
    has_exponents: bool = False
    """Then a scale is a byte `e` that stands for `2 ** (e - 128)`, and not a float16."""
    limited_pairs: int = 0
    """So many pairs of neighbouring activations, four places apart, must fit a byte together, whichever of them are
    added up. AVX2 then needs fewer instructions, and each doubling makes the activations' steps about a third wider."""

    @property
    def top(self) -> int:
        """The largest number that a code stands for, before the zero is taken off."""
        return max(self.table, default=(1 << self.bits) - 1)

    @property
    def num_runs(self) -> int:
        """Those of a group that have scales of their own."""
        return self.group_size // self.run if self.step_bits else 1

    @property
    def num_steps(self) -> int:
        return self.num_runs * (2 if self.offset else 1) if self.step_bits else 0

    @property
    def header_bytes(self) -> int:
        """Of a group in a panel."""
        offset_bytes = {"zero point": 1, "minimum": 2, None: 0}[self.offset]
        return LANES * ((1 if self.has_exponents else 2) + offset_bytes + self.num_steps * self.step_bits // 8)

    @property
    def span_bytes(self) -> int:
        return LANES * SPAN * self.bits // 8

    def bytes_per_weight(self, group_size: int) -> float:
        return self.bits / 8 + self.header_bytes / LANES / group_size


_TWICE_E2M1 = tuple(12 + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12))
_IQ4 = tuple(128 + value for value in (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

LAYOUTS = {
    INT8: Layout(8, offset="zero point", group_size=0, limited_pairs=1),
    BRISK_INT8: Layout(8, offset="zero point", group_size=0, limited_pairs=4),  # The same weights, for encoders.
    INT4: Layout(4, offset="zero point", group_size=0),
    INT5: Layout(5, offset="zero point", group_size=0),
    INT6: Layout(6, offset="zero point", group_size=0),
    INT6_K: Layout(6, offset="minimum", group_size=256, step_bits=6),
    MXFP4: Layout(4, zero=12, table=_TWICE_E2M1, has_exponents=True),
    Q8_0: Layout(8, zero=128),
    Q4_0: Layout(4, zero=8),
    Q4_1: Layout(4, offset="minimum"),
    Q5_0: Layout(5, zero=16),
    Q5_1: Layout(5, offset="minimum"),
    Q2_K: Layout(2, offset="minimum", group_size=256, run=16, step_bits=4),
    Q3_K: Layout(3, zero=4, group_size=256, run=16, step_bits=6, step_zero=32),
    Q4_K: Layout(4, offset="minimum", group_size=256, step_bits=6),
    Q5_K: Layout(5, offset="minimum", group_size=256, step_bits=6),
    Q6_K: Layout(6, zero=32, group_size=256, run=16, step_bits=8, step_zero=128),
    IQ4_NL: Layout(4, zero=128, table=_IQ4),
    IQ4_XS: Layout(4, zero=128, table=_IQ4, group_size=256, step_bits=8, step_zero=32),
}
WITH_ZERO_POINTS = {4: INT4, 5: INT5, 6: INT6, 8: INT8}
WITH_STEPS = {4: Q4_K, 5: Q5_K, 6: INT6_K}
"""These two are what we round weights to, by bits."""


def planes(bits: int) -> list[tuple[int, int]]:
    """Numbers are stored in parts of 8, 4, 2 or 1 bits, which fill bytes evenly. Each part's width and lowest bit."""
    widths = [width for width in (8, 4, 2, 1) if bits & width]
    return [(width, sum(widths[:index])) for index, width in enumerate(widths)]
