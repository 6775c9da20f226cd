"""How many blocks a sequence holds, given the window of each of its block tables. None stands for no window."""

import bisect
import itertools
from typing import TypeAlias

from openllm.runners.step import BLOCK_SIZE

Windows: TypeAlias = tuple[int | None, ...]


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def first_place(window: int | None, position: int) -> int:
    """The first place in a table that the token at this position reads."""
    return max(0, position - window + 1) // BLOCK_SIZE if window else 0


def blocks_needed(windows: Windows, num_places: int) -> int:
    """The most blocks that a sequence must hold at once, to get through this many places."""
    return sum(min(num_places, blocks_for(window) + 1) if window else num_places for window in windows)


def tokens_that_fit(windows: Windows, num_blocks: int, most: int) -> int:
    """The length of the longest sequence, up to `most`, that this many blocks can hold."""
    places = range(1, blocks_for(most) + 1)
    return min(most, BLOCK_SIZE * bisect.bisect(places, num_blocks, key=lambda count: blocks_needed(windows, count)))


def with_draft(model: Windows, draft: Windows) -> Windows:
    """Tables that serve both models. The draft model lags by its accepted guesses, which fit a block."""
    lagging = [window and window + BLOCK_SIZE for window in draft]
    pairs = itertools.zip_longest(model, lagging, fillvalue=1)
    return tuple(max(ours, theirs) if ours and theirs else None for ours, theirs in pairs)
