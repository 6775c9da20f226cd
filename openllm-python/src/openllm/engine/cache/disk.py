"""Keeps what the pool publishes in files too, so that it outlasts the process."""

import logging
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from hashlib import blake2b
from typing import TYPE_CHECKING, Protocol

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.sequence import Entry

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

logger = logging.getLogger("openllm")

_Batch = tuple[list[Entry], int]
_CLOSING_SECONDS = 20
_LEAST_PLACE = 8
"""Of a snapshot. Those of short chats save little, and would push long prompts out."""
_SPELL_SECONDS = 0.02
_BUSY_SHARE = 0.01
"""Of the time, for writing while requests run. The kernels' threads wait for each other, so one that loses its core to
the writer stops them all."""


class Writer(Protocol):
    def touch(self, name: str, used_ns: int) -> bool: ...

    def write(self, name: str, used_ns: int, size: int, parts: Iterable[memoryview]) -> None: ...


class Files(Protocol):
    """`store.prefix_files` says what each method does."""

    @property
    def folder(self) -> object: ...

    def has(self, name: str) -> bool: ...

    def read(self, name: str, parts: Sequence[memoryview]) -> bool: ...

    def discard(self, name: str) -> None: ...

    def writing(self) -> AbstractContextManager[Writer]: ...


class DiskCache:
    """A thread of its own writes, from blocks that it does not hold, so a slow disk never makes a request wait."""

    def __init__(self, pool: BlockPool, memories: "Sequence[NDArray[np.uint8]]", files: Files, identity: bytes) -> None:
        """Each of the `memories` is a runner's, as [block, byte]. `identity` stands for all that shapes those bytes."""
        self._pool = pool
        self._memories = memories
        self._files = files
        self._identity = blake2b(identity).digest()
        self._unsaved: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._users: set[int] = set()
        self._is_idle = threading.Event()
        self._is_idle.set()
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
        self._unsaved.put(([each for each in entries if each.table is not None or each.place >= _LEAST_PLACE], used_ns))

    def yield_to(self, user: object) -> None:
        """Write slowly until `go_on` is called for the same `user`."""
        self._users.add(id(user))
        self._is_idle.clear()

    def go_on(self, user: object) -> None:
        self._users.discard(id(user))
        if not self._users:
            self._is_idle.set()

    def close(self) -> None:
        self._unsaved.put(None)
        self._is_idle.set()
        self._thread.join(_CLOSING_SECONDS)

    def _serve(self) -> None:
        last_problem = None
        while batch := self._unsaved.get():
            start = time.thread_time()
            try:
                self._write_for_a_spell(batch)
            except OSError as error:
                if last_problem != (problem := error.strerror or str(error)):
                    logger.warning("Prompts are not being saved in %s: %s.", self._files.folder, problem)
                last_problem = problem
            self._is_idle.wait((time.thread_time() - start) / _BUSY_SHARE)

    def _write_for_a_spell(self, first: _Batch) -> None:
        """Taking the lock costs more than most batches do, and other servers wait for it."""
        with self._files.writing() as writer:
            end = time.monotonic() + _SPELL_SECONDS
            self._write(writer, *first)
            while time.monotonic() < end and not self._unsaved.empty():
                if (batch := self._unsaved.get()) is None:
                    self._unsaved.put(None)
                    return
                self._write(writer, *batch)

    def _write(self, writer: Writer, entries: list[Entry], used_ns: int) -> None:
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
