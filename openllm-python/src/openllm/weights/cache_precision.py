"""Whether a layer's keys and values may be cached in float16, judged from its weights.

float16 keeps 11 bits of a number between 2^-14 and 65,504. An RMSNorm gives a vector whose channels have a mean square
of 1, so the length of a row of weights is the usual size of its output, and sqrt(hidden size) times that is the most.
"""

from typing import Any, NamedTuple, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

Vector: TypeAlias = NDArray[Any]

_LARGEST = 2.0**15
"""Half of float16's range, which leaves room for quantised weights."""
_LEAST_NORMAL = 2.0**-14
"""Any smaller number is rounded as coarsely as this one."""
_LARGEST_SCORE_TERMS = 12
"""A score is off by 2^-11 of the size of its terms. SmolLM2's reach 10, and at 16 a logprob can move by 0.02."""
_LARGEST_VALUE_RATIO = 4
"""Of the size of what is rounded to the size of what tells one token's value from another's."""


class Projection(NamedTuple):
    """What makes queries, keys or values, by channel."""

    lengths: Vector
    """Of the rows of weights, times the gains of the norm before them."""
    bias: Vector | float = 0.0
    gain: Vector | None = None
    """Of a norm on each head after it."""


@attrs.frozen(kw_only=True)
class AttentionWeights:
    hidden_size: int
    head_size: int
    num_rotary_pairs: int
    """Channel `i` of a head turns with channel `i + num_rotary_pairs`."""
    rope_amplitude: float = 1.0
    scale: float | None = None
    """Of the scores, if it is not the usual one."""
    query: Projection
    key: Projection
    value: Projection
    output_lengths: Vector
    """Of the columns of the output projection."""

    @np.errstate(all="ignore")  # Sizes that are not finite fail the comparisons, as they should.
    def suit_float16(self) -> bool:
        queries, keys = (self._turned(self._usual(each)) for each in (self.query, self.key))
        peak = np.max([self._turned(self._largest(self.key)).max(), self._largest(self.value).max()])
        terms = queries.reshape(len(keys), -1, self.head_size) * keys[:, None].clip(_LEAST_NORMAL)
        score_terms = np.linalg.norm(terms, axis=-1).max() * (self.scale or self.head_size**-0.5)

        readers = np.linalg.norm(self.output_lengths.reshape(len(keys), -1, self.head_size), axis=1).ravel()
        rounded = np.linalg.norm(readers * self._usual(self.value).ravel().clip(_LEAST_NORMAL))
        varying_share = np.nan_to_num(
            self.value.lengths / np.hypot(self.value.lengths, self.value.bias, dtype=np.float64)
        )
        varying = np.linalg.norm(readers * self._usual(self.value).ravel() * varying_share)
        is_precise = score_terms <= _LARGEST_SCORE_TERMS and rounded <= _LARGEST_VALUE_RATIO * varying < np.inf
        return bool(peak <= _LARGEST and is_precise)

    def _usual(self, projection: Projection) -> Vector:
        """As [head, channel]."""
        sizes: Vector = np.hypot(projection.lengths, projection.bias, dtype=np.float64).reshape(-1, self.head_size)
        if projection.gain is not None:
            sizes *= np.abs(projection.gain) / np.sqrt(np.square(sizes).mean(-1, keepdims=True) + 1e-30)
        return sizes

    def _largest(self, projection: Projection) -> Vector:
        """As [head, channel]. No input gives more."""
        if projection.gain is not None:
            return np.asarray(np.abs(projection.gain)[None] * np.sqrt(self.head_size))
        sizes = projection.lengths * np.sqrt(self.hidden_size) + np.abs(projection.bias)
        return np.asarray(sizes).reshape(-1, self.head_size)

    def _turned(self, sizes: Vector) -> Vector:
        """RoPE may turn all of a pair into either channel, so each pair is one channel here and the other is 0."""
        count, turned = self.num_rotary_pairs, sizes.copy()
        turned[:, :count] = np.hypot(sizes[:, :count], sizes[:, count : 2 * count]) * abs(self.rope_amplitude)
        turned[:, count : 2 * count] = 0
        return turned


@np.errstate(all="ignore")
def row_lengths(weights: NDArray[Any], gain: Vector | float = 1.0) -> Vector:
    return np.asarray(np.linalg.norm(weights.astype(np.float32) * gain, axis=1))


@np.errstate(all="ignore")
def product_row_lengths(left: NDArray[Any], right: NDArray[Any]) -> Vector:
    """Of `left @ right`, which is never formed: it may be a LoRA's whole change."""
    left, right = left.astype(np.float64), right.astype(np.float64)
    return np.asarray(np.sqrt(np.abs((left @ (right @ right.T) * left).sum(1))))
