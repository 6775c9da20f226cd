"""The ways in which a request uses logits: to score its prompt, and to sample its choices."""

import time
from collections.abc import Callable, KeysView
from typing import NamedTuple, Protocol

from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.sampler import Floats, Sampler, logprobs_at
from openllm.engine.sequence import Sequence
from openllm_core.backend import Event, Logprobs
from openllm_core.generation import GenerationConfig

SequenceFactory = Callable[[list[int]], Sequence]
"""Makes a sequence of the request's prompt and the given output."""
_GUESSES_SECONDS = 0.05
"""Where a constraint makes each token slow, the guesses that are left after this long are given up."""


class Stage(Protocol):
    @property
    def sequences(self) -> KeysView[Sequence]:
        """Those that it wants computed now. It is over when there are none."""

    def consume(self, sequence: Sequence, logits: Floats, guesses: list[int]) -> int:
        """Use a sequence's rows of logits, and return how many of the guesses were right."""

    def end_step(self) -> list[Event]:
        """Return what the step has produced."""

    def stop(self, index: int) -> None:
        """Give up a choice."""


class PromptScoring:
    """Turns each chunk's logits into log-probabilities at once, so that a long prompt's are never all held."""

    def __init__(self, sequence: Sequence, num_likeliest: int) -> None:
        self.logprobs: list[Logprobs | None] = [None]
        self._prompt = sequence.token_ids.copy()
        self._num_likeliest = num_likeliest
        if sequence.images_end < len(self._prompt):  # or earlier tokens may attend to it
            sequence.token_ids.pop()  # nothing follows the last token, so its logits score nothing
        sequence.num_scored = 0
        self._unscored = dict.fromkeys([sequence] if sequence.token_ids else [])

    @property
    def sequences(self) -> KeysView[Sequence]:
        return self._unscored.keys()

    def consume(self, sequence: Sequence, logits: Floats, guesses: list[int]) -> int:
        for row in logits[: len(self._prompt) - len(self.logprobs)]:
            self.logprobs.append(logprobs_at(row, self._prompt[len(self.logprobs)], self._num_likeliest))
        sequence.num_scored = len(self.logprobs) - 1
        if len(self.logprobs) == len(self._prompt):
            self._unscored.clear()
        return 0

    def end_step(self) -> list[Event]:
        return []

    def stop(self, index: int) -> None:
        """The scores belong to all the choices, so one that stops changes nothing."""


class _Choice(NamedTuple):
    number: int
    continuation: Continuation
    sampler: Sampler


class Sampling:
    """`n` independent choices."""

    def __init__(self, config: GenerationConfig, root: Continuation, new_sequence: SequenceFactory) -> None:
        self._num_likeliest = config.logprobs
        self._choices: dict[Sequence, _Choice] = {}
        self._events: list[Event] = []
        for index in range(config.n):
            sequence = new_sequence([])
            if sequence.salt is not None:
                # The last token is never computed, so a guess at it would gain nothing.
                sequence.guess_until = len(sequence.token_ids) + (config.max_new_tokens or 0) - 1
            self._choices[sequence] = _Choice(index, root.fork(), Sampler(config, index))

    @property
    def sequences(self) -> KeysView[Sequence]:
        return self._choices.keys()

    def consume(self, sequence: Sequence, logits: Floats, guesses: list[int]) -> int:
        """Sample row by row. A further row counts only if the token that it was computed for is the one sampled."""
        index, continuation, sampler = self._choices[sequence]
        event = Event(index=index, token_ids=[], num_cached_tokens=sequence.num_cached_tokens)
        logprobs, deadline = [], time.perf_counter() + _GUESSES_SECONDS
        for position in range(len(guesses) + 1):
            row = logits[position]
            token_id = sampler.sample(continuation.adjusted(row))
            event.token_ids.append(token_id)
            if self._num_likeliest is not None:
                logprobs.append(logprobs_at(row, token_id, self._num_likeliest))
            event.finish_reason = continuation.append(token_id)
            if event.finish_reason or position == len(guesses) or token_id != guesses[position]:
                break
            if continuation.is_constrained and time.perf_counter() > deadline:
                break
        event.logprobs = logprobs or None
        sequence.token_ids += event.token_ids
        self._events.append(event)
        if event.finish_reason:
            del self._choices[sequence]
        return len(event.token_ids) - 1

    def end_step(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def stop(self, index: int) -> None:
        self._choices = {sequence: choice for sequence, choice in self._choices.items() if choice.number != index}
