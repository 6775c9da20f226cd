"""Beam search, with the scores and stopping rules of transformers."""

import math
from collections.abc import KeysView
from typing import NamedTuple

import attrs

from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.sampler import Floats, logprobs_at, normalizer_of
from openllm.engine.sampling.stages import SequenceFactory
from openllm.engine.sequence import Sequence
from openllm.kernels.select import top_indices
from openllm_core.backend import Event, FinishReason, Logprobs
from openllm_core.exceptions import GenerationError
from openllm_core.generation import GenerationConfig


@attrs.frozen
class _Beam:
    continuation: Continuation
    score: float
    logprobs: list[Logprobs]
    finish_reason: FinishReason | None = None
    unread_token: int | None = None
    """A constraint may be slow to take a token, so it does that with the next logits, whose time is bounded."""


class _Extension(NamedTuple):
    score: float
    token_id: int
    logprobs: list[Logprobs]
    parent: _Beam
    sequence: Sequence


class BeamSearch:
    """Each beam is an ordinary sequence. Where one forks, the new one finds its full blocks in the prefix cache."""

    def __init__(self, config: GenerationConfig, root: Continuation, new_sequence: SequenceFactory) -> None:
        self._config = config
        self._new_sequence = new_sequence
        self._end_ids = list(root.end_ids)
        self._awaited = {new_sequence([]): _Beam(root, 0.0, [])}
        self._answered_now: set[Sequence] = set()
        self._extensions: list[_Extension] = []
        self._finished: list[_Beam] = []
        self._length = 0
        self._num_cached_tokens = 0
        self._wanted = set(range(config.n))

    @property
    def sequences(self) -> KeysView[Sequence]:
        return self._awaited.keys()

    def consume(self, sequence: Sequence, logits: Floats, guesses: list[int]) -> int:
        beam = self._awaited.pop(sequence)
        self._answered_now.add(sequence)
        if not self._length:
            self._num_cached_tokens = sequence.num_cached_tokens
        if beam.unread_token is not None and (reason := beam.continuation.append(beam.unread_token)):
            self._finished.append(attrs.evolve(beam, score=self._normalized(beam.score), finish_reason=reason))
            return 0
        row, num_likeliest = logits[0], self._config.logprobs
        normalizer = normalizer_of(row)
        scores = beam.continuation.adjusted(row - normalizer)
        likeliest = {} if num_likeliest is None else logprobs_at(row, int(row.argmax()), num_likeliest)
        for token_id in self._candidates(scores):
            if math.isfinite(score := beam.score + float(scores[token_id])):
                own = {token_id: float(row[token_id] - normalizer)}
                logprobs = [] if num_likeliest is None else [likeliest | own if num_likeliest else own]
                self._extensions.append(_Extension(score, token_id, logprobs, beam, sequence))
        return 0

    def end_step(self) -> list[Event]:
        # A beam that answers ahead of the others leaves the scheduler, so that it cannot keep them from running.
        reusable, self._answered_now = self._answered_now, set()
        if self._awaited:
            return []
        survivors = self._select()
        if not survivors or self._is_settled(survivors[0][0]):
            return self._results()
        for beam, extension in survivors:
            if extension.sequence in reusable:
                reusable.remove(extension.sequence)
                extension.sequence.token_ids.append(extension.token_id)
                self._awaited[extension.sequence] = beam
            else:
                self._awaited[self._new_sequence([*extension.parent.continuation.output, extension.token_id])] = beam
        return []

    def stop(self, index: int) -> None:
        self._wanted.discard(index)
        if not self._wanted:
            self._awaited.clear()

    def _candidates(self, scores: Floats) -> list[int]:
        """The best tokens, which may finish a beam, and the best that are no end, so that enough beams go on."""
        count = min(self._config.num_beams, len(scores))
        going_on = scores.copy()
        going_on[self._end_ids] = -math.inf
        return list(dict.fromkeys([*top_indices(scores, count).tolist(), *top_indices(going_on, count).tolist()]))

    def _select(self) -> list[tuple[_Beam, _Extension]]:
        """Sort the best extensions into finished beams and those that go on, and return the latter."""
        num_beams = self._config.num_beams
        extensions, self._extensions = self._extensions, []
        extensions.sort(key=lambda extension: -extension.score)
        self._length += 1
        survivors = []
        for rank, extension in enumerate(extensions):
            if rank >= num_beams and extension.token_id in extension.parent.continuation.end_ids:
                continue
            continuation = extension.parent.continuation.fork()
            is_put_off = continuation.is_constrained and extension.token_id not in continuation.end_ids
            reason = None if is_put_off else continuation.append(extension.token_id)
            logprobs = extension.parent.logprobs + extension.logprobs
            if reason is None:
                unread_token = extension.token_id if is_put_off else None
                survivors.append((_Beam(continuation, extension.score, logprobs, None, unread_token), extension))
            elif rank < num_beams:
                self._finished.append(_Beam(continuation, self._normalized(extension.score), logprobs, reason))
            else:
                break  # A limit has ended it, and so all the rest.
            if len(survivors) == num_beams:
                break
        self._finished = sorted(self._finished, key=lambda beam: -beam.score)[:num_beams]
        return survivors

    def _normalized(self, score: float) -> float:
        return score / math.pow(self._length, self._config.length_penalty)

    def _is_settled(self, best: _Beam) -> bool:
        if len(self._finished) < self._config.num_beams:
            return False
        return self._config.early_stopping or self._normalized(best.score) <= self._finished[-1].score

    def _results(self) -> list[Event]:
        if len(self._finished) < self._config.n:
            raise GenerationError(
                f"The beam search found {len(self._finished)} outputs, and n is {self._config.n}: "
                "lower n, or loosen the bans and the constraint."
            )
        return [
            Event(
                index=index,
                token_ids=beam.continuation.output,
                logprobs=beam.logprobs or None,
                finish_reason=beam.finish_reason,
                num_cached_tokens=self._num_cached_tokens,
            )
            for index, beam in enumerate(self._finished)
            if index in self._wanted
        ]
