"""Ways to shorten an input, for a caller that has asked for it. What cannot be made to fit comes back too long."""

import bisect
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from openllm.text.infill import Surroundings
from openllm.text.templates.content import text_in, with_text_end
from openllm.text.templates.messages import Message

T = TypeVar("T")
Gap = tuple[str, Surroundings]

_PREFIX_TO_SUFFIX = 3


def prompt_room(context_length: int, limit: int | None) -> int:
    """The tokens that a shortened prompt may have. The reply keeps its limit, or a quarter of the context."""
    return context_length - max(1, min(limit or context_length, context_length // 4))


def shorten_chat(
    messages: Sequence[Message], size_of: Callable[[Sequence[Message]], int], room: int, window: int
) -> Sequence[Message]:
    """The oldest exchanges go first, and then the beginnings of the last one's texts. System messages stay whole.

    The last one is not cut for the sake of the reply's room, but only if it fills the whole `window`. It keeps its
    images.
    """
    starts = [place for place, message in enumerate(messages) if message["role"] == "user"]

    def fits(kept: Sequence[Message]) -> bool:
        return size_of(kept) <= room

    def last_exchanges(count: int) -> Sequence[Message]:
        start = starts[-count] if count <= len(starts) else 0
        return [message for place, message in enumerate(messages) if place >= start or message["role"] == "system"]

    def text_ends(length: int) -> Sequence[Message]:
        return [m if m["role"] == "system" else {**m, "content": with_text_end(m["content"], length)} for m in last]

    if kept := _largest(last_exchanges, len(starts) + 1, fits):
        return kept
    if size_of(last := last_exchanges(1)) < window:
        return last
    return _largest(text_ends, max(len(text_in(message["content"])) for message in last), fits) or last


def shorten_gap(prefix: str, around: Surroundings, fits: Callable[[Gap], bool]) -> Gap:
    """The first of the other files go first, and then what lies farthest from the gap."""

    def last_files(count: int) -> Gap:
        return prefix, attrs.evolve(around, files=around.files[-count:])

    def nearest(length: int) -> Gap:
        return prefix[-length * _PREFIX_TO_SUFFIX :], Surroundings(around.suffix[:length])

    longest = max(len(prefix), len(around.suffix), 1)
    return _largest(last_files, len(around.files), fits) or _largest(nearest, longest, fits) or (prefix, around)


def shorten_tokens(token_ids: list[int], room: int, num_kept: int) -> list[int]:
    """The first `num_kept` stay, and then the last. At most, or if that is negative, half the room is the first's."""
    num_kept = num_kept if 0 <= num_kept < room // 2 else room // 2
    return token_ids[:num_kept] + token_ids[max(num_kept, len(token_ids) - room + num_kept) :]


def _largest(make: Callable[[int], T], most: int, fits: Callable[[T], bool]) -> T | None:
    """Of those that are made with a size from 1 to `most`."""
    if most and fits(whole := make(most)):
        return whole
    size = bisect.bisect(range(1, most), False, key=lambda size: not fits(make(size)))
    return make(size) if size else None
