"""Which entries of a cache let a sequence skip the start of its tokens.

A place is a block's worth of positions. To go on from a place, a sequence needs each table's blocks before it, as far
back as that table's window reaches, and a snapshot of its recurrent state there, if it has any.
"""

from collections.abc import Callable
from typing import NamedTuple

from openllm.engine.cache.needs import first_place
from openllm.engine.sequence import Entry, Sequence
from openllm.runners.step import BLOCK_SIZE, CacheNeeds


class Reach(NamedTuple):
    place: int
    """The furthest from which the sequence can go on."""
    fork: int
    """The furthest up to which the tables without a window are cached. There it parts from all earlier prompts."""


def page(sequence: Sequence, place: int, table: int) -> Entry:
    return Entry(sequence.block_hash(place) + table.to_bytes(2), place, table)


def snapshot(sequence: Sequence, place: int) -> Entry:
    return Entry(sequence.block_hash(place - 1) + b"state", place, None)


def reach(sequence: Sequence, needs: CacheNeeds, has: Callable[[bytes], object]) -> Reach:
    places = sequence.reusable_blocks
    last_gaps = [-1 for _ in needs.windows]
    best = fork = places.start
    for place in places:
        for table, window in enumerate(needs.windows):
            if not has(page(sequence, place, table).key):
                if not window:
                    return Reach(best, fork)
                last_gaps[table] = place
        if place not in last_gaps or None in needs.windows:
            fork = place + 1
        firsts = (first_place(window, (place + 1) * BLOCK_SIZE) for window in needs.windows)
        has_pages = all(gap < first for gap, first in zip(last_gaps, firsts, strict=True))
        may_end = not sequence.images or sequence.cut_before((place + 1) * BLOCK_SIZE) == (place + 1) * BLOCK_SIZE
        if has_pages and may_end and (not needs.state_blocks or has(snapshot(sequence, place + 1).key)):
            best = place + 1
    return Reach(best, fork)


def entries_between(sequence: Sequence, needs: CacheNeeds, start: int, end: int) -> list[Entry]:
    """What a sequence that has got to the place `start` lacks to go on from `end`, in the order of the places."""
    firsts = [first_place(window, end * BLOCK_SIZE) for window in needs.windows]
    places = range(start, end)
    pages = [page(sequence, place, table) for place in places for table, first in enumerate(firsts) if place >= first]
    return [*pages, snapshot(sequence, end)] if places and needs.state_blocks else pages
