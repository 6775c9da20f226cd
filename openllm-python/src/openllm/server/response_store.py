"""The conversations that `previous_response_id` names. They lie only in one worker's memory."""

from collections import Counter, OrderedDict, defaultdict

from openllm.server.limits import MAX_STORED_BYTES, MAX_STORED_RESPONSES


class ResponseStore:
    """When it is full, the caller who holds most loses their least recently used, so that none can empty another's."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES, max_count: int = MAX_STORED_RESPONSES) -> None:
        self._max_bytes = max_bytes
        self._max_count = max_count
        self._kept: defaultdict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)
        self._num_bytes: Counter[str] = Counter()

    def get(self, caller: str, response_id: str) -> bytes | None:
        own = self._kept[caller]
        if response_id in own:
            own.move_to_end(response_id)
        return own.get(response_id)

    def put(self, caller: str, response_id: str, conversation: bytes) -> bool:
        """Return whether it was kept."""
        if len(conversation) > self._max_bytes:
            return False
        self._kept[caller][response_id] = conversation
        self._num_bytes[caller] += len(conversation)
        while self._num_bytes.total() > self._max_bytes:
            self._drop_oldest(max(self._num_bytes, key=self._num_bytes.__getitem__))
        if sum(map(len, self._kept.values())) > self._max_count:
            self._drop_oldest(max(self._kept, key=lambda name: len(self._kept[name])))
        return response_id in self._kept[caller]

    def _drop_oldest(self, caller: str) -> None:
        self._num_bytes[caller] -= len(self._kept[caller].popitem(last=False)[1])
