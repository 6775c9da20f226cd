"""One choice of a request, and how its tokens are picked.

CTranslate2 samples by itself and cannot be handed a token. Where it lacks a setting, its token is treated as a guess,
as in speculative decoding: it stands if our sampler agrees, and otherwise the row starts again from ours.
"""

import numpy as np
from numpy.typing import NDArray

from openllm.backends.ctranslate.model import Row, Sampling
from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.sampler import Floats, Sampler, candidates, logprobs_at
from openllm.engine.stream import Mailbox
from openllm_core.backend import Event, Request
from openllm_core.generation import GenerationConfig

_RANDOM = np.random.default_rng()
_NEEDS_LOGITS = frozenset(
    {"logprobs", "min_new_tokens", "min_length", "logit_bias", "suppress_tokens", "bad_words_ids"}
    # CTranslate2 has the first two, but leaves out of them as much of the prompt as the batch's shortest has.
    | {"repetition_penalty", "no_repeat_ngram_size", "presence_penalty", "frequency_penalty"}
)
# Its random generator belongs to the process, and not to a request.
_NEEDS_LOGITS_TO_SAMPLE = frozenset({"seed", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"})


class Choice:
    def __init__(self, request: Request, index: int, root: Continuation, mailbox: Mailbox, vocab_size: int) -> None:
        config = self._config = request.config
        self.index = index
        self.num_siblings = config.n
        self.mailbox = mailbox
        self.is_over = False
        self._output: list[int] = []
        self.row = Row(request.token_ids, self._output)
        self._continuation = root.fork()
        self._sampler = Sampler(config, index)
        special = _NEEDS_LOGITS if self._sampler.is_greedy else _NEEDS_LOGITS | _NEEDS_LOGITS_TO_SAMPLE
        self.needs_logits = request.constraint is not None or bool(config.changed_fields() & special)
        self._is_repeatable = self._sampler.is_greedy or config.seed is not None
        top_k = config.top_k if config.top_k < vocab_size else 0
        is_greedy = self._is_repeatable or config.top_p == 0
        self.sampling = Sampling() if is_greedy else Sampling(config.temperature, top_k, config.top_p)

    @property
    def num_tokens(self) -> int:
        return len(self.row.prompt) + len(self._output)

    @property
    def num_tokens_left(self) -> int:
        return (self._config.max_new_tokens or 0) - len(self._output)

    def take(self, guess: int, logits: Floats | None) -> Event:
        """Add a token: CTranslate2's own, unless the logits are given."""
        token_id = guess if logits is None else self._pick(guess, logits)
        event = Event(index=self.index, token_ids=[token_id], finish_reason=self._continuation.append(token_id))
        if logits is not None and self._config.logprobs is not None:
            event.logprobs = [logprobs_at(logits, token_id, self._config.logprobs)]
        self._output.append(token_id)
        return event

    def _pick(self, guess: int, logits: Floats) -> int:
        adjusted = self._continuation.adjusted(logits)
        if self._is_repeatable:
            return self._sampler.sample(adjusted)
        theirs = GenerationConfig(**self.sampling._asdict())
        return accept_or_redraw(guess, _probabilities(logits, theirs), _probabilities(adjusted, self._config))


def accept_or_redraw(guess: int, drawn_from: NDArray[np.float64], wanted: NDArray[np.float64]) -> int:
    """Turn a draw from one distribution into a draw from another, and change it as seldom as that allows."""
    if _RANDOM.random() * drawn_from[guess] < wanted[guess]:
        return guess
    covered = np.maximum(wanted - drawn_from, 0).cumsum()
    if not covered[-1]:  # They are equal, and the guess lay on the edge of a cut that the library rounds otherwise.
        covered = wanted.cumsum()
    return int(covered.searchsorted(_RANDOM.random() * covered[-1], "right"))


def _probabilities(logits: Floats, config: GenerationConfig) -> NDArray[np.float64]:
    token_ids, _, weights = candidates(logits, config)
    probabilities = np.zeros(len(logits))
    probabilities[slice(None) if token_ids is None else token_ids] = weights
    probabilities /= probabilities.sum()
    return probabilities
