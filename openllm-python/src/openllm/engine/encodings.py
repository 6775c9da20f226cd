"""Images that wait to be encoded, and those that have been.

An image is encoded only when a chunk is about to need it, so one that lies within a cached prefix never is.
"""

from collections import OrderedDict
from collections.abc import Generator
from typing import Any

import attrs

from openllm.engine.pacing import ends_within
from openllm.engine.sequence import Sequence
from openllm.runners.step import ImageReader, PlacedImage

_Key = tuple[bytes, str | None, bytes]
"""The request's salt, its adapter, and the image's digest."""


@attrs.define
class _Encoding:
    pieces: Generator[None, None, None]
    num_slots: int
    has_begun: bool = False
    groups: set[int] = attrs.Factory(set)
    """The requests that have asked for it. It goes on while they are preempted."""
    sequences: set[Sequence] = attrs.Factory(set)


class Encodings:
    """In the order of asking. A prompt asks for one image at a time, so prompts take turns.

    A large photo may take minutes, so one image of at most half its size gets every other spell. No more than these two
    are under way, since each holds memory by its size.

    The latest results are kept within `max_bytes`: a prefix is cached by whole blocks, so the next question about an
    image still needs its last rows. Beside those, a sequence holds the images that it is in the middle of.
    """

    def __init__(self, reader: ImageReader, max_bytes: int) -> None:
        self.reader = reader
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._queue: dict[_Key, _Encoding] = {}
        self._kept: OrderedDict[_Key, Any] = OrderedDict()
        self._may_overtake = False

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    @property
    def next_groups(self) -> set[int]:
        """The requests for which `work` would work now."""
        return self._queue[self._next_key()].groups

    def supply(self, sequence: Sequence, end: int) -> bool:
        """Give a sequence the images that it needs to get to `end`, or else queue the first that is missing."""
        for image in sequence.images_ahead(end):
            digest = image.source.digest
            if digest in sequence.encoded:
                continue
            key = sequence.cache_salt, sequence.adapter, digest
            if key not in self._kept:
                if key not in self._queue:
                    self._queue[key] = _Encoding(self._encode(key, image), len(image.slots))
                self._queue[key].groups.add(sequence.group)
                self._queue[key].sequences.add(sequence)
                return False
            self._kept.move_to_end(key)
            sequence.encoded[digest] = self._kept[key]
        return True

    def work(self, seconds: float) -> None:
        key, is_over = self._next_key(), True
        self._queue[key].has_begun, self._may_overtake = True, not self._may_overtake
        try:
            is_over = ends_within(self._queue[key].pieces, seconds)
        finally:
            if is_over:
                del self._queue[key]

    def release(self, sequence: Sequence) -> None:
        for encoding in self._queue.values():
            encoding.sequences.discard(sequence)

    def forget(self, group: int) -> None:
        """Give up what only this request, which has ended, was waiting for."""
        for key, encoding in list(self._queue.items()):
            encoding.groups.discard(group)
            if not encoding.groups:
                self._queue.pop(key).pieces.close()

    def close(self) -> None:
        while self._queue:
            self._queue.popitem()[1].pieces.close()
        self._kept.clear()

    def _next_key(self) -> _Key:
        oldest, *others = queue = self._queue
        if not self._may_overtake:
            return oldest
        begun = (key for key in others if queue[key].has_begun)
        small = (key for key in others if 2 * queue[key].num_slots <= queue[oldest].num_slots)
        return next(begun, None) or next(small, oldest)

    def _encode(self, key: _Key, image: PlacedImage) -> Generator[None, None, None]:
        _, adapter, digest = key
        self._kept[key] = rows = yield from self.reader.encode(image, adapter)
        for sequence in self._queue[key].sequences:
            sequence.encoded[digest] = rows
        self.num_bytes += rows.nbytes
        # The newest stays whatever its size, or each beam and each waiting choice would encode it again.
        while self.num_bytes > self._max_bytes and len(self._kept) > 1:
            self.num_bytes -= self._kept.popitem(last=False)[1].nbytes
