"""One request inside the engine."""

import itertools
from collections import abc
from hashlib import blake2b

from openllm.engine.constraints.grammar import Grammar
from openllm.engine.sampling.beam import BeamSearch
from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.stages import PromptScoring, Sampling, Stage
from openllm.engine.scheduler import Scheduler
from openllm.engine.sequence import Sequence
from openllm.runners.step import PlacedImage
from openllm_core.backend import Event, Request
from openllm_core.generation import GenerationConfig

_ids = itertools.count()
_FIRST_GUESS_SECONDS = 0.01
"""A new request comes after the streams that are known to be cheap, and before those that are known to be costly."""


def width_of(config: GenerationConfig) -> int:
    """How many sequences a request runs at once."""
    return max(config.n, config.num_beams)


class Job:
    """Takes a request through its stages, and keeps the scheduler's sequences equal to those the stage wants."""

    def __init__(
        self,
        request: Request,
        *,
        salt: bytes | None = b"",
        grammar: Grammar | None = None,
        decoder_opening: tuple[int, ...] = (),
        images: abc.Sequence[PlacedImage] = (),
    ) -> None:
        config = request.config
        self.id = next(_ids)
        self.request = request
        self.width = width_of(config)
        self.seconds_per_step = _FIRST_GUESS_SECONDS * self.width
        """How long it takes to use the logits of all its sequences, judging by the last."""
        self._salt = None if salt is None else blake2b(salt).digest() + blake2b(request.cache_salt).digest()
        self._images = images
        self._scheduled: set[Sequence] = set()
        self._has_started = False
        root = Continuation(config, list(decoder_opening or request.token_ids), grammar)
        search = BeamSearch if config.num_beams > 1 else Sampling
        self._stages: list[Stage] = [search(config, root, self._new_sequence)]
        self._scoring: PromptScoring | None = None
        self._owed_prompt_logprobs = set(range(config.n))
        if config.prompt_logprobs is not None:
            self._scoring = PromptScoring(self._new_sequence([]), config.prompt_logprobs)
            self._stages.insert(0, self._scoring)

    @property
    def stage(self) -> Stage:
        return self._stages[0]

    @property
    def is_done(self) -> bool:
        return not self._stages

    def end_step(self) -> list[Event]:
        events = self.stage.end_step()
        if self._scoring is not None:
            for event in events:
                event.num_cached_tokens = 0  # what it found in the cache, its own scoring put there
                if event.index in self._owed_prompt_logprobs:
                    self._owed_prompt_logprobs.remove(event.index)
                    event.prompt_logprobs = self._scoring.logprobs
        return events

    def stop(self, index: int | None = None) -> None:
        """Give up one choice, or all."""
        if index is None:
            self._stages.clear()
        else:
            for stage in self._stages:
                stage.stop(index)

    def sync(self, scheduler: Scheduler) -> None:
        while self._stages and not self.stage.sequences:
            del self._stages[0]
        wanted = self.stage.sequences if self._stages else {}.keys()
        if wanted == self._scheduled:
            return
        for sequence in self._scheduled - wanted:
            scheduler.remove(sequence)
        fresh = [sequence for sequence in wanted if sequence not in self._scheduled]
        # A request that is under way has queued once already. Sequences put at the front go in backwards.
        for sequence in reversed(fresh) if self._has_started else fresh:
            scheduler.waiting.add(sequence, first=self._has_started)
        self._scheduled = set(wanted)
        self._has_started = True

    def _new_sequence(self, output: list[int]) -> Sequence:
        prompt = self.request.token_ids
        return Sequence(
            token_ids=[*prompt, *output],
            num_prompt_tokens=len(prompt),
            group=self.id,
            adapter=self.request.adapter,
            salt=self._salt,
            marks=self.request.marks,
            marked_token=self.request.marked_token,
            images=self._images,
            cache_salt=self.request.cache_salt,
        )
