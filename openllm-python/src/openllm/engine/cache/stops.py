"""Where a prompt leaves snapshots of its recurrent state.

A snapshot is as large as the keys and values of a thousand tokens or more, so one is taken only where another prompt
is likely to go on. Besides these stops, a sequence that ends leaves its last state.
"""

import bisect
from collections.abc import Iterable

from openllm.engine.cache.prefixes import Reach
from openllm.engine.sequence import Sequence
from openllm.runners.step import BLOCK_SIZE

_LEAST_FORK_GAIN = 2
"""In places. Prompts that share less are quicker to compute again."""


def plan_stops(sequence: Sequence, cached: Reach, others: Iterable[Sequence]) -> list[Sequence]:
    """Give a newcomer its stops. Return those of the `others` that are to stop too, where it parts from them."""
    # A chat template writes the last few tokens of a prompt differently once the reply has joined the history.
    places = [len(sequence.token_ids) // BLOCK_SIZE - 1, *(mark // BLOCK_SIZE for mark in sequence.marks)]
    places.append(sequence.images_end // BLOCK_SIZE)  # for another question about the same images
    worthwhile = range(cached.place + _LEAST_FORK_GAIN, sequence.reusable_blocks.stop + 1)
    places += [cached.fork] if cached.fork in worthwhile else []
    helpers = []
    for other in others:
        fork = _fork(sequence, other, worthwhile)
        if fork and other.state and fork * BLOCK_SIZE >= other.state.position:
            places.append(fork)
            other.stops[fork] = other.block_hash(fork - 1)
            helpers.append(other)
    last = (len(sequence.token_ids) - 1) // BLOCK_SIZE
    sequence.stops = {place: sequence.block_hash(place - 1) for place in places if 0 < place <= last}
    return helpers


def stop_at_marked_token(sequence: Sequence) -> None:
    """At the first of them in a reply. It opens a tool call, which clients and templates write anew."""
    start = max(sequence.num_computed, sequence.num_prompt_tokens)
    if sequence.marked_token is not None and sequence.marked_token in sequence.token_ids[start:]:
        if place := sequence.token_ids.index(sequence.marked_token, start) // BLOCK_SIZE:
            sequence.stops[place] = sequence.block_hash(place - 1)
        sequence.marked_token = None


def leader_of(sequence: Sequence, running: Iterable[Sequence]) -> Sequence:
    """Of the sequences on their way to a snapshot that this one could use, the furthest. It may be this one."""
    wanted = {stop for place, stop in sequence.stops.items() if place <= sequence.reusable_blocks.stop}
    if not wanted:
        return sequence
    ready = (each for each in running if each is sequence or not (each.is_held or each.unloaded or each.awaits_image))
    bound_there = (each for each in ready if not wanted.isdisjoint(each.stops.values()))
    return max(bound_there, key=lambda each: each.num_computed)


def _fork(sequence: Sequence, other: Sequence, places: range) -> int | None:
    """The last of these places before which the two have the same tokens, and which the other has begun."""
    if other is sequence or other.salt != sequence.salt:
        return None
    places = range(places.start, min(places.stop, (len(other.token_ids) - 1) // BLOCK_SIZE + 1))
    count = bisect.bisect(
        places, False, key=lambda place: sequence.block_hash(place - 1) != other.block_hash(place - 1)
    )
    return places[count - 1] if count else None
