"""One run of tokens, and how far the model has got through it."""

import itertools
from array import array
from collections import abc, deque
from hashlib import blake2b
from typing import Any, NamedTuple

import attrs

from openllm.runners.step import BLOCK_SIZE, PlacedImage, State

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
    images: abc.Sequence[PlacedImage] = ()
    cache_salt: bytes = b""
    """The request's own. It keeps encoded images apart even where `salt` is None."""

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
    """Its last chunk is under way, or its logits have yet to be used, so there is nothing to compute."""
    is_long: bool = attrs.field(init=False, default=False)
    """It is past the length at which the model switches its RoPE."""
    encoded: dict[bytes, Any] = attrs.field(init=False, factory=dict)
    """By digest, the encoded images that it has been given and has yet to get past."""
    awaits_image: bool = attrs.field(init=False, default=False)
    images_end: int = attrs.field(init=False)
    """From here on it is only text."""
    _hashes: list[bytes] = attrs.field(init=False, factory=list)

    def __attrs_post_init__(self) -> None:
        self.images_end = max((max(image.source.end, image.whole.stop) for image in self.images), default=0)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def is_decoding(self) -> bool:
        return self.num_scored is None and len(self.token_ids) - 1 == self.num_computed >= self.images_end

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

    def images_ahead(self, end: int) -> list[PlacedImage]:
        """Those with a slot that it has yet to compute below `end`."""
        start = self.num_computed
        return [each for each in self.images if each.slots and each.slots[0] < end and each.slots[-1] >= start]

    def drop_passed_images(self) -> None:
        ahead = {image.source.digest for image in self.images_ahead(self.images_end)}
        self.encoded = {digest: rows for digest, rows in self.encoded.items() if digest in ahead}

    def cut_after(self, position: int) -> int:
        """The first position from this one on at which a chunk may end."""
        for image in self.images:
            if position in image.whole[1:]:
                position = image.whole.stop
        return position

    def cut_before(self, position: int) -> int:
        """The last position up to this one at which a chunk may end."""
        for image in reversed(self.images):
            if position in image.whole[1:]:
                position = image.whole.start
        return position

    def meets_whole(self, end: int) -> bool:
        """Whether a chunk up to `end` would hold positions that must be computed together."""
        return any(self.num_computed <= image.whole.start < end for image in self.images if image.whole)

    def forget_blocks(self) -> None:
        self.tables, self.state, self.stops, self.unloaded, self.loaded = [[]], None, {}, deque(), []
        self.num_computed = self.num_planned = 0
        self.is_held = self.awaits_image = False
        self.encoded = {}
        if len(self.token_ids) == self.num_prompt_tokens:
            self.num_cached_tokens = 0

    def become_long(self) -> None:
        self.is_long = True
        self._hashes.clear()

    def block_hash(self, index: int) -> bytes:
        """Identify a full block by the weights, their RoPE, its own tokens and images, and all those before it."""
        hashes = self._hashes
        while len(hashes) <= index:
            start = len(hashes) * BLOCK_SIZE
            parent = hashes[-1] if hashes else (self.salt or b"") + bytes([self.is_long])
            tokens = array("i", self.token_ids[start : start + BLOCK_SIZE])
            digest = blake2b(parent + tokens.tobytes(), digest_size=16)
            for image, *_ in self.images:
                if image.start < start + BLOCK_SIZE and image.end > start:
                    digest.update(array("i", (image.start, image.end, len(image.digest))).tobytes() + image.digest)
            hashes.append(digest.digest())
        return hashes[index]
