"""What a family's file says."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from openllm.models.config_values import Config, Kind
from openllm.models.description import Layer
from openllm.models.gguf.form import GgufForm
from openllm.weights.naming import Naming


@attrs.frozen(kw_only=True)
class Family:
    layer: Callable[[Config, int], Layer]
    """Describes the layer of this index."""
    fields: Mapping[str, Kind] = {}
    """What transformers reads for this type, beside the fields of all types."""
    defaults: Mapping[str, Any] = {}
    """What transformers assumes for a field that a config leaves out."""
    derived: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """The fields that transformers works out from others, or knows by other names."""
    inert: frozenset[str] = frozenset()
    """Fields that transformers knows for this type, and that have no bearing on the logits."""
    around_layers: Callable[[Config], Mapping[str, Any]] = lambda config: {}
    """The fields of its `Architecture` that differ from a Llama's."""
    naming: Naming = attrs.Factory(Naming)
    gguf: GgufForm | None = None
    """How llama.cpp's converter writes it, if that does."""
