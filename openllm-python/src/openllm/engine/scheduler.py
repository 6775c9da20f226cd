"""Decides which tokens each step computes, and in which blocks."""

from collections.abc import Callable

import attrs

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.windows import blocks_for, blocks_needed, first_place
from openllm.engine.pacing import Pacer, token_cost
from openllm.engine.sequence import FREED, Sequence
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
        return self.chunk_of(token_ids, self.start, num_logits, sequence.adapter)

    def chunk_of(self, token_ids: list[int], start: int, num_logits: int, adapter: str | None = None) -> Chunk:
        sequence, (blocks, *more_blocks) = self.sequence, self.sequence.tables
        num_prompt_tokens, is_long = sequence.num_prompt_tokens, sequence.is_long
        return Chunk(
            sequence.id, token_ids, start, blocks, num_logits, num_prompt_tokens, adapter, more_blocks, is_long
        )


def cost_of(plan: list[Work]) -> float:
    return sum((work.end - work.start) * token_cost(work.start) for work in plan)


class Scheduler:
    """Continuous batching. Any one sequence must fit the pool by itself.

    `on_release` hears the id of each sequence that loses its blocks, by ending or by preemption. `rope_switch` is the
    runner's.
    """

    def __init__(
        self,
        pool: BlockPool,
        max_num_seqs: int,
        pacer: Pacer,
        on_release: Callable[[int], None],
        rope_switch: int | None = None,
    ) -> None:
        self.pool = pool
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self._max_num_seqs = max_num_seqs
        self._pacer = pacer
        self._on_release = on_release
        self._rope_switch = rope_switch
        self._shortest_first = False

    def schedule(self) -> list[Work]:
        """Plan a step: a token for each running stream, then as much of the prompts as the pacer allows."""
        if self._rope_switch:
            self._restart_long()
        self._admit()
        plan = self._plan_decodes()
        if len(plan) < len(self.running):
            plan += self._plan_prefills(self._pacer.prefill_budget(cost_of(plan)))
        return plan

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Give a sequence free blocks for the positions below `end`. Return the end that they reach."""
        if self._rope_switch and not sequence.is_long:
            end = min(end, self._rope_switch)  # Only a guess could lie beyond it.
        while sequence.num_places * BLOCK_SIZE < end:
            if self.pool.num_free < len(sequence.tables):
                return sequence.num_places * BLOCK_SIZE
            for table in sequence.tables:
                table.append(self.pool.take())
        return end

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        """Record that positions were written, publish the blocks that this fills, and free those left behind."""
        if sequence.salt is not None:
            for place in range(sequence.num_computed // BLOCK_SIZE, num_computed // BLOCK_SIZE):
                for index, table in enumerate(sequence.tables):
                    self.pool.publish(table[place], sequence.block_hash(place, index))
        self._move_to(sequence, num_computed)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self._release(sequence)
        else:
            self.waiting.remove(sequence)

    def _move_to(self, sequence: Sequence, num_computed: int) -> None:
        for window, table in zip(self.pool.windows, sequence.tables, strict=True):
            if window:
                left = slice(first_place(window, sequence.num_computed), first_place(window, num_computed))
                self.pool.release([block for block in table[left] if block != FREED])
                table[left] = [FREED] * len(table[left])
        sequence.num_computed = num_computed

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
        num_tables = len(self.pool.windows)
        num_owed = sum(self._num_missing(sequence) + num_tables for sequence in self.running)
        while self.waiting and len(self.running) < self._max_num_seqs:
            sequence = self.waiting.peek()
            if self._is_newly_long(sequence):
                sequence.become_long()
            # A shared block within a window saves nothing: the sequence needs one of its own once the window moves on.
            whole = [
                table
                for window, table in zip(self.pool.windows, self._find_cached(sequence), strict=True)
                if not window
            ]
            num_shared = sum(self.pool.is_used(block) for table in whole for block in table)
            if self._num_missing(sequence) - num_shared > self.pool.num_free - num_owed:
                return
            self.running.append(self.waiting.pop())
            sequence.tables = [[] for _ in range(num_tables)]
            self._reuse_cached(sequence)
            num_owed += self._num_missing(sequence) + num_tables

    def _num_missing(self, sequence: Sequence) -> int:
        return blocks_needed(self.pool.windows, max(0, blocks_for(len(sequence.token_ids)) - sequence.num_places))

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

    def _find_cached(self, sequence: Sequence) -> list[list[int]]:
        """For each table, the blocks of the longest run of next places after which the sequence could go on."""
        windows, places = self.pool.windows, sequence.reusable_blocks
        found: list[list[int]] = [[] for _ in windows]
        last_gaps, end = [FREED for _ in windows], places.start
        for place in places:
            for index, table in enumerate(found):
                block = self.pool.find(sequence.block_hash(place, index))
                table.append(FREED if block is None else block)
                if block is None:
                    last_gaps[index] = place
            gaps = list(zip(windows, last_gaps, strict=True))
            if all(gap < first_place(window, (place + 1) * BLOCK_SIZE) for window, gap in gaps):
                end = place + 1
            elif any(not window and gap == place for window, gap in gaps):
                break
        firsts = [first_place(window, end * BLOCK_SIZE) for window in windows]
        return [
            [block if place >= first else FREED for place, block in zip(range(places.start, end), table, strict=False)]
            for first, table in zip(firsts, found, strict=True)
        ]

    def _reuse_cached(self, sequence: Sequence) -> None:
        found, first = self._find_cached(sequence), sequence.num_computed // BLOCK_SIZE
        if not found[0]:
            return
        for table, blocks in zip(sequence.tables, found, strict=True):
            self.pool.share([block for block in blocks if block != FREED])
            self.pool.release(table[first:])  # its own part-written copy of the first of them
            table[first:] = blocks
        end = sequence.num_places * BLOCK_SIZE
        if len(sequence.token_ids) == sequence.num_prompt_tokens:
            sequence.num_cached_tokens += end - sequence.num_computed
        self._move_to(sequence, end)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release([block for place in zip(*sequence.tables, strict=True) for block in place if block != FREED])
        sequence.tables = [[]]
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
