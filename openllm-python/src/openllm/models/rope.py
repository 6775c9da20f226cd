"""Rotary position embeddings, with the scalings that checkpoints use."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.models.config_values import ROPE_PARAMETERS, Config, typed_values, yarn_length
from openllm_core.exceptions import UnsupportedError

Frequencies: TypeAlias = NDArray[Any]
"""float32, one for each pair of a head's dimensions."""

_ORIGINAL = "original_max_position_embeddings"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_REQUIRED = {
    "linear": ("factor",),
    "llama3": ("low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
    "divided": ("short_factor",),
}


def _floats(frequencies: Any) -> tuple[float, ...]:
    return tuple(np.asarray(frequencies).tolist())


@attrs.frozen(cache_hash=True)
class Rope:
    frequencies: tuple[float, ...] = attrs.field(converter=_floats)
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = attrs.field(default=(), converter=_floats)
    """If there are any, all the tokens of a sequence that is longer than `original_length` have these."""
    stretched_length: int = 0
    """The length that its scaling was made for, which a config's own length may not reflect."""
    original_length: int = 0
    query_growth: float = 0.0
    """Queries grow by this times the logarithm of how many original lengths their position has begun."""
    shift: int = 0
    """It is added to each position."""
    axes: tuple[int, ...] = ()
    """Where a position has several axes, as in an image: the one by which each pair turns."""
    num_sections: int = 1
    """In an encoder: a head is cut into so many equal runs, each of which has its share of the pairs within itself."""

    def fill(self, table: NDArray[np.float32], positions: NDArray[np.float32], is_long: list[bool]) -> None:
        """Write each position's row: the queries' scale, the cosines, the sines. Positions may be [row, axis]."""
        frequencies = self._arrays[np.array(is_long, np.intp)] if self.long_frequencies else self._arrays
        # float32 throughout, as in transformers: at far positions its rounding is part of the model.
        by_pair = positions[:, None] if positions.ndim == 1 else positions[:, list(self.axes or [0])]
        angles, count = (by_pair + self.shift) * frequencies, len(self.frequencies)
        table[:, 0] = (
            1 + self.query_growth * np.log1p(by_pair[:, 0] // self.original_length) if self.query_growth else 1
        )
        table[:, 1 : 1 + count] = np.cos(angles) * self.amplitude
        table[:, 1 + count : 1 + 2 * count] = np.sin(angles) * self.amplitude

    @functools.cached_property
    def _arrays(self) -> NDArray[np.float32]:
        return np.array([self.frequencies, *filter(None, [self.long_frequencies])], np.float32)


def parameters_for(config: Config, layer_type: str) -> dict[str, Any]:
    """For a family whose RoPE goes by layer type."""
    stored = config.get("rope_parameters", {})
    if stored.keys() - _LAYER_TYPES or not isinstance(stored.get(layer_type, {}), dict):
        raise UnsupportedError("it does not know these RoPE parameters, which should go by layer type")
    return dict(stored.get(layer_type, {}))


def rope_parameters(config: Config, stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The config's, unless others are given, each as its type."""
    if stored is None:
        stored = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if stored.keys() & _LAYER_TYPES:
        raise UnsupportedError("it does not know RoPE parameters by layer type")
    return {
        name: value for name, value in typed_values(stored, ROPE_PARAMETERS, config.file).items() if value is not None
    }


def read_rope(
    config: Config,
    head_size: int,
    parameters: Mapping[str, Any] | None = None,
    *,
    synonyms: Mapping[str, str] | None = None,
    may_be_partial: bool = False,
) -> Rope:
    given, longest = rope_parameters(config, parameters), config["max_position_embeddings"]
    rope = {
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor") or 1,
    } | given
    rope[_ORIGINAL] = config.get(_ORIGINAL) or given.get(_ORIGINAL, longest)
    kind = rope.get("rope_type", rope.get("type", "default"))
    kind = (synonyms or {}).get(kind, kind)
    if kind not in _SCALINGS:
        raise UnsupportedError(f"it does not know {kind} RoPE")
    if missing := [name for name in _REQUIRED.get(kind, ()) if name not in given]:
        raise config.error(f"{kind} RoPE lacks {missing[0]}")
    rope.setdefault("factor", 1 if kind == "proportional" else longest / rope[_ORIGINAL])
    size = head_size if kind == "proportional" else int(head_size * rope["partial_rotary_factor"])
    if not size or size % 2 or (size != head_size and not may_be_partial):
        raise UnsupportedError(f"it cannot rotate {size} of a head's {head_size} dimensions")
    if kind == "longrope" and ({len(rope[name]) for name in _REQUIRED[kind]} != {size // 2} or rope[_ORIGINAL] < 2):
        raise config.error(f"longrope needs {size // 2} numbers in each of its factors, and an {_ORIGINAL} above 1")
    exponents = np.arange(0, size, 2, dtype=np.float32) / size
    try:
        with np.errstate(all="raise", under="ignore"):
            periods = (rope["rope_theta"] ** exponents.astype(np.float64)).astype(np.float32)
            return attrs.evolve(_SCALINGS[kind](1 / periods, rope), original_length=rope[_ORIGINAL])
    except (ArithmeticError, ValueError) as error:
        raise config.error(f"the RoPE parameters are out of range ({error})") from error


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
    short, long = (frequencies / np.array(rope[name], np.float32) for name in ("short_factor", "long_factor"))
    return Rope(short, amplitude, long)


def _proportional(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    """Only the fastest pairs turn."""
    turns = np.arange(len(frequencies)) < int(rope["partial_rotary_factor"] * len(frequencies))
    return Rope(frequencies * turns / rope["factor"])


def _divided(frequencies: Frequencies, rope: Mapping[str, Any]) -> Rope:
    """Not one of transformers'. A GGUF file has other scalings as a divisor for each pair, which is 1e30 to stop it."""
    if len(divisors := np.array(rope["short_factor"], np.float32)) != len(frequencies):
        raise ValueError(f"{len(divisors)} divisors for {len(frequencies)} frequencies")
    return Rope(np.where(divisors < 1e29, frequencies / divisors, 0))


_SCALINGS: dict[str, Callable[[Frequencies, Mapping[str, Any]], Rope]] = {
    "default": lambda frequencies, rope: Rope(frequencies),
    "dynamic": lambda frequencies, rope: Rope(frequencies),  # It sets in only past max_position_embeddings.
    "linear": lambda frequencies, rope: Rope(frequencies / rope["factor"]),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "divided": _divided,
}
