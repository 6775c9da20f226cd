"""From one row of logits to a token. The cuts are those of transformers, in its order."""

import math
import random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.select import log_sum_exp, top_indices
from openllm_core.backend import Logprobs
from openllm_core.exceptions import GenerationError
from openllm_core.generation import GenerationConfig

Floats = NDArray[np.float32]

_GREEDY_BELOW = 1e-5
"""Colder than this, dividing by the temperature could overflow, and would leave one token anyway."""
_SHORT = 512
"""Up to this many candidates, sorting or summing them all is the quickest way."""
_HISTOGRAM_SHIFT = 18
"""Leaves a float32's exponent and five bits more: 32 bins for each doubling."""


class Candidates(NamedTuple):
    """The tokens that may still be drawn."""

    token_ids: NDArray[np.int64] | None
    """None for the whole vocabulary."""
    gaps: Floats
    """How far each logit lies below the best, after temperature. Never negative."""
    weights: Floats
    """`exp(-gaps)`: probabilities, but for a common factor."""

    def where(self, keep: NDArray[np.bool_]) -> "Candidates":
        kept = keep.nonzero()[0]
        token_ids = kept if self.token_ids is None else self.token_ids[kept]
        return Candidates(token_ids, self.gaps[kept], self.weights[kept])


class Sampler:
    """Draws one choice's tokens.

    Each token takes exactly one number from the choice's own generator, so batching, preemption and speculation
    do not change what a seed gives.
    """

    def __init__(self, config: GenerationConfig, index: int) -> None:
        self._config = config
        self.is_greedy = config.temperature < _GREEDY_BELOW
        self._random = random.Random(None if config.seed is None else f"{config.seed}/{index}")

    def sample(self, logits: Floats) -> int:
        if self.is_greedy:
            token_id = int(logits.argmax())
            _check_best(logits[token_id])
            return token_id
        token_ids, _, weights = candidates(logits, self._config)
        drawn = _draw(weights, self._random.random())
        return drawn if token_ids is None else int(token_ids[drawn])


def candidates(logits: Floats, config: GenerationConfig) -> Candidates:
    left = _top_k(logits, config.top_k, config.temperature)
    if config.top_p < 1:
        left = _top_p(left, config.top_p)
    if config.min_p > 0:
        left = _at_least(left, config.min_p)
    if config.typical_p < 1:
        left = _typical(left, config.typical_p)
    if 0 < config.epsilon_cutoff < 1:
        left = _at_least(left, config.epsilon_cutoff * float(left.weights.sum()))
    if 0 < (eta := config.eta_cutoff) < 1:
        total = float(left.weights.sum())
        entropy = _mean_gap(left) + math.log(total)
        left = _at_least(left, min(eta, math.sqrt(eta) * math.exp(-entropy)) * total)
    return left


def logprobs_at(logits: Floats, token_id: int, num_likeliest: int) -> Logprobs:
    """Return the log-probabilities of the likeliest tokens, in order, and of `token_id`."""
    normalizer = normalizer_of(logits)
    token_ids = top_indices(logits, min(num_likeliest, len(logits))).tolist() if num_likeliest else []
    token_ids.append(token_id)
    return dict(zip(token_ids, (logits[token_ids] - normalizer).tolist(), strict=True))


def normalizer_of(logits: Floats) -> float:
    """What to take from the model's logits to get log-probabilities."""
    normalizer = log_sum_exp(logits)
    _check_best(normalizer)
    return normalizer


def _check_best(logit: float | np.float32) -> None:
    if logit == -math.inf:
        raise GenerationError("No token is left to choose: the request's bans and constraint forbid them all.")
    if not math.isfinite(logit):
        raise GenerationError(
            "The model's logits are not finite. Try dtype float32 with kv_cache_dtype auto, or undamaged weights."
        )


def _top_k(logits: Floats, k: int, temperature: float) -> Candidates:
    token_ids = top_indices(logits, k) if 0 < k < len(logits) else None
    scores = logits if token_ids is None else logits[token_ids]
    best = logits.max()  # Of all, since a NaN is never among the top k.
    _check_best(best)
    gaps = best - scores
    if temperature != 1:
        gaps /= temperature
    return Candidates(token_ids, gaps, np.exp(-gaps))


def _top_p(left: Candidates, top_p: float) -> Candidates:
    total = float(left.weights.sum())
    if len(left.weights) > _SHORT:
        # Tokens this light cannot add up to what is cut off, even all together. They are most of a vocabulary.
        left = _at_least(left, (1 - top_p) * total / len(left.weights))
    return left.where(left.gaps <= _key_that_covers(left.gaps, left.weights, top_p * total))


def _typical(left: Candidates, typical_p: float) -> Candidates:
    # A token's surprisal differs from the entropy by as much as its gap differs from the mean gap.
    distances = np.abs(left.gaps - _mean_gap(left))
    return left.where(distances <= _key_that_covers(distances, left.weights, typical_p * float(left.weights.sum())))


def _at_least(left: Candidates, weight: float) -> Candidates:
    return left.where(left.weights >= min(weight, float(left.weights.max())))


def _mean_gap(left: Candidates) -> float:
    finite_gaps = np.minimum(left.gaps, 1e3)  # a banned token would add 0 * inf
    return float((left.weights * finite_gaps).sum() / left.weights.sum())


def _key_that_covers(keys: Floats, weights: Floats, mass: float) -> np.float32:
    """Return the least key at which the weights, taken in the order of their keys, add up to `mass`."""
    if len(keys) > _SHORT:
        # Floats that are not negative are ordered like their bits, so a histogram finds the one bin to sort.
        bins = keys.view(np.int32) >> _HISTOGRAM_SHIFT
        covered = np.bincount(bins, weights).cumsum()
        mass = min(mass, covered[-1])
        last = covered.searchsorted(mass) if mass else bins.min()
        mass -= covered[last - 1] if last else 0
        in_bin = (bins == last).nonzero()[0]
        keys, weights = keys[in_bin], weights[in_bin]
    order = keys.argsort()
    place = int(weights[order].cumsum(dtype=np.float64).searchsorted(mass))
    key: np.float32 = keys[order[min(place, len(order) - 1)]]
    return key


def _draw(weights: Floats, uniform: float) -> int:
    """Return the index at which the running sum of the weights passes `uniform` times their total."""
    if len(weights) <= _SHORT:
        covered = weights.cumsum(dtype=np.float64)
        return int(covered.searchsorted(uniform * covered[-1], "right"))
    # A running sum is not vectorised, so find the right stretch first.
    sums = np.add.reduceat(weights, np.arange(0, len(weights), _SHORT))
    covered = sums.cumsum(dtype=np.float64)
    target = uniform * covered[-1]
    stretch = int(covered.searchsorted(target, "right"))
    within = 1 - max((covered[stretch] - target) / sums[stretch], 1e-12)
    start = stretch * _SHORT
    return start + _draw(weights[start : start + _SHORT], max(within, 0.0))
