"""Rotary position embeddings, with the scalings that checkpoints use."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from openllm_core.exceptions import UnsupportedError

Frequencies: TypeAlias = NDArray[Any]
"""float32, one for each pair of a head's dimensions."""

_PARAMETERS = frozenset(
    {"rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings"}
    | {"low_freq_factor", "high_freq_factor", "short_factor", "long_factor"}
    | {"attention_factor", "beta_fast", "beta_slow", "truncate"}
)


class Rope(NamedTuple):
    frequencies: Frequencies
    amplitude: float = 1.0
    reach: int | None = None
    """The length past which the model switches to other frequencies, for all of its tokens."""

    def tables(self, positions: list[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        # float32 throughout, as in transformers: at far positions its rounding is part of the model.
        angles = np.multiply.outer(np.array(positions, np.float32), self.frequencies)
        return np.cos(angles) * self.amplitude, np.sin(angles) * self.amplitude


def read_rope(config: Mapping[str, Any], head_size: int) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    given = {name: value for name, value in given.items() if value is not None}
    if unknown := given.keys() - _PARAMETERS:
        raise UnsupportedError(f"it does not know the RoPE parameter {min(unknown)}")
    longest = config["max_position_embeddings"]
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | given
    rope["original"] = config.get("original_max_position_embeddings") or given.get(
        "original_max_position_embeddings", longest
    )
    rope.setdefault("factor", longest / rope["original"])
    kind = rope.get("rope_type", rope.get("type", "default"))
    if config["model_type"] == "phi3" and kind in ("su", "yarn"):
        kind = "longrope"
    if kind not in _SCALINGS:
        raise UnsupportedError(f"it does not know {kind} RoPE")
    size = int(head_size * rope["partial_rotary_factor"])
    if size % 2 or (size != head_size and config["model_type"] != "phi3"):
        raise UnsupportedError(f"it cannot rotate {size} of a head's {head_size} dimensions")
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    return _SCALINGS[kind](1 / (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32), rope)


def _blend(frequencies: Frequencies, factor: float, kept: NDArray[Any]) -> Frequencies:
    """Slow each frequency down by `factor`, but for the share of it that is kept."""
    kept = kept.clip(0, 1)
    return np.asarray(frequencies * kept + frequencies / factor * (1 - kept), np.float32)


def _llama3(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    turns = rope["original"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return Rope(_blend(frequencies, rope["factor"], (turns - low) / (high - low) if high > low else turns > low))


def _yarn(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    def pair_that_turns(times: float) -> float:
        return len(frequencies) * math.log(rope["original"] / (2 * math.pi * times), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    kept = 1 - (np.arange(len(frequencies)) - first) / (last - first or 0.001)
    amplitude = rope.get("attention_factor", 1 + 0.1 * math.log(max(rope["factor"], 1)))
    return Rope(_blend(frequencies, rope["factor"], kept), amplitude)


def _longrope(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    amplitude = rope.get("attention_factor", math.sqrt(1 + math.log(max(rope["factor"], 1), rope["original"])))
    return Rope(frequencies / np.array(rope["short_factor"], np.float32), amplitude, reach=rope["original"])


_SCALINGS: dict[str, Callable[[Frequencies, Mapping[str, Any]], Rope]] = {
    "default": lambda frequencies, rope: Rope(frequencies),
    "dynamic": lambda frequencies, rope: Rope(frequencies),  # It sets in only past max_position_embeddings.
    "linear": lambda frequencies, rope: Rope(frequencies / rope["factor"]),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
