"""What a model asks of any machine, as the runner that would take it sees it."""

from typing import Literal, NamedTuple

import attrs

from openllm.runners.step import CacheNeeds

Task = Literal["generation", "embedding", "reranking"]


class Variant(NamedTuple):
    """One way to hold the weights."""

    name: str
    """A value of --quantize, `default`, or a GGUF file's quantisation."""
    num_bytes: int
    active_bytes: int
    """What one token reads."""


@attrs.frozen(kw_only=True)
class Survey:
    model_type: str
    task: Task = "generation"
    runner: str | None
    reason: str | None = None
    """Why no faster one would do."""
    num_weights: int
    num_active_weights: int
    """Those that one token is multiplied by."""
    context_length: int
    variants: list[Variant]
    block_bytes: int = 0
    cache_needs: CacheNeeds = attrs.Factory(CacheNeeds)
    gpu_bytes: int | None = None
    """The room on the GPUs, if it would run there."""
    notes: list[str] = attrs.Factory(list)
