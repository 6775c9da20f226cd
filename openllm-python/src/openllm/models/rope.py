"""Rotary position embeddings, with the scalings that checkpoints use."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from openllm.models.config_values import ROPE_PARAMETERS, typed_values, yarn_length
from openllm.models.family import Config, Family
from openllm_core.exceptions import UnsupportedError
from openllm_core.model_configs import bad_config

Frequencies: TypeAlias = NDArray[Any]
"""float32, one for each pair of a head's dimensions."""

_ORIGINAL = "original_max_position_embeddings"
_REQUIRED = {"linear": ("factor",), "llama3": ("low_freq_factor", "high_freq_factor"), "longrope": ("short_factor",)}


class Rope(NamedTuple):
    frequencies: Frequencies
    amplitude: float = 1.0
    reach: int | None = None
    """The length past which the model switches to other frequencies, for all of its tokens."""
    stretched_length: int = 0
    """The length that its scaling was made for, which a config's own length may not reflect."""

    def tables(self, positions: list[int]) -> tuple[NDArray[Any], NDArray[Any]]:
        # float32 throughout, as in transformers: at far positions its rounding is part of the model.
        angles = np.multiply.outer(np.array(positions, np.float32), self.frequencies)
        return np.cos(angles) * self.amplitude, np.sin(angles) * self.amplitude


def read_rope(config: Config, family: Family, head_size: int, file: Path) -> Rope:
    stored = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if stored.keys() & {"full_attention", "sliding_attention"}:
        raise UnsupportedError("it does not know RoPE parameters by layer type")
    given = {name: value for name, value in typed_values(stored, ROPE_PARAMETERS, file).items() if value is not None}
    longest = config["max_position_embeddings"]
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | given
    rope[_ORIGINAL] = config.get(_ORIGINAL) or given.get(_ORIGINAL, longest)
    rope.setdefault("factor", longest / rope[_ORIGINAL])
    kind = rope.get("rope_type", rope.get("type", "default"))
    kind = family.rope_synonyms.get(kind, kind)
    if kind not in _SCALINGS:
        raise UnsupportedError(f"it does not know {kind} RoPE")
    if missing := [name for name in _REQUIRED.get(kind, ()) if name not in given]:
        raise bad_config(file, f"{kind} RoPE lacks {missing[0]}")
    size = int(head_size * rope["partial_rotary_factor"])
    if not size or size % 2 or (size != head_size and not family.has_partial_rope):
        raise UnsupportedError(f"it cannot rotate {size} of a head's {head_size} dimensions")
    if kind == "longrope" and (len(rope["short_factor"]) != size // 2 or rope[_ORIGINAL] < 2):
        raise bad_config(file, f"longrope needs {size // 2} numbers in short_factor, and an {_ORIGINAL} above 1")
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    try:
        with np.errstate(all="raise", under="ignore"):
            periods = (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
            return _SCALINGS[kind](1 / periods, rope)
    except (ArithmeticError, ValueError) as error:
        raise bad_config(file, f"the RoPE parameters are out of range ({error})") from error


def _blend(frequencies: Frequencies, factor: float, kept: NDArray[Any]) -> Frequencies:
    """Slow each frequency down by `factor`, but for the share of it that is kept."""
    kept = kept.clip(0, 1)
    return np.asarray(frequencies * kept + frequencies / factor * (1 - kept), np.float32)


def _llama3(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    turns = rope[_ORIGINAL] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return Rope(_blend(frequencies, rope["factor"], (turns - low) / (high - low) if high > low else turns > low))


def _yarn(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    def pair_that_turns(times: float) -> float:
        return len(frequencies) * math.log(rope[_ORIGINAL] / (2 * math.pi * times), rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(frequencies) - 1)
    kept = 1 - (np.arange(len(frequencies)) - first) / (last - first or 0.001)
    growth = 0.1 * math.log(max(rope["factor"], 1))
    above, below = rope.get("mscale"), rope.get("mscale_all_dim")
    amplitude = rope.get(
        "attention_factor", (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    )
    return Rope(_blend(frequencies, rope["factor"], kept), amplitude, stretched_length=yarn_length(rope))


def _longrope(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    amplitude = rope.get("attention_factor", math.sqrt(1 + math.log(max(rope["factor"], 1), rope[_ORIGINAL])))
    return Rope(frequencies / np.array(rope["short_factor"], np.float32), amplitude, reach=rope[_ORIGINAL])


_SCALINGS: dict[str, Callable[[Frequencies, Mapping[str, Any]], Rope]] = {
    "default": lambda frequencies, rope: Rope(frequencies),
    "dynamic": lambda frequencies, rope: Rope(frequencies),  # It sets in only past max_position_embeddings.
    "linear": lambda frequencies, rope: Rope(frequencies / rope["factor"]),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
