"""What a tower's file says, and what it is given."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs

from openllm.models.config_values import Config, Kind
from openllm.models.vision.description import Vision

Fields = Mapping[str, tuple[Kind, Any]]
"""The fields that are read, each with its kind and with what transformers assumes if it is left out or null."""


class Configs(NamedTuple):
    model: Config
    """The outermost fields of config.json."""
    tower: Config
    text: Config
    processor: Config


@attrs.frozen(kw_only=True)
class VisionFamily:
    describe: Callable[[Configs], Vision]
    model_fields: Fields
    tower_fields: Fields
    text_fields: Fields = attrs.Factory(dict)
    """Beside `hidden_size`."""
    text_defaults: Mapping[str, Any] = {}
    """For those in which a null means something else than to leave them out."""
    processor_fields: Fields
    """With the tokenizer's names for the tokens of an image."""
    processor_types: tuple[str, ...]
    """transformers' classes that prepare an image as this family does."""
    inert: frozenset[str] = frozenset()
    """Fields that transformers knows for the tower, and that have no bearing on its rows."""
