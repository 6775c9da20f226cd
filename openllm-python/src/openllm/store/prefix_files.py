"""The files of the prefix cache on disk. Each model's lie among its derived files, and one limit holds for them all.

A file is its bytes and then a checksum of them and of its name, so one that is torn, damaged or moved is never read as
whole. Its modification time is when it was last used. Processes write one at a time, and keep a count of all the bytes.
"""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from openllm.store import layout
from openllm.store.contents import new_hash
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

_CHECKSUM_BYTES = new_hash().digest_size
_LOCK_SECONDS = 10
_KEPT_SHARE = 0.9
"""Of the limit, after an eviction. Each one lists all files, so it makes room for many."""


class PrefixFiles:
    def __init__(self, derived_dir: Path, limit: int) -> None:
        self.folder = derived_dir / layout.PREFIXES
        self._limit = limit
        try:
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)
            with contextlib.suppress(Timeout), self.writing() as writer:  # Whoever holds the lock keeps a limit too.
                writer.evict(limit)
        except OSError as error:
            message = f"The disk cache cannot be kept in {self.folder}: {error}. Move BENTOML_HOME, or leave it off."
            raise ModelLoadError(message) from error

    def has(self, name: str) -> bool:
        return os.path.isfile(self.folder / name)  # noqa: PTH113 - a Path raises when the disk fails

    def read(self, name: str, parts: Sequence[memoryview]) -> bool:
        """Fill the parts, and return whether the file was whole."""
        path, digest = self.folder / name, new_hash(name.encode())
        with contextlib.suppress(OSError):
            with path.open("rb") as file:
                for part in parts:
                    digest.update(part[: file.readinto(part)])
                if file.tell() == sum(map(len, parts)) and file.read(_CHECKSUM_BYTES + 1) == digest.digest():
                    return True
            logger.warning("%s is damaged, so that part of a prompt is computed again.", path)
        return False

    def discard(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.folder / name).unlink()

    @contextlib.contextmanager
    def writing(self) -> Iterator["Writer"]:
        self.folder.mkdir(0o700, parents=True, exist_ok=True)  # `prune` may have removed it.
        layout.locks_dir().mkdir(parents=True, exist_ok=True)
        with FileLock(layout.locks_dir() / f"{layout.PREFIXES}.lock", _LOCK_SECONDS):
            writer = Writer(self.folder, self._limit)
            try:
                yield writer
            finally:
                writer.close()


class Writer:
    """The count of bytes is taken off the disk meanwhile, so that after a crash the files are counted anew."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit = folder, limit
        self._count_file = layout.locks_dir() / f"{layout.PREFIXES}.bytes"
        self._is_full = False
        try:
            self._num_bytes = int(self._count_file.read_bytes())
            self._count_file.unlink()
        except (FileNotFoundError, ValueError):
            self.evict(limit)

    def touch(self, name: str, used_ns: int) -> bool:
        """Mark a file as used, or return False if there is none."""
        try:
            os.utime(f"{self._folder}/{name}", ns=(used_ns, used_ns))
        except FileNotFoundError:
            return False
        return True

    def write(self, name: str, used_ns: int, size: int, parts: Iterable[memoryview]) -> None:
        """Nothing is kept if the parts come to less than `size`, or if only files used since could make room."""
        size += _CHECKSUM_BYTES
        if self._num_bytes + size > self._limit and size <= self._limit and not self._is_full:
            self.evict(int(self._limit * _KEPT_SHARE) - size, used_before_ns=used_ns)
        if self._num_bytes + size > self._limit:
            self._is_full = True
            return
        partial, digest = self._folder / "partial", new_hash(name.encode())
        try:
            with open(partial, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                for part in parts:
                    digest.update(part)
                    file.write(part)
                file.write(digest.digest())
                if file.tell() != size:
                    return
            os.utime(partial, ns=(used_ns, used_ns))
            partial.replace(self._folder / name)
            self._num_bytes += size
        finally:
            partial.unlink(missing_ok=True)

    def evict(self, most_bytes: int, used_before_ns: float = float("inf")) -> None:
        """Count the files of all models, and delete the least recently used until they are within `most_bytes`."""
        files = []
        for folder in {self._folder, *layout.prefix_dirs(*layout.derived_dir().glob("*/*/"))}:
            with contextlib.suppress(OSError):  # It may be pruned meanwhile, or be another user's.
                (folder / "partial").unlink(missing_ok=True)
                files += [(file.stat(), file.path) for file in os.scandir(folder) if file.is_file()]
        self._num_bytes = sum(status.st_size for status, _ in files)
        for status, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if self._num_bytes <= most_bytes or status.st_mtime_ns >= used_before_ns:
                break
            Path(path).unlink(missing_ok=True)
            self._num_bytes -= status.st_size

    def close(self) -> None:
        self._count_file.write_text(str(self._num_bytes))
