"""What a model asks of any machine, as the runner that would take it sees it."""

from typing import NamedTuple

import attrs

from openllm.embedding import Kind
from openllm.llm.footprint import Footprint


class Variant(NamedTuple):
    """One way to hold the weights."""

    name: str
    """A value of --quantize, `default`, or a GGUF file's quantisation."""
    footprint: Footprint
    held_bytes: int
    """The weights that the loader wants room for."""
    active_bytes: int
    """What one token reads."""


@attrs.frozen(kw_only=True)
class Survey:
    model_type: str
    kind: Kind = "generates"
    runner: str | None
    reason: str | None = None
    """Why no faster one would do."""
    num_weights: int
    num_active_weights: int
    """Those that one token is multiplied by."""
    num_head_weights: int = 0
    """Of those, the ones that a prompt's tokens pass by."""
    context_length: int
    variants: list[Variant]
    gpu_bytes: int | None = None
    """The room on the GPUs, if it would run there."""
    notes: list[str] = attrs.Factory(list)
