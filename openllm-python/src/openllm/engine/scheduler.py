"""Decides which tokens each step computes."""

import time
from collections.abc import Callable

import attrs

from openllm.engine.cache.cache import Cache
from openllm.engine.cache.needs import blocks_for
from openllm.engine.cache.stops import leader_of
from openllm.engine.encodings import Encodings
from openllm.engine.pacing import Pacer, token_cost
from openllm.engine.sequence import Sequence
from openllm.engine.waiting import WaitingQueue
from openllm.runners.step import BLOCK_SIZE, Chunk

MAX_SCORED_ROWS = 128
"""The most prompt positions that get logits in one step. Each row is as long as the vocabulary."""
_LOADING_SECONDS = 0.1
"""How long a step may read prompts from the disk cache."""


@attrs.define(eq=False)
class Work:
    """A sequence's share of a step: its known tokens from `start` to `end`, then any guessed ones."""

    sequence: Sequence
    start: int
    end: int
    guesses: list[int] = attrs.Factory(list)

    def chunk(self) -> Chunk:
        sequence = self.sequence
        token_ids = sequence.token_ids[self.start : self.end] + self.guesses
        num_logits = max(0, self.end - max(self.start, sequence.first_wanted)) + len(self.guesses)
        chunk = self.chunk_of(token_ids, self.start, num_logits, sequence.adapter)
        return chunk._replace(images=sequence.images, encoded=sequence.encoded) if sequence.images else chunk

    def chunk_of(self, token_ids: list[int], start: int, num_logits: int, adapter: str | None = None) -> Chunk:
        sequence, (blocks, *more_blocks) = self.sequence, self.sequence.tables
        num_prompt_tokens, is_long = sequence.num_prompt_tokens, sequence.is_long
        chunk = Chunk(
            sequence.id, token_ids, start, blocks, num_logits, num_prompt_tokens, adapter, more_blocks, is_long
        )
        if not sequence.state:
            return chunk
        known = sequence.token_ids[max(0, start - BLOCK_SIZE) : min(start, self.end)]
        return chunk._replace(
            state=sequence.state.after(start), previous_ids=known + self.guesses[: max(0, start - self.end)]
        )


def cost_of(plan: list[Work]) -> float:
    return sum((work.end - work.start) * token_cost(work.start) for work in plan)


class Scheduler:
    """Continuous batching. Any one sequence must fit the cache by itself.

    `on_release` hears the id of each sequence that loses its blocks, by ending or by preemption.
    """

    def __init__(
        self,
        cache: Cache,
        max_num_seqs: int,
        pacer: Pacer,
        on_release: Callable[[int], None],
        encodings: Encodings | None = None,
    ) -> None:
        self.cache = cache
        self.pool = cache.pool
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self.encodings = encodings
        self.whole_work: Work | None = None
        """A chunk that may not be cut, and so is computed between the steps and not in one. Its sequence is held."""
        self._max_num_seqs = max_num_seqs
        self._pacer = pacer
        self._on_release = on_release
        self._rope_switch = self.pool.needs.rope_switch
        self._shortest_first = False

    def schedule(self) -> list[Work]:
        """Plan a step: a token for each running stream, then as much of the prompts as the pacer allows."""
        if self._rope_switch:
            self._restart_long()
        self._admit()
        self._load()
        plan = self._plan_decodes()
        if len(plan) < len(self.running):
            plan += self._plan_prefills(self._pacer.prefill_budget(cost_of(plan)), {work.sequence for work in plan})
        for work in plan:
            work.sequence.num_planned = work.end
        return plan

    def reserve_guesses(self, work: Work, count: int) -> int:
        """Find room for up to this many guesses, and return how many. A guess is not worth a preemption."""
        sequence, end = work.sequence, work.end + count
        if self._rope_switch and not sequence.is_long:
            end = min(end, self._rope_switch)
        if sequence.state:  # A token in the next block would move the state past the guesses before it, for good.
            end = min(end, blocks_for(work.end) * BLOCK_SIZE)
        return self.cache.reserve(sequence, end) - work.end

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def _is_newly_long(self, sequence: Sequence) -> bool:
        return self._rope_switch is not None and not sequence.is_long and len(sequence.token_ids) > self._rope_switch

    def _restart_long(self) -> None:
        for sequence in [each for each in self.running if self._is_newly_long(each) and not each.is_held]:
            self.remove(sequence)
            self.waiting.add(sequence, first=True)

    def _admit(self) -> None:
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return
        # Each running sequence is owed the rest of its prompt and a place to grow into, or it would soon be preempted.
        cache, num_tables = self.cache, len(self.pool.needs.windows)
        num_owed = sum(cache.num_missing(sequence) + num_tables for sequence in self.running)
        while self.waiting and len(self.running) < self._max_num_seqs:
            sequence = self.waiting.peek()
            if self._is_newly_long(sequence):
                sequence.become_long()
            shortfall = cache.num_missing(sequence) + num_owed - self.pool.num_free
            if shortfall > 0 and shortfall > cache.num_shared(sequence):
                return
            cache.open(sequence, self.running)
            self.running.append(self.waiting.pop())
            num_owed += cache.num_missing(sequence) + num_tables

    def _load(self) -> None:
        deadline = time.perf_counter() + _LOADING_SECONDS
        for sequence in self.running:
            if sequence.unloaded:
                self.cache.load(sequence, deadline)

    def _plan_decodes(self) -> list[Work]:
        plan = []
        for sequence in self.running:  # preemption shortens the list from its end, ahead of this loop
            if sequence.is_decoding and not sequence.is_held and self._make_room(sequence):
                plan.append(Work(sequence, sequence.num_computed, sequence.num_computed + 1))
        return plan

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest sequences until this one's next token has a slot. False if it had to go itself."""
        end = len(sequence.token_ids)
        while self.cache.reserve(sequence, end) < end:
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.add(youngest, first=True)
            self.num_preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _plan_prefills(self, budget: float, served: set[Sequence]) -> list[Work]:
        plan: list[Work] = []
        in_flight: set[bytes] = set()
        num_rows_left = MAX_SCORED_ROWS
        for in_turn in self._prefills_in_turn():
            sequence = self._stand_in(in_turn, served)
            if sequence in served:
                continue
            served.add(sequence)
            reusable = sequence.reusable_blocks
            if reusable and not sequence.state and sequence.block_hash(reusable[0]) in in_flight:
                continue  # another sequence computes its next block in this very step
            start = sequence.num_computed
            num_tokens = round(budget / token_cost(start)) or int(not plan)
            if sequence.num_scored is not None:
                num_tokens = min(num_tokens, num_rows_left)
            end = self._reserve_chunk(sequence, _chunk_end(sequence, num_tokens))
            if end <= start:
                continue
            if sequence.meets_whole(end):
                self.whole_work = Work(sequence, start, end)
                sequence.is_held, sequence.num_planned = True, end
                continue
            plan.append(Work(sequence, start, end))
            in_flight.update(_hashes_written(sequence, start, end))
            budget -= (end - start) * token_cost(start)
            if sequence.num_scored is not None:
                num_rows_left -= end - start
            elif end < sequence.next_pause:
                break  # the budget is spent, but for what rounding to a block left
        return plan

    def _reserve_chunk(self, sequence: Sequence, end: int) -> int:
        """Return where its next chunk ends. A prompt that must wait for an image leaves the step to others."""
        start = sequence.num_computed
        if self.encodings is None or not start < min(end, sequence.images_end):
            return self.cache.reserve(sequence, end)
        # One that is not paged has its reply so far read token by token, which in a step would hold up the streams.
        end = len(sequence.token_ids) if sequence.salt is None else sequence.cut_after(end)
        is_supplied = self.encodings.supply(sequence, end)
        sequence.awaits_image = not is_supplied or (self.whole_work is not None and sequence.meets_whole(end))
        return start if sequence.awaits_image else sequence.cut_before(self.cache.reserve(sequence, end))

    def _prefills_in_turn(self) -> list[Sequence]:
        """Oldest first and shortest first, by turns: no short prompt waits for a long one, and none starves."""
        prefills = [each for each in self.running if not (each.is_decoding or each.is_held or each.unloaded)]
        if self._shortest_first:
            prefills.sort(key=lambda sequence: sequence.num_pending)
        self._shortest_first = not self._shortest_first
        return prefills

    def _stand_in(self, sequence: Sequence, served: set[Sequence]) -> Sequence:
        """A sequence gives its turn to one that is further on the way to a snapshot that it waits for."""
        while sequence not in served:
            self.cache.reuse(sequence)
            if (leader := leader_of(sequence, self.running)) is sequence:
                break
            sequence = leader
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.cache.close(sequence)
        if self.encodings:
            self.encodings.release(sequence)
        if self.whole_work and self.whole_work.sequence is sequence:
            self.whole_work = None
        self._on_release(sequence.id)


def _chunk_end(sequence: Sequence, num_tokens: int) -> int:
    """A prompt that must be cut is cut at a block's end where possible, since only full blocks can be shared."""
    end = sequence.num_computed + num_tokens
    if end >= sequence.next_pause:
        return sequence.next_pause
    aligned = end - end % BLOCK_SIZE
    return aligned if aligned > sequence.num_computed else end


def _hashes_written(sequence: Sequence, start: int, end: int) -> list[bytes]:
    if sequence.salt is None:
        return []
    num_full = len(sequence.token_ids) // BLOCK_SIZE
    return [sequence.block_hash(index) for index in range(start // BLOCK_SIZE, min(blocks_for(end), num_full))]
