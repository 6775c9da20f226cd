"""Keeps llama.cpp's KV cache in step with our blocks.

llama.cpp has no block tables. A cell of its cache holds one position, and belongs to any number of its sequences, here
called slots. So a block is the cells of the slots that hold it, and a finished sequence's slot stays as it is, for
later ones to share. A block never has two sets of cells, so the cache needs as many as the pool has positions.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Protocol

import attrs

from openllm.runners.step import BLOCK_SIZE, Chunk

TO_THE_END = -1


class Cells(Protocol):
    def drop(self, slot: int, start: int, end: int) -> None: ...

    def share(self, source: int, target: int, start: int, end: int) -> None: ...

    def compute(self, slot: int, token_ids: Sequence[int], start: int) -> None: ...


@attrs.define(eq=False)
class _Slot:
    id: int
    places: dict[int, int] = attrs.Factory(dict)
    """Where in its sequence each block that it holds stands. An idle slot may have gaps."""
    end: int = 0


class Slots:
    def __init__(self, cells: Cells, num_slots: int, *, keeps_finished: bool) -> None:
        """There must be a slot for each sequence that runs."""
        self._cells = cells
        self._keeps_finished = keeps_finished
        self._idle = [_Slot(number) for number in range(num_slots)]  # the longest idle first
        self._running: dict[int, _Slot] = {}
        self._holders: defaultdict[int, list[_Slot]] = defaultdict(list)
        self._tokens: defaultdict[int, list[int]] = defaultdict(list)

    def prepare(self, chunk: Chunk) -> int:
        """Return a slot that holds exactly the positions before the chunk, which must be computed next."""
        slot = self._running.get(chunk.sequence_id) or self._claim(chunk.sequence_id)
        if chunk.start < slot.end:
            self._cut(slot, chunk.start)
        elif chunk.start > slot.end:
            self._cut(slot, slot.end - slot.end % BLOCK_SIZE)
            self._fill(slot, chunk.blocks, chunk.start // BLOCK_SIZE)
        self._note_writes(slot, chunk)
        return slot.id

    def release(self, sequence_id: int) -> None:
        if (slot := self._running.pop(sequence_id, None)) is not None:
            if not self._keeps_finished:
                self._cut(slot, 0)
            self._idle.append(slot)

    def _claim(self, sequence_id: int) -> _Slot:
        slot = next((slot for slot in self._idle if not slot.places), self._idle[0])
        self._idle.remove(slot)
        self._running[sequence_id] = slot
        self._cut(slot, 0)
        return slot

    def _cut(self, slot: _Slot, end: int) -> None:
        self._cells.drop(slot.id, end, TO_THE_END)
        for block in [block for block, place in slot.places.items() if place * BLOCK_SIZE >= end]:
            del slot.places[block]
            self._holders[block].remove(slot)
        slot.end = end

    def _fill(self, slot: _Slot, blocks: Sequence[int], num_blocks: int) -> None:
        """Give a slot the blocks that the scheduler found in its cache."""
        places = range(slot.end // BLOCK_SIZE, num_blocks)
        sources = [next(iter(self._holders[blocks[place]]), None) for place in places]
        for source, pairs in itertools.groupby(zip(sources, places, strict=True), lambda pair: pair[0]):
            run = [place for _, place in pairs]
            start, end = run[0] * BLOCK_SIZE, (run[-1] + 1) * BLOCK_SIZE
            if source is None:  # Their last holder was needed for another sequence.
                self._cells.compute(slot.id, [token for place in run for token in self._tokens[blocks[place]]], start)
            else:
                self._cells.share(source.id, slot.id, start, end)
            for place in run:
                self._hold(slot, blocks[place], place)

    def _note_writes(self, slot: _Slot, chunk: Chunk) -> None:
        slot.end = chunk.start + len(chunk.token_ids)
        for place in range(chunk.start // BLOCK_SIZE, (slot.end - 1) // BLOCK_SIZE + 1):
            block, offset = chunk.blocks[place], place * BLOCK_SIZE - chunk.start
            if block not in slot.places:
                self._erase(block)
                self._hold(slot, block, place)
            self._tokens[block][max(-offset, 0) :] = chunk.token_ids[max(offset, 0) : offset + BLOCK_SIZE]

    def _erase(self, block: int) -> None:
        """The pool has handed the block out anew."""
        for holder in self._holders.pop(block, ()):
            start = holder.places.pop(block) * BLOCK_SIZE
            self._cells.drop(holder.id, start, start + BLOCK_SIZE)

    def _hold(self, slot: _Slot, block: int, place: int) -> None:
        slot.places[block] = place
        self._holders[block].append(slot)
