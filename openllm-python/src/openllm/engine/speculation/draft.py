"""A small model that guesses for a large one."""

from collections.abc import Iterator

from openllm.engine.scheduler import Work
from openllm.runners.step import Chunk, Runner

_PRIOR_HIT_RATE = 0.7
_LEARNING_RATE = 0.06
_RECOVERY_RATE = 0.003
_TOKENS_PER_PIECE = 64


class Drafter:
    """Keeps its keys and values under the target's block ids, so prefix sharing and preemption serve both.

    For that it computes every chunk that the target does, whether it guesses or not. `cost` is the time of its step
    over the target's. It sees no images, only the tokens that stand for them.
    """

    def __init__(self, runner: Runner, vocab_size: int, cost: float) -> None:
        self.runner = runner
        self.cost = cost
        self._vocab_size = vocab_size
        self._hit_rates: dict[int, float] = {}
        self._lags: dict[int, int] = {}  # accepted guesses that it has yet to compute
        self._num_drafted: dict[int, int] = {}

    def chances(self, work: Work, limit: int) -> list[float]:
        hit_rate = self._hit_rates.get(work.sequence.id, _PRIOR_HIT_RATE)
        return [hit_rate] * min(limit, self.runner.context_length - work.end)

    def run(self, plan: list[Work], counts: dict[Work, int]) -> None:
        """Catch up with the plan, then add its likeliest tokens to the guesses of the work in `counts`."""
        self._num_drafted |= {work.sequence.id: count for work, count in counts.items()}
        works = [work for work in plan if work.sequence.salt is not None and work.end <= self.runner.context_length]
        chunks = [self._catch_up(work, num_logits=int(work in counts)) for work in works]
        works = [work for work in works if work in counts]
        while chunks:
            for work, row in zip(works, self.runner.run(chunks), strict=True):
                work.guesses.append(int(row[: self._vocab_size].argmax()))
            works = [work for work in works if len(work.guesses) < counts[work]]
            chunks = [work.chunk_of(work.guesses[-1:], work.end + len(work.guesses) - 1, 1) for work in works]

    def follow(self, work: Work) -> Iterator[None]:
        """Compute a long chunk that the target reads between steps, a piece at a time."""
        for start in range(work.start, work.end, _TOKENS_PER_PIECE):
            self.run([Work(work.sequence, start, min(start + _TOKENS_PER_PIECE, work.end))], {})
            yield

    def record(self, work: Work, num_accepted: int) -> None:
        sequence_id = work.sequence.id
        num_drafted = self._num_drafted.pop(sequence_id, 0)
        self._lags[sequence_id] = max(0, num_accepted - max(0, num_drafted - 1))
        hit_rate = self._hit_rates.get(sequence_id, _PRIOR_HIT_RATE)
        if num_drafted:
            for position in range(min(num_accepted + 1, num_drafted)):
                hit_rate += _LEARNING_RATE * ((position < num_accepted) - hit_rate)
        else:
            hit_rate += _RECOVERY_RATE * (_PRIOR_HIT_RATE - hit_rate)  # or one bad stretch would end it for good
        self._hit_rates[sequence_id] = hit_rate

    def release(self, sequence_id: int) -> None:
        self._hit_rates.pop(sequence_id, None)
        self._lags.pop(sequence_id, None)
        self._num_drafted.pop(sequence_id, None)
        self.runner.release(sequence_id)

    def _catch_up(self, work: Work, num_logits: int) -> Chunk:
        start = work.start - self._lags.pop(work.sequence.id, 0)
        # Models with one tokenizer may still pad their vocabularies differently.
        last_id = self.runner.vocab_size - 1
        token_ids = [min(token_id, last_id) for token_id in work.sequence.token_ids[start : work.end]]
        return work.chunk_of(token_ids, start, num_logits)
