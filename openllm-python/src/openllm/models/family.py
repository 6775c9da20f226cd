"""What a family's file says. Each says only how it differs from a Llama."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from openllm.models.config_values import Kind

Config = Mapping[str, Any]
"""A config.json whose values have their types, with the defaults filled in."""


class JointModules(NamedTuple):
    """The names of the modules, if any, that hold Q, K and V, or the gate and the up projection, as one matrix."""

    attention: str | None = None
    mlp: str | None = None


def rotates_all(config: Config, layer: int) -> bool:
    return True


def slides_none(config: Config, layer: int) -> bool:
    return False


@attrs.frozen(kw_only=True)
class Family:
    fields: Mapping[str, Kind] = {}
    """What transformers reads for this type, beside the fields of all types."""
    defaults: Mapping[str, Any] = {}
    """What transformers assumes for a field that a config leaves out."""
    rotates: Callable[[Config, int], bool] = rotates_all
    """Whether a layer has RoPE."""
    slides: Callable[[Config, int], bool] = slides_none
    """Whether a layer sees only the last `sliding_window` positions, if the config has no `layer_types`."""
    takes_layer_types: bool = False
    has_qk_norm: bool = False
    joint_modules: JointModules = attrs.Factory(JointModules)
    rope_synonyms: Mapping[str, str] = {}
    """Other names for a kind of RoPE."""
    has_partial_rope: bool = False
