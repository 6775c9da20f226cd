"""The types and ranges of the values in a checkpoint's config.json. Nothing heavy is imported."""

import contextlib
import json
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from openllm_core.conversion import structure
from openllm_core.exceptions import ModelLoadError, ValidationError
from openllm_core.model_configs import bad_config


class Kind(NamedTuple):
    annotation: Any
    wording: str
    is_valid: Callable[[Any], bool] = lambda value: True
    is_by_layer: bool = False
    """Whether it is a list that needs an item for each layer."""


class Config(dict[str, Any]):
    """A config.json whose values have their types, with the defaults filled in."""

    def __init__(self, values: Mapping[str, Any], file: Path) -> None:
        super().__init__(values)
        self.file = file

    def updated(self, changes: Mapping[str, Any]) -> "Config":
        return Config({**self, **changes}, self.file)

    def error(self, problem: str) -> ModelLoadError:
        return bad_config(self.file, problem)


def size_up_to(limit: int) -> Kind:
    return Kind(int, f"a whole number from 1 to {limit}", lambda value: 0 < value <= limit)


MOST_LAYERS = 4096
SIZE = size_up_to(2**40)
COUNT = Kind(int, f"a whole number from 0 to {2**40}", lambda value: 0 <= value <= 2**40)
POSITIVE = Kind(float, "a number above 0", lambda value: value > 0)
NOT_NEGATIVE = Kind(float, "a number from 0 up", lambda value: value >= 0)
SWITCH = Kind(bool, "true or false")
TEXT = Kind(str, "a string")
OBJECT = Kind(dict[str, Any], "an object")

_FACTORS = Kind(list[float], "a list of numbers above 0", lambda values: all(value > 0 for value in values))
ROPE_PARAMETERS = {
    **dict.fromkeys(("rope_type", "type"), TEXT),
    "rope_theta": Kind(float, "a number above 1", lambda value: value > 1),
    "partial_rotary_factor": Kind(float, "a number from 0 to 1", lambda value: 0 <= value <= 1),
    "original_max_position_embeddings": SIZE,
    "factor": Kind(float, f"a number above 0, up to {2**20}", lambda value: 0 < value <= 2**20),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor", "attention_factor"), POSITIVE),
    **dict.fromkeys(("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "llama_4_scaling_beta"), NOT_NEGATIVE),
    **dict.fromkeys(("short_factor", "long_factor"), _FACTORS),
    "truncate": SWITCH,
}
"""All that transformers' RoPE code reads."""
ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
LOOSE_ROPE_PARAMETERS = {
    name: ROPE_PARAMETERS[name] for name in ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
}
"""Those that may also stand beside the other fields."""


def typed_values(stored: Mapping[str, Any], kinds: Mapping[str, Kind], file: Path) -> dict[str, Any]:
    """The fields that `kinds` names, each as its type: `64.0` and `"64"` are the size 64. A null stays None."""
    return {name: _typed(name, value, kinds[name], file) for name, value in stored.items() if name in kinds}


def yarn_length(rope: Mapping[str, Any]) -> int:
    """The context that YaRN gives. Qwen's model cards add it to a config and leave max_position_embeddings as it is."""
    return int((rope.get("original_max_position_embeddings") or 0) * (rope.get("factor") or 1))


def asked_length(max_model_len: int | None, limit: int) -> int:
    if max_model_len is not None and max_model_len > limit:
        message = f"--max-model-len {max_model_len} is more than the model's {limit} positions. Use at most {limit}."
        raise ValidationError(message, param="max_model_len")
    return max_model_len or limit


def _typed(name: str, value: object, kind: Kind, file: Path) -> Any:
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError, RecursionError):
        if kind.is_valid(typed := structure(value, kind.annotation)):
            return typed
    shown = textwrap.shorten(json.dumps(value), 60, placeholder="...")
    raise bad_config(file, f"{name} is {shown} and should be {kind.wording}")
