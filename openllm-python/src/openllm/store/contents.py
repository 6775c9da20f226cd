"""Know files by their bytes. Names, sizes and times can stay while the bytes change, as under Nix or with `cp -p`."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Self

import attrs
import xxhash

from openllm.store import layout
from openllm_core.exceptions import ModelLoadError, OpenLLMException

new_hash = xxhash.xxh3_128
"""It keeps up with memory. It need not withstand an attack: whoever can write the weights needs none."""

_SECOND = 10**9
_COARSEST_CLOCK = 2 * _SECOND
_LARGE_BYTES = 2**24
_PIECE_BYTES = 2**20


class ModelChangedError(ModelLoadError):
    """A model's files are not those that it was opened with."""


class Stamp(NamedTuple):
    """Every write changes it, since no program can set `changed`."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: Path) -> Self:
        status = file.stat()
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def is_settled(self) -> bool:
        """Whether the next write will change it. One within the same tick of the file system's clock would not."""
        # What Windows gives for `changed` is the time of creation.
        return abs(time.time_ns() - self.changed) >= _COARSEST_CLOCK and os.name != "nt"


@attrs.frozen
class Contents:
    """What a model's files held when it was opened."""

    path: Path
    digests: Mapping[str, str]
    _list_files: Callable[[], Mapping[str, Path]]

    @classmethod
    def read(cls, path: Path, list_files: Callable[[], Mapping[str, Path]]) -> Self:
        return cls(path, {name: digest_of(file) for name, file in list_files().items()}, list_files)

    @property
    def fingerprint(self) -> str:
        return new_hash(ascii(sorted(self.digests.items())).encode()).hexdigest()[:16]

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Raise unless all that is read within is of these contents."""
        stamps = self._stamps()
        if stamps is None or self.read(self.path, self._list_files).digests != self.digests:
            raise self.changed()
        try:
            yield
        except Exception as error:
            if self._stamps() != stamps:  # A file that is half written looks damaged.
                raise self.changed() from error
            raise
        if self._stamps() != stamps:
            raise self.changed()

    def changed(self) -> ModelChangedError:
        return ModelChangedError(f"The files of {self.path} changed while they were in use: start again.")

    def _stamps(self) -> dict[str, Stamp] | None:
        try:
            return {name: Stamp.of(file) for name, file in self._list_files().items()}
        except (OSError, OpenLLMException):
            return None


_known: dict[Stamp, str] = {}


def digest_of(file: Path) -> str:
    """The hash of a file. That of a large one is remembered for as long as its stamp stays."""
    stamp = Stamp.of(file)
    if stamp.size < _LARGE_BYTES or not stamp.is_settled():
        return hash_file(file)
    if stamp not in _known:
        # The file systems of images, such as SquashFS, give whole seconds, and may give the same to the next image.
        _known[stamp] = _noted_digest(file, stamp) if stamp.changed % _SECOND else hash_file(file)
    return _known[stamp]


def hash_file(file: Path, start: int = 0) -> str:
    digest = new_hash()
    with file.open("rb", buffering=0) as stream:
        stream.seek(start)
        while piece := stream.read(_PIECE_BYTES):
            digest.update(piece)
    return digest.hexdigest()


def _noted_digest(file: Path, stamp: Stamp) -> str:
    note = layout.digests_dir() / new_hash(os.fsencode(file)).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        digest, check = note.read_text().split()
        if check == _check(digest, stamp):
            return digest
    digest = hash_file(file)
    with contextlib.suppress(OSError):  # Serving needs no writable home.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{digest} {_check(digest, stamp)}")
    return digest


def _check(digest: str, stamp: Stamp) -> str:
    """It fits neither another stamp nor a damaged note."""
    return new_hash(f"{digest} {stamp}".encode()).hexdigest()
