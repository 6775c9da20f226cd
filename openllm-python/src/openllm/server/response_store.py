"""The conversations that `previous_response_id` names. They lie only in one worker's memory."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from openllm.server.images import SentImage
from openllm.server.limits import MAX_STORED_BYTES, MAX_STORED_IMAGE_BYTES, MAX_STORED_RESPONSES


class Kept(NamedTuple):
    conversation: bytes
    images: Sequence[SentImage]
    """Apart from it, so that the turns of a conversation share one copy."""


class ResponseStore:
    """When it is full, the caller who holds most loses their least recently used, so that none can empty another's."""

    def __init__(
        self,
        max_bytes: int = MAX_STORED_BYTES,
        max_count: int = MAX_STORED_RESPONSES,
        max_image_bytes: int = MAX_STORED_IMAGE_BYTES,
    ) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._max_image_bytes = max_image_bytes
        self._kept: defaultdict[str, OrderedDict[str, Kept]] = defaultdict(OrderedDict)
        self._num_bytes: Counter[str] = Counter()
        self._num_image_bytes: Counter[str] = Counter()
        self._num_uses: Counter[SentImage] = Counter()

    def get(self, caller: str, response_id: str) -> Kept | None:
        own = self._kept[caller]
        if response_id in own:
            own.move_to_end(response_id)
        return own.get(response_id)

    def put(self, caller: str, response_id: str, conversation: bytes, images: Sequence[SentImage] = ()) -> bool:
        """Return whether it was kept."""
        if len(conversation) > self._max_bytes or sum(image.size for image in images) > self._max_image_bytes:
            return False
        self._kept[caller][response_id] = Kept(conversation, images)
        self._num_bytes[caller] += len(conversation)
        self._num_image_bytes[caller] += sum(image.size for image in set(images) if image not in self._num_uses)
        self._num_uses.update(images)
        while self._num_image_bytes.total() > self._max_image_bytes:
            [(owner, _)] = self._num_image_bytes.most_common(1)
            self._drop(owner, next(name for name, kept in self._kept[owner].items() if kept.images))
        while self._num_bytes.total() > self._max_bytes:
            self._drop_oldest(max(self._num_bytes, key=self._num_bytes.__getitem__))
        if sum(map(len, self._kept.values())) > self._max_count:
            self._drop_oldest(max(self._kept, key=lambda name: len(self._kept[name])))
        return response_id in self._kept[caller]

    def _drop_oldest(self, caller: str) -> None:
        self._drop(caller, next(iter(self._kept[caller])))

    def _drop(self, caller: str, response_id: str) -> None:
        kept = self._kept[caller].pop(response_id)
        self._num_bytes[caller] -= len(kept.conversation)
        for image in kept.images:
            self._num_uses[image] -= 1
            if not self._num_uses[image]:
                del self._num_uses[image]
                self._num_image_bytes[caller] -= image.size
