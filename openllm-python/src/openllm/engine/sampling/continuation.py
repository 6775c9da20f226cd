"""What may follow a prompt, and when it is over."""

import copy
import math
import time

from openllm.engine.constraints.grammar import Grammar
from openllm.engine.sampling.penalties import Penalty, penalties_for
from openllm.engine.sampling.sampler import Floats
from openllm_core.backend import FinishReason
from openllm_core.generation import GenerationConfig


class Continuation:
    """Applies a request's penalties, bans, constraint and limits to one growing output.

    `given` is what the decoder holds before the first new token: the prompt, or an encoder-decoder's start token.
    """

    def __init__(self, config: GenerationConfig, given: list[int], grammar: Grammar | None = None) -> None:
        self.end_ids = frozenset(config.stop_token_ids).union(() if config.ignore_eos else config.eos_token_id)
        self._config = config
        self._history = given
        self._num_given = len(given)
        self._max_length = len(given) + (config.max_new_tokens or math.inf)
        self._deadline = time.monotonic() + (config.max_time or math.inf)
        self._grammar = grammar
        self._penalties: list[Penalty] | None = None
        """Made at the first token, where their cost counts toward a step's time."""

    @property
    def output(self) -> list[int]:
        return self._history[self._num_given :]

    @property
    def is_constrained(self) -> bool:
        return self._grammar is not None

    def fork(self) -> "Continuation":
        twin = copy.copy(self)
        twin._history = self._history.copy()
        twin._grammar = self._grammar and self._grammar.fork()
        twin._penalties = None
        return twin

    def adjusted(self, logits: Floats) -> Floats:
        """Return the logits to choose from. The row given stays raw, for the log-probabilities."""
        if self._penalties is None:
            self._penalties = penalties_for(self._config, self._num_given, self.end_ids)
        if not self._penalties and self._grammar is None:
            return logits
        logits = logits.copy()
        for penalty in self._penalties:
            penalty(logits, self._history)
        if self._grammar is not None:
            self._grammar.mask(logits, self.end_ids)
        return logits

    def append(self, token_id: int) -> FinishReason | None:
        self._history.append(token_id)
        if token_id in self.end_ids:
            return "stop"
        if self._grammar is not None:
            self._grammar.append(token_id)
            if self._grammar.is_complete:
                return "stop"
        if len(self._history) >= self._max_length or time.monotonic() >= self._deadline:
            return "length"
        return None
