"""What is asked of the network between the tokenizer and the pooling, on the fused kernels or in torch."""

from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Result = TypeVar("Result")

Floats: TypeAlias = NDArray[np.float32]
Work: TypeAlias = Generator[None, None, Result]
"""It yields wherever another model may have the cores."""
Task: TypeAlias = Literal["states", "first state", "last state", "score"]
"""What is wanted of each input. Of one state, more may be given."""


class Input(NamedTuple):
    token_ids: Sequence[int]
    type_ids: Sequence[int] | None = None
    num_prompt_tokens: int = 0


class Transformer(Protocol):
    """One thread at a time calls it."""

    runner_name: str
    vocab_size: int
    context_length: int
    max_batch_tokens: int
    is_padded: bool
    """Whether each input of a batch costs as much as the longest."""

    def run(self, batch: Sequence[Input]) -> Work[list[Floats]]:
        """For each input, its last hidden states as [token, channel], or its logit. They last until the next call."""
