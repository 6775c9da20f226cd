"""Lends each running sequence its blocks: pages for its tables, and room for its recurrent state.

What a sequence has finished is published under the hash of its tokens, where others find it until its blocks are
needed. A snapshot is never copied: a state's blocks are published as they are, and its next move writes to others.
"""

import time
from collections import deque
from collections.abc import Iterable

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.disk import DiskCache
from openllm.engine.cache.needs import blocks_for, first_place, page_blocks, with_wholes
from openllm.engine.cache.prefixes import entries_between, page, reach, snapshot
from openllm.engine.cache.stops import plan_stops, stop_at_marked_token
from openllm.engine.sequence import FREED, Entry, Sequence
from openllm.runners.step import BLOCK_SIZE, State


class Cache:
    def __init__(self, pool: BlockPool, disk: DiskCache | None = None) -> None:
        self.pool = pool
        self._needs = pool.needs
        self._disk = disk

    def num_missing(self, sequence: Sequence) -> int:
        """The most blocks that it may yet take to compute the tokens that it has."""
        needs = with_wholes(self._needs, sequence.images)
        num_places = max(0, blocks_for(len(sequence.token_ids)) - sequence.num_places)
        for_state = needs.state_blocks + needs.recent_blocks if sequence.state is None else 0
        return page_blocks(needs, num_places) + for_state + needs.state_blocks - len(sequence.snapshot)

    def num_shared(self, sequence: Sequence) -> int:
        """How many of those other sequences hold already. One within a window saves nothing once that moves on."""
        entries = entries_between(sequence, self._needs, 0, reach(sequence, self._needs, self.pool.find).place)
        whole = [entry for entry in entries if entry.table is not None and not self._needs.windows[entry.table]]
        return sum(self.pool.is_used(block) for block in self._blocks_of(whole))

    def open(self, sequence: Sequence, others: Iterable[Sequence]) -> None:
        """Start a sequence on what is cached. The caller has checked that it fits."""
        needs, pool = self._needs, self.pool
        sequence.tables, sequence.opened_ns = [[] for _ in needs.windows], time.time_ns()
        pool.follow_memory()
        if self._disk:
            self._disk.yield_to(sequence)
        cached = reach(sequence, needs, self._has)
        keeps_snapshots = needs.state_blocks and sequence.salt is not None
        if keeps_snapshots:
            for mark in sequence.marks:
                self._refresh(sequence, min(mark // BLOCK_SIZE, cached.place))
        # All that is in memory is held first, so that neither the rest nor the state evicts it.
        entries = entries_between(sequence, needs, 0, cached.place)
        sequence.loaded = self._blocks_of(entries)
        sequence.unloaded = deque(entry for entry in entries if not pool.find(entry.key))
        pool.share(sequence.loaded)
        if needs.state_blocks:
            sequence.state = State(0, (), pool.take(needs.state_blocks), pool.take(needs.recent_blocks))
        if keeps_snapshots:
            for other in plan_stops(sequence, cached, others):
                self._stop_if_due(other)
        if not sequence.unloaded:
            self.reuse(sequence)

    def load(self, sequence: Sequence, deadline: float) -> None:
        """Read what the disk holds of a sequence: one entry, and more until the deadline."""
        while self._disk and sequence.unloaded:
            entry = sequence.unloaded.popleft()
            count = self._needs.state_blocks if entry.table is None else 1
            if found := self.pool.find(entry.key):  # Another sequence has brought it since.
                self.pool.share(found)
                sequence.loaded += found
                continue
            blocks = self.pool.take(count) if count <= self.pool.num_free else []
            sequence.loaded += blocks
            if blocks and self._disk.read(entry.key, blocks):
                self.pool.publish(entry.key, blocks)
            else:
                if blocks:  # What follows a bad file is computed again, so it is written again too.
                    self._disk.discard([entry, *sequence.unloaded])
                sequence.unloaded.clear()
            if time.perf_counter() > deadline:
                break

    def reuse(self, sequence: Sequence) -> None:
        """Skip as many of its next places as memory holds."""
        start, end = sequence.num_computed // BLOCK_SIZE, reach(sequence, self._needs, self.pool.find).place
        if end > start:
            self._skip(sequence, start, end)
        self.pool.release(sequence.loaded)
        sequence.loaded = []

    def reserve(self, sequence: Sequence, end: int) -> int:
        """Give a sequence free blocks for the positions below `end`. Return the end that they reach."""
        while sequence.num_places * BLOCK_SIZE < end:
            if self.pool.num_free < len(sequence.tables):
                return sequence.num_places * BLOCK_SIZE
            for table in sequence.tables:
                table += self.pool.take(1)
        return end

    def advance(self, sequence: Sequence, num_computed: int) -> None:
        """Record that positions were written, publish the blocks that this fills, and free those left behind."""
        places = range(sequence.num_computed // BLOCK_SIZE, num_computed // BLOCK_SIZE)
        if places and sequence.salt is not None:
            entries = []
            for place in places:
                for index, table in enumerate(sequence.tables):
                    entries.append(page(sequence, place, index))
                    self.pool.publish(entries[-1].key, [table[place]])
            self._save(sequence, entries)
        if sequence.state and sequence.salt is not None:
            stop_at_marked_token(sequence)
        self._move_to(sequence, num_computed, sequence.state and sequence.state.after(num_computed))
        self._stop_if_due(sequence)

    def close(self, sequence: Sequence) -> None:
        """Take back a sequence's blocks. Its state stays as a snapshot, for the next turn or after a preemption."""
        if state := sequence.state:
            if sequence.has_own_state and sequence.salt is not None:
                self._publish_state(sequence, state)
            self.pool.release([*sequence.snapshot, *state.next_blocks, *state.recent])
        pages = [block for place in zip(*sequence.tables, strict=True) for block in place if block != FREED]
        self.pool.release([*pages, *sequence.loaded])
        sequence.forget_blocks()
        if self._disk:
            self._disk.go_on(sequence)

    def shut_down(self) -> None:
        if self._disk:
            self._disk.close()

    def _has(self, key: bytes) -> bool:
        return self.pool.find(key) is not None or (self._disk is not None and self._disk.has(key))

    def _blocks_of(self, entries: list[Entry]) -> list[int]:
        return [block for entry in entries for block in self.pool.find(entry.key) or ()]

    def _save(self, sequence: Sequence, entries: list[Entry]) -> None:
        if self._disk:
            self._disk.save(entries, sequence.opened_ns)

    def _refresh(self, sequence: Sequence, place: int) -> None:
        """A conversation goes on from its latest snapshot, which must not make that of its system text look unused."""
        entries = entries_between(sequence, self._needs, 0, place)
        self.pool.share(blocks := self._blocks_of(entries))
        self.pool.release(blocks)
        self._save(sequence, entries)

    def _skip(self, sequence: Sequence, start: int, end: int) -> None:
        entries, state = entries_between(sequence, self._needs, start, end), sequence.state
        self.pool.share(self._blocks_of(entries))
        self._save(sequence, entries)
        for table in sequence.tables:
            self.pool.release(table[start:])  # its own part-written copy of the first of them
            table[start:] = [FREED] * (end - start)
        for entry in entries:
            blocks = self._blocks_of([entry])
            if entry.table is not None:
                sequence.tables[entry.table][entry.place] = blocks[0]
            elif state:
                state = state._replace(position=end * BLOCK_SIZE, blocks=blocks)
        if len(sequence.token_ids) == sequence.num_prompt_tokens:
            sequence.num_cached_tokens += end * BLOCK_SIZE - sequence.num_computed
        sequence.stops = {place: stop for place, stop in sequence.stops.items() if place > end}
        self._move_to(sequence, end * BLOCK_SIZE, state)

    def _move_to(self, sequence: Sequence, num_computed: int, state: State | None) -> None:
        for window, table in zip(self._needs.windows, sequence.tables, strict=True):
            if window:
                left = slice(first_place(window, sequence.num_computed), first_place(window, num_computed))
                self.pool.release([block for block in table[left] if block != FREED])
                table[left] = [FREED] * len(table[left])
        if state is not sequence.state:
            self.pool.release(sequence.snapshot)
        sequence.num_computed, sequence.state = num_computed, state
        if sequence.encoded:
            sequence.drop_passed_images()

    def _stop_if_due(self, sequence: Sequence) -> None:
        if not (state := sequence.state) or not sequence.stops:
            return
        place = state.position // BLOCK_SIZE
        is_due = place in sequence.stops and sequence.has_own_state and self.pool.num_free >= len(state.blocks)
        if is_due and self._publish_state(sequence, state):
            sequence.state = state._replace(next_blocks=self.pool.take(len(state.blocks)))
        sequence.stops = {each: stop for each, stop in sequence.stops.items() if each > place}

    def _publish_state(self, sequence: Sequence, state: State) -> bool:
        entry = snapshot(sequence, state.position // BLOCK_SIZE)
        is_new = self.pool.publish(entry.key, state.blocks)
        self._save(sequence, [entry])
        return is_new
