"""One run of tokens, and how far the model has got through it."""

import itertools
from array import array
from collections import abc, deque
from hashlib import blake2b
from typing import NamedTuple

import attrs

from openllm.runners.step import BLOCK_SIZE, State

_ids = itertools.count()

FREED = -1
"""Stands in a block table at each place that the table's window has left."""


class Entry(NamedTuple):
    """A part of a sequence that others may find in the cache."""

    key: bytes
    place: int
    table: int | None
    """None for a snapshot, which is of the state where its place begins."""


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
    marks: abc.Sequence[int] = ()
    """Positions at which later prompts are likely to part from this one."""
    marked_token: int | None = None
    """They are likely to part from its reply too, where this token first stands."""

    id: int = attrs.field(init=False, factory=_ids.__next__)
    tables: list[list[int]] = attrs.field(init=False, factory=lambda: [[]])
    """Its blocks, in one table for each of the pool's windows. All have the same number of places."""
    state: State | None = attrs.field(init=False, default=None)
    stops: dict[int, bytes] = attrs.field(init=False, factory=dict)
    """The places ahead at which it is to leave a snapshot of its state, with the hash of what comes before each."""
    unloaded: deque[Entry] = attrs.field(init=False, factory=deque)
    """What it waits for from the disk."""
    loaded: list[int] = attrs.field(init=False, factory=list)
    """The blocks that it holds meanwhile."""
    opened_ns: int = attrs.field(init=False, default=0)
    num_computed: int = attrs.field(init=False, default=0)
    num_planned: int = attrs.field(init=False, default=0)
    """Where its last chunk ended. That is past `num_computed` while its logits wait, or if the step failed."""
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

    @property
    def next_pause(self) -> int:
        """How far one chunk may go. The state is at a stop only while the block that begins there is the last."""
        return min([len(self.token_ids), *((place + 1) * BLOCK_SIZE for place in self.stops)])

    @property
    def snapshot(self) -> abc.Sequence[int]:
        """The published blocks from which it reads its state, if it does."""
        return self.state.blocks if self.state and self.state.blocks is not self.state.next_blocks else ()

    @property
    def has_own_state(self) -> bool:
        """Whether its own blocks hold its state, and no unrecorded chunk has moved that on."""
        state = self.state
        return state is not None and state.blocks is state.next_blocks and state.after(self.num_planned) is state

    def forget_blocks(self) -> None:
        self.tables, self.state, self.stops, self.unloaded, self.loaded = [[]], None, {}, deque(), []
        self.num_computed = self.num_planned = 0
        self.is_held = False
        if len(self.token_ids) == self.num_prompt_tokens:
            self.num_cached_tokens = 0

    def become_long(self) -> None:
        self.is_long = True
        self._hashes.clear()

    def block_hash(self, index: int) -> bytes:
        """Identify a full block by the weights, their RoPE, its own tokens and all those before it."""
        hashes = self._hashes
        while len(hashes) <= index:
            start = len(hashes) * BLOCK_SIZE
            parent = hashes[-1] if hashes else (self.salt or b"") + bytes([self.is_long])
            tokens = array("i", self.token_ids[start : start + BLOCK_SIZE])
            hashes.append(blake2b(parent + tokens.tobytes(), digest_size=16).digest())
        return hashes[index]
