"""How many blocks a sequence holds, given what its runner keeps of it."""

import bisect
import itertools
from collections.abc import Sequence

from openllm.runners.step import BLOCK_SIZE, CacheNeeds, PlacedImage


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


def first_place(window: int | None, position: int) -> int:
    """The first place in a table that the token at this position reads."""
    return max(0, position - window + 1) // BLOCK_SIZE if window else 0


def page_blocks(needs: CacheNeeds, num_places: int) -> int:
    """The most blocks that a sequence's tables hold at once, to get through this many places."""
    return sum(min(num_places, blocks_for(window) + 1) if window else num_places for window in needs.windows)


def blocks_needed(needs: CacheNeeds, num_places: int) -> int:
    """With those of its recurrent state, and of a snapshot that it goes on from."""
    return page_blocks(needs, num_places) + 2 * needs.state_blocks + needs.recent_blocks


def with_wholes(needs: CacheNeeds, images: Sequence[PlacedImage]) -> CacheNeeds:
    """While positions are computed together, a table holds them all, and its window before the first."""
    if not images:
        return needs
    longest = max(len(image.whole) for image in images)
    return needs._replace(windows=tuple(window and window + longest for window in needs.windows))


def tokens_that_fit(needs: CacheNeeds, num_blocks: int, most: int) -> int:
    """The length of the longest sequence, up to `most`, that this many blocks can hold."""
    places = range(1, blocks_for(most) + 1)
    return min(most, BLOCK_SIZE * bisect.bisect(places, num_blocks, key=lambda count: blocks_needed(needs, count)))


def with_draft(model: CacheNeeds, draft: CacheNeeds) -> CacheNeeds:
    """Blocks that serve both models. The draft model lags by its accepted guesses, which fit a block."""
    lagging = [window and window + BLOCK_SIZE for window in draft.windows]
    pairs = itertools.zip_longest(model.windows, lagging, fillvalue=1)
    return model._replace(
        windows=tuple(max(ours, theirs) if ours and theirs else None for ours, theirs in pairs),
        state_blocks=max(model.state_blocks, draft.state_blocks),
        recent_blocks=max(model.recent_blocks, draft.recent_blocks),
    )
