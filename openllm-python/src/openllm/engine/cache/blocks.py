"""Who holds which KV block, and which free blocks still hold a prefix worth finding."""

from collections import OrderedDict

from openllm.engine.cache.windows import Windows


class BlockPool:
    """Counts references to block ids.

    A free block is blank (used before, holds nothing), cached (holds a published prefix) or untouched. An untouched
    block costs no memory until it is written, so it is handed out only when there is no blank one and fewer than
    `max_cached` are cached. The memory in use thus stays within the peak load plus `max_cached` blocks.
    """

    def __init__(self, num_blocks: int, max_cached: int | None = None, windows: Windows = (None,)) -> None:
        """A sequence has one table of these blocks for each of `windows`."""
        self.num_blocks = num_blocks
        self.windows = windows
        self.num_used = 0
        self._max_cached = num_blocks if max_cached is None else max_cached
        self._references: list[int] = []
        self._blank: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - self.num_used

    @property
    def num_touched(self) -> int:
        return len(self._references)

    def take(self) -> int:
        """Hand out a block to write. The caller has checked `num_free`."""
        if self._blank:
            block = self._blank.pop()
        elif self.num_touched < self.num_blocks and len(self._cached) <= self._max_cached:
            block = self.num_touched
            self._references.append(0)
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_by_hash[self._hash_by_block.pop(block)]
        self._references[block] = 1
        self.num_used += 1
        return block

    def publish(self, block: int, block_hash: bytes) -> None:
        """Let others find a block that is full and written. Of two with equal contents the first stays."""
        if block_hash not in self._block_by_hash:
            self._block_by_hash[block_hash] = block
            self._hash_by_block[block] = block_hash

    def find(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def is_used(self, block: int) -> bool:
        return self._references[block] > 0

    def share(self, blocks: list[int]) -> None:
        """Hold blocks that `find` has just returned."""
        for block in blocks:
            if not self._references[block]:
                del self._cached[block]
                self.num_used += 1
            self._references[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Last block first, so that a prefix is evicted from its end and what remains can still be found.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            self.num_used -= 1
            if block in self._hash_by_block:
                self._cached[block] = None
            else:
                self._blank.append(block)
