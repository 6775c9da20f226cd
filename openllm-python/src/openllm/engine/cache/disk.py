"""Keeps what the pool publishes in files too, so that it outlasts the process."""

import logging
import queue
import threading
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.prefixes import Entry

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from openllm.store.prefix_files import PrefixFiles

logger = logging.getLogger("openllm")

_CLOSING_SECONDS = 20


class DiskCache:
    """A thread of its own writes, from blocks that it does not hold, so a slow disk never makes a request wait."""

    def __init__(
        self, pool: BlockPool, memories: "Sequence[NDArray[np.uint8]]", files: "PrefixFiles", identity: bytes
    ) -> None:
        """Each of the `memories` is a runner's, as [block, byte]. `identity` stands for all that shapes those bytes."""
        self._pool = pool
        self._memories = memories
        self._files = files
        self._identity = blake2b(identity).digest()
        self._unsaved: queue.SimpleQueue[tuple[list[Entry], int] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="openllm-disk-cache", daemon=True)
        self._thread.start()

    def has(self, key: bytes) -> bool:
        return self._files.has(self._name(key))

    def read(self, key: bytes, blocks: Sequence[int]) -> bool:
        """If this fails, the blocks hold anything."""
        return self._files.read(self._name(key), self._parts(blocks))

    def discard(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._files.discard(self._name(entry.key))

    def save(self, entries: list[Entry], used_ns: int) -> None:
        """Have entries written, or just marked as used if they are there."""
        self._unsaved.put((entries, used_ns))

    def close(self) -> None:
        self._unsaved.put(None)
        self._thread.join(_CLOSING_SECONDS)

    def _serve(self) -> None:
        last_problem = None
        while batch := self._unsaved.get():
            try:
                self._write(*batch)
            except OSError as error:
                if last_problem != (problem := error.strerror or str(error)):
                    logger.warning("Prompts are not being saved in %s: %s.", self._files.folder, problem)
                last_problem = problem

    def _write(self, entries: list[Entry], used_ns: int) -> None:
        with self._files.writing() as writer:
            for key, place, _ in entries:
                # A later place counts as older, so that a prefix is evicted from its end.
                name, stamp = self._name(key), used_ns - place
                if not writer.touch(name, stamp) and (blocks := self._pool.find(key)):
                    size = len(blocks) * sum(memory.shape[1] for memory in self._memories)
                    writer.write(name, stamp, size, self._copies(key, blocks))

    def _copies(self, key: bytes, blocks: Sequence[int]) -> Iterator[memoryview]:
        """They end early if the entry is evicted, since its blocks may then be written again."""
        for block in blocks:
            copies = [memory[block].copy().data for memory in self._memories]
            if self._pool.find(key) is not blocks:
                return
            yield from copies

    def _parts(self, blocks: Sequence[int]) -> list[memoryview]:
        return [memory[block].data for block in blocks for memory in self._memories]

    def _name(self, key: bytes) -> str:
        return blake2b(key, key=self._identity, digest_size=20).hexdigest()
