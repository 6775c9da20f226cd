"""One run of tokens, and how far the model has got through it."""

import itertools
from array import array
from hashlib import blake2b

import attrs

from openllm.runners.step import BLOCK_SIZE

_ids = itertools.count()

FREED = -1
"""Stands in a block table at each place that the table's window has left."""


@attrs.define(eq=False, kw_only=True)
class Sequence:
    """Tokens known and tokens computed. Every step narrows the gap, and every sampled token opens it again."""

    token_ids: list[int]
    num_prompt_tokens: int
    group: int
    """The same for all sequences of one request, which take one turn in the queue between them."""
    adapter: str | None = None
    salt: bytes | None = b""
    """The root of the hash chain, which tells weights and callers apart. None: its blocks mean nothing to others."""
    num_scored: int | None = None
    """Set if every position's logits are wanted and not only the last one's: how many have been seen."""
    guess_until: int = 0
    """Guessed tokens may stand at the positions below this."""

    id: int = attrs.field(init=False, factory=_ids.__next__)
    tables: list[list[int]] = attrs.field(init=False, factory=lambda: [[]])
    """Its blocks, in one table for each of the pool's windows. All have the same number of places."""
    num_computed: int = attrs.field(init=False, default=0)
    num_cached_tokens: int = attrs.field(init=False, default=0)
    """How many prompt tokens came from the cache."""
    is_held: bool = attrs.field(init=False, default=False)
    """Its last logits have yet to be used, so there is nothing to compute."""
    is_long: bool = attrs.field(init=False, default=False)
    """It is past the length at which the model switches its RoPE."""
    _hashes: list[bytes] = attrs.field(init=False, factory=list)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_scored is None and len(self.token_ids) - self.num_computed == 1

    @property
    def first_wanted(self) -> int:
        """The first position whose logits are wanted. The cache holds no logits, so it must be computed."""
        return len(self.token_ids) - 1 if self.num_scored is None else self.num_scored

    @property
    def num_places(self) -> int:
        return len(self.tables[0])

    @property
    def reusable_blocks(self) -> range:
        """The places in its block table that the cache could still fill."""
        if self.salt is None:
            return range(0)
        return range(self.num_computed // BLOCK_SIZE, self.first_wanted // BLOCK_SIZE)

    def become_long(self) -> None:
        self.is_long = True
        self._hashes.clear()

    def block_hash(self, index: int, table: int = 0) -> bytes:
        """Identify a full block by the weights, their RoPE, its own tokens and all those before it."""
        hashes = self._hashes
        while len(hashes) <= index:
            start = len(hashes) * BLOCK_SIZE
            parent = hashes[-1] if hashes else (self.salt or b"") + bytes([self.is_long])
            tokens = array("i", self.token_ids[start : start + BLOCK_SIZE])
            hashes.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return hashes[index] + bytes(table)
