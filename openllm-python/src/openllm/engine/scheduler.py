"""Decides which tokens each step computes, and in which blocks."""

from collections.abc import Callable

import attrs

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.pacing import Pacer, token_cost
from openllm.engine.sequence import Sequence, blocks_for
from openllm.engine.waiting import WaitingQueue
from openllm.runners.step import BLOCK_SIZE, Chunk

MAX_SCORED_ROWS = 128
"""The most prompt positions that get logits in one step. Each row is as long as the vocabulary."""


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
        return Chunk(
            sequence.id,
            token_ids,
            self.start,
            sequence.blocks,
            num_logits,
            sequence.num_prompt_tokens,
            sequence.adapter,
        )


def cost_of(plan: list[Work]) -> float:
    return sum((work.end - work.start) * token_cost(work.start) for work in plan)


class Scheduler:
    """Continuous batching. Any one sequence must fit the pool by itself.

    `on_release` hears the id of each sequence that loses its blocks, by ending or by preemption.
    """

    def __init__(self, pool: BlockPool, max_num_seqs: int, pacer: Pacer, on_release: Callable[[int], None]) -> None:
        self.pool = pool
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self._max_num_seqs = max_num_seqs
        self._pacer = pacer
        self._on_release = on_release
        self._shortest_first = False

    def schedule(self) -> list[Work]:
        """Plan a step: a token for each running stream, then as much of the prompts as the pacer allows."""
        self._admit()
        plan = self._plan_decodes()
        if len(plan) < len(self.running):
            plan += self._plan_prefills(self._pacer.prefill_budget(cost_of(plan)))
        return plan

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Give a sequence free blocks for the positions below `end`. Return the end that they reach."""
        while len(sequence.blocks) * BLOCK_SIZE < end:
            if not self.pool.num_free:
                return len(sequence.blocks) * BLOCK_SIZE
            sequence.blocks.append(self.pool.take())
        return end

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        """Record that positions were written, and publish the blocks that this fills."""
        if sequence.salt is not None:
            for index in range(sequence.num_computed // BLOCK_SIZE, num_computed // BLOCK_SIZE):
                self.pool.publish(sequence.blocks[index], sequence.block_hash(index))
        sequence.num_computed = num_computed

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def _admit(self) -> None:
        if not self.waiting or len(self.running) >= self._max_num_seqs:
            return
        # Each running sequence is owed the rest of its prompt and a block to grow into, or it would soon be preempted.
        num_owed = sum(sequence.num_missing_blocks + 1 for sequence in self.running)
        while self.waiting and len(self.running) < self._max_num_seqs:
            sequence = self.waiting.peek()
            num_shared = sum(map(self.pool.is_used, self._find_cached(sequence)))
            if sequence.num_missing_blocks - num_shared > self.pool.num_free - num_owed:
                return
            self.running.append(self.waiting.pop())
            self._reuse_cached(sequence)
            num_owed += sequence.num_missing_blocks + 1

    def _plan_decodes(self) -> list[Work]:
        plan = []
        for sequence in self.running:  # preemption shortens the list from its end, ahead of this loop
            if sequence.is_decoding and not sequence.is_held and self._make_room(sequence):
                plan.append(Work(sequence, sequence.num_computed, sequence.num_computed + 1))
        return plan

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest sequences until this one's next token has a slot. False if it had to go itself."""
        end = len(sequence.token_ids)
        while self.reserve(sequence, end) < end:
            youngest = self.running.pop()
            self._release(youngest)
            self.waiting.add(youngest, first=True)
            self.num_preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _plan_prefills(self, budget: float) -> list[Work]:
        plan: list[Work] = []
        in_flight: set[bytes] = set()
        num_rows_left = MAX_SCORED_ROWS
        for sequence in self._prefills_in_turn():
            self._reuse_cached(sequence)
            reusable = sequence.reusable_blocks
            if reusable and sequence.block_hash(reusable[0]) in in_flight:
                continue  # another sequence computes its next block in this very step
            start = sequence.num_computed
            num_tokens = round(budget / token_cost(start)) or int(not plan)
            if sequence.num_scored is not None:
                num_tokens = min(num_tokens, num_rows_left)
            end = self.reserve(sequence, _chunk_end(sequence, num_tokens))
            if end <= start:
                continue
            plan.append(Work(sequence, start, end))
            in_flight.update(_hashes_written(sequence, start, end))
            budget -= (end - start) * token_cost(start)
            if sequence.num_scored is not None:
                num_rows_left -= end - start
            elif end < len(sequence.token_ids):
                break  # the budget is spent, but for what rounding to a block left
        return plan

    def _prefills_in_turn(self) -> list[Sequence]:
        """Oldest first and shortest first, by turns: no short prompt waits for a long one, and none starves."""
        prefills = [sequence for sequence in self.running if not (sequence.is_decoding or sequence.is_held)]
        if self._shortest_first:
            prefills.sort(key=lambda sequence: sequence.num_pending)
        self._shortest_first = not self._shortest_first
        return prefills

    def _find_cached(self, sequence: Sequence) -> list[int]:
        return self.pool.find(map(sequence.block_hash, sequence.reusable_blocks))

    def _reuse_cached(self, sequence: Sequence) -> None:
        if not (found := self._find_cached(sequence)):
            return
        first = sequence.num_computed // BLOCK_SIZE
        self.pool.share(found)
        self.pool.release(sequence.blocks[first:])  # its own part-written copy of the first of them
        sequence.blocks[first:] = found
        end = len(sequence.blocks) * BLOCK_SIZE
        if len(sequence.token_ids) == sequence.num_prompt_tokens:
            sequence.num_cached_tokens += end - sequence.num_computed
        sequence.num_computed = end

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.num_computed = 0
        sequence.is_held = False
        if len(sequence.token_ids) == sequence.num_prompt_tokens:
            sequence.num_cached_tokens = 0
        self._on_release(sequence.id)


def _chunk_end(sequence: Sequence, num_tokens: int) -> int:
    """A prompt that must be cut is cut at a block's end where possible, since only full blocks can be shared."""
    end = sequence.num_computed + num_tokens
    if end >= len(sequence.token_ids):
        return len(sequence.token_ids)
    aligned = end - end % BLOCK_SIZE
    return aligned if aligned > sequence.num_computed else end


def _hashes_written(sequence: Sequence, start: int, end: int) -> list[bytes]:
    if sequence.salt is None:
        return []
    num_full = len(sequence.token_ids) // BLOCK_SIZE
    return [sequence.block_hash(index) for index in range(start // BLOCK_SIZE, min(blocks_for(end), num_full))]
