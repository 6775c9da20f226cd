"""What an encoder family's file says."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import attrs

from openllm.models.config_values import Config, Kind
from openllm.models.description import Array, Encoder


@attrs.frozen(kw_only=True, eq=False)
class TextEncoder(Encoder):
    """A token enters the layers as the sum of its rows in the tables."""

    words: Array
    word_scale: float = 1.0
    types: Array | None = None
    positions: Array | None = None
    padding_id: int | None = None
    """If there is one, positions count from past it, and skip that token, whose own position is its id."""
    context_length: int

    @property
    def vocab_size(self) -> int:
        return self.words.shape[0]


class Classifier(NamedTuple):
    """A cross-encoder's score is `out(norm(activation(dense(pooled))))`. The strings name modules."""

    pooling: Literal["cls", "mean", "lasttoken"]
    out: str
    dense: str | None = None
    activation: str = "Tanh"
    """One of torch's classes."""
    norm: str | None = None
    padding_id: int | None = None
    """The last token is the last that is not this one."""


@attrs.frozen(kw_only=True)
class EncoderFamily:
    encoder: Callable[[Config], TextEncoder]
    classifier: Callable[[Config], Classifier]
    fields: Mapping[str, Kind]
    """What transformers reads for this type."""
    defaults: Mapping[str, Any]
    """What transformers assumes for a field that a config leaves out."""
    inert: frozenset[str]
    """Fields that transformers knows for this type, and that have no bearing on a vector or a score."""
