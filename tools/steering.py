"""Makes a model with random weights write a given reply. Every step is still computed in full."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np

from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.sampler import Floats

_PULL = 1e4


@contextlib.contextmanager
def steered(reply_to: Callable[[list[int]], Sequence[int]]) -> Iterator[None]:
    """Within it, our engine picks the tokens that `reply_to` gives for a prompt, unless a constraint forbids them."""
    adjusted = Continuation.adjusted
    replies: dict[tuple[int, ...], Sequence[int]] = {}

    def steer(self: Continuation, logits: Floats) -> Floats:
        prompt, position = tuple(self._history[: self._num_given]), len(self._history) - self._num_given
        if prompt not in replies:
            replies[prompt] = reply_to(list(prompt))
        logits = np.array(adjusted(self, logits))
        if position < len(replies[prompt]):
            logits[replies[prompt][position]] += _PULL
        return logits

    with mock.patch.object(Continuation, "adjusted", steer):
        yield
