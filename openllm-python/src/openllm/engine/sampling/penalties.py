"""Changes to the logits that follow from the settings and the tokens so far, in the order of transformers.

A penalty is called with the same history, longer each time, and reads only what is new.
"""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from openllm.engine.sampling.sampler import Floats
from openllm_core.generation import GenerationConfig

Penalty = Callable[[Floats, list[int]], None]


def penalties_for(config: GenerationConfig, num_given: int, end_ids: Collection[int]) -> list[Penalty]:
    """`num_given` is how many of the history's tokens were not generated."""
    penalties: list[Penalty] = []
    if config.logit_bias:
        penalties.append(_Bias(config.logit_bias))
    if config.repetition_penalty != 1:
        penalties.append(_Repetition(config.repetition_penalty, config.repetition_window))
    if config.presence_penalty or config.frequency_penalty:
        penalties.append(_Frequency(config.presence_penalty, config.frequency_penalty, num_given))
    if config.no_repeat_ngram_size:
        penalties.append(_NoRepeat(config.no_repeat_ngram_size))
    # As in transformers, an end token alone is no bad word, and min_new_tokens overrides min_length.
    words = [word for word in config.bad_words_ids if len(word) > 1 or word[0] not in config.eos_token_id]
    if words:
        penalties.append(_BadWords(words))
    if min_length := num_given + config.min_new_tokens if config.min_new_tokens else config.min_length:
        penalties.append(_Ban(end_ids, until=min_length))
    if config.suppress_tokens:
        penalties.append(_Ban(config.suppress_tokens))
    return penalties


class _Tally:
    """The distinct tokens of a history from `start` on, and their counts, as arrays that are not rebuilt."""

    def __init__(self, start: int) -> None:
        self._num_read = start
        self._slots: dict[int, int] = {}
        self._table = np.zeros((2, 64), np.int64)

    def read(self, history: list[int]) -> "np.ndarray[tuple[int, ...], np.dtype[np.int64]]":
        for token_id in history[self._num_read :]:
            slot = self._slots.setdefault(token_id, len(self._slots))
            if slot == self._table.shape[1]:
                self._table = np.hstack([self._table, np.zeros_like(self._table)])
            self._table[0, slot] = token_id
            self._table[1, slot] += 1
        self._num_read = len(history)
        return self._table[:, : len(self._slots)]


class _Bias:
    def __init__(self, bias: dict[int, float]) -> None:
        self._token_ids = np.array(list(bias), np.int64)
        self._bias = np.array(list(bias.values()), np.float32)

    def __call__(self, logits: Floats, history: list[int]) -> None:
        logits[self._token_ids] += self._bias


class _Repetition:
    def __init__(self, penalty: float, window: int) -> None:
        self._penalty = min(max(penalty, 1e-20), 1e20)  # beyond these, float32 overflows and no choice changes
        self._window = window
        self._tally = _Tally(0)

    def __call__(self, logits: Floats, history: list[int]) -> None:
        token_ids = np.array(history[-self._window :]) if self._window else self._tally.read(history)[0]
        scores = logits[token_ids]
        logits[token_ids] = np.where(scores < 0, scores * self._penalty, scores / self._penalty)


class _Frequency:
    def __init__(self, presence: float, frequency: float, num_given: int) -> None:
        self._presence = presence
        self._frequency = frequency
        self._tally = _Tally(num_given)

    def __call__(self, logits: Floats, history: list[int]) -> None:
        token_ids, counts = self._tally.read(history)
        logits[token_ids] -= self._presence + self._frequency * counts


class _NoRepeat:
    """Its time and memory follow the history's length, whatever the n-gram's size."""

    def __init__(self, size: int) -> None:
        self._num_leading = size - 1
        self._tokens = np.zeros(0, np.int32)
        self._matches = np.zeros(0, np.int32)
        """For each token, how many of those before it equal the history's last ones."""

    def __call__(self, logits: Floats, history: list[int]) -> None:
        if not len(self._tokens):
            self._tokens, self._matches = np.array(history, np.int32), np.array(_end_matches(history), np.int32)
        for token_id in history[len(self._tokens) :]:
            self._matches = np.append(np.int32(0), (self._matches + 1) * (self._tokens == token_id))
            self._tokens = np.append(self._tokens, np.int32(token_id))
        logits[self._tokens[self._matches >= self._num_leading]] = -np.inf


def _end_matches(history: list[int]) -> list[int]:
    """The Z algorithm, on the history read backwards."""
    text = history[::-1]
    lengths = [0] * (len(text) + 1)
    left = right = 0
    for start in range(1, len(text)):
        length = min(lengths[start - left], right - start) if start < right else 0
        while start + length < len(text) and text[length] == text[start + length]:
            length += 1
        lengths[start] = length
        if start + length > right:
            left, right = start, start + length
    return lengths[:0:-1]


class _BadWords:
    def __init__(self, words: Iterable[tuple[int, ...]]) -> None:
        self._endings: dict[tuple[int, ...], list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lead_lengths = {len(lead) for lead in self._endings}

    def __call__(self, logits: Floats, history: list[int]) -> None:
        for length in self._lead_lengths:
            if length <= len(history) and (banned := self._endings.get(tuple(history[len(history) - length :]))):
                logits[banned] = -np.inf


class _Ban:
    def __init__(self, token_ids: Collection[int], until: float = np.inf) -> None:
        self._token_ids = np.array(list(token_ids), np.int64)
        self._until = until

    def __call__(self, logits: Floats, history: list[int]) -> None:
        if len(history) < self._until:
            logits[self._token_ids] = -np.inf
