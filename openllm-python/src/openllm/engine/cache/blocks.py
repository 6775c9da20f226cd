"""Who holds which block, and which free blocks still hold something worth finding."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Sequence

from openllm.runners.step import CacheNeeds

_ONE_TABLE = CacheNeeds()


class BlockPool:
    """Counts references to block ids.

    A free block is blank (used before, holds nothing), cached (part of a published entry) or untouched. An untouched
    block costs no memory until it is written, so it is handed out only when there is no blank one and fewer than
    `max_cached` are cached. The memory in use thus stays within the peak load plus `max_cached` blocks.

    An entry is one block of keys and values, or the blocks of a snapshot, which are held and evicted together.
    """

    def __init__(
        self,
        num_blocks: int,
        max_cached: int | None = None,
        needs: CacheNeeds = _ONE_TABLE,
        share_now: Callable[[int], int] | None = None,
    ) -> None:
        """Given how many blocks are cached, `share_now` says how many may be, with the memory that is free by now."""
        self.num_blocks = num_blocks
        self.max_cached = num_blocks if max_cached is None else min(max_cached, num_blocks)
        self.needs = needs
        self.num_used = 0
        self._share_now = share_now
        self._most_cached = self.max_cached
        self._references: list[int] = []
        self._blank: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._entries: dict[bytes, Sequence[int]] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    @property
    def num_touched(self) -> int:
        return len(self._references)

    def follow_memory(self) -> None:
        """Other workers and programs grow too, and caches that each kept to their first share could fill the memory."""
        if self._share_now:
            with contextlib.suppress(OSError):  # It reads a file, and a busy server may have no descriptor left.
                self._most_cached = min(self.max_cached, self._share_now(len(self._cached)))

    def take(self, count: int) -> list[int]:
        """Hand out blocks to write. The caller has checked `num_free`."""
        return [self._take_one() for _ in range(count)]

    def publish(self, key: bytes, blocks: Sequence[int]) -> bool:
        """Let others find blocks that will not change again. False if equal ones are there, and in use."""
        if older := self._entries.get(key):
            if self.is_used(older[0]):
                return False
            self._evict(key)  # It would be evicted before the blocks that follow it, which are useless without it.
        self._entries[key] = blocks
        self._keys |= dict.fromkeys(blocks, key)
        return True

    def find(self, key: bytes) -> Sequence[int] | None:
        """The very object that was published, for as long as its blocks hold what they did. Any thread may ask."""
        return self._entries.get(key)

    def is_used(self, block: int) -> bool:
        return self._references[block] > 0

    def share(self, blocks: Sequence[int]) -> None:
        """Hold blocks that `find` has just returned."""
        for block in blocks:
            if not self._references[block]:
                del self._cached[block]
                self.num_used += 1
            self._references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first, so that a prefix is evicted from its end and what remains can still be found.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            self.num_used -= 1
            if block in self._keys:
                self._cached[block] = None
            else:
                self._blank.append(block)

    def _take_one(self) -> int:
        if not self._blank:
            if self.num_touched < self.num_blocks and len(self._cached) <= self._most_cached:
                self._blank.append(self.num_touched)
                self._references.append(0)
            else:
                self._evict(self._keys[next(iter(self._cached))])
        block = self._blank.pop()
        self._references[block] = 1
        self.num_used += 1
        return block

    def _evict(self, key: bytes) -> None:
        for block in self._entries.pop(key):
            del self._keys[block], self._cached[block]
            self._blank.append(block)
