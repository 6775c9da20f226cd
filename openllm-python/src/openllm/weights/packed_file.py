"""Packed weights on disk. They are written once and then mapped, so restarts are quick and workers share them.

A file holds a checksum, then aligned arrays, then a JSON index of them, then that index's offset as eight little-endian
bytes. The checksum is checked at every start: a file that a disk has damaged keeps its time and its size.
"""

import contextlib
import itertools
import json
import logging
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from openllm.kernels.matrix import Matrix, round_up
from openllm.kernels.tiles import LANES
from openllm.store.contents import hash_file, new_hash
from openllm_core.backend import Reading

logger = logging.getLogger("openllm")

FORMAT_VERSION = 5
"""Raise it with any change to the file, to the matrices' layout or to how weights are rounded."""

Entry: TypeAlias = tuple[str, NDArray[Any]]
"""A named array. Entries that follow each other under one name are joined along their first axis."""

_ALIGNMENT = 64
_CHECKSUM_BYTES = 16
_SLAB_WEIGHTS = 2**20


class PackedFile:
    def __init__(
        self,
        folder: Path,
        name: str,
        make_entries: Callable[[], Iterable[Entry]],
        reading: Reading = contextlib.nullcontext,
    ) -> None:
        """Map the file of this name, after writing it if it is not there whole. Entries are made within `reading`."""
        path = folder / f"{name}.v{FORMAT_VERSION}.packed"
        try:
            if not _is_whole(path):
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(path.with_suffix(".lock")):
                    if not _is_whole(path):
                        if path.exists():
                            logger.warning("%s is damaged, and is made again.", path)
                        _write(path, make_entries, reading)
            self.arrays, self._checksum = _map(path)
        except OSError as error:
            cure = "Free space, or move BENTOML_HOME"
            logger.warning("Packing into memory, since %s cannot be written: %s. %s.", folder, error.strerror, cure)
            with reading():
                self.arrays, self._checksum = _join(make_entries()), b""

    def digest(self) -> bytes:
        if self._checksum:
            return self._checksum
        digest = new_hash()
        for piece in _pieces(self.arrays.items()):
            digest.update(piece)
        return digest.digest()

    def matrix_bytes(self) -> int:
        """What steps keep reading. Of a table of embeddings they read only a few rows."""
        names = (name for name in self.arrays if name.endswith(".panels") and not name.startswith(table_name("")))
        return sum(self.arrays[name].nbytes for name in names)

    def has_matrix(self, name: str) -> bool:
        return f"{name}.panels" in self.arrays

    def matrix(self, name: str) -> Matrix:
        format, group_size = self.arrays[f"{name}.layout"][0].tolist()
        bias, order = self.arrays.get(f"{name}.bias"), self.arrays.get(f"{name}.order")
        return Matrix(self.arrays[f"{name}.panels"], format, group_size, bias, order)


def table_name(name: str) -> str:
    """Of a matrix whose rows are only looked up."""
    return f"table of {name}"


def slabs_of(rows: range, depth: int) -> list[range]:
    """Cut a matrix's rows into runs of whole panels that are small enough to work on."""
    size = round_up(-(-_SLAB_WEIGHTS // depth), LANES)
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def matrix_entries(name: str, slabs: Iterable[Matrix]) -> Iterator[Entry]:
    """The entries of a matrix that comes in slabs of whole panels, so that it is never all in memory."""
    biases = []
    for slab in slabs:
        yield f"{name}.panels", slab.panels
        biases.append(np.zeros(slab.width, np.float32) if slab.bias is None else slab.bias)
    yield f"{name}.layout", np.array([[slab.format, slab.group_size]])
    if (bias := np.concatenate(biases)).any():
        yield f"{name}.bias", bias
    if slab.order is not None:
        yield f"{name}.order", slab.order


def _is_whole(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return file.read(_CHECKSUM_BYTES) == _checksum(path, hash_file(path, _CHECKSUM_BYTES))


def _checksum(path: Path, digest: str) -> bytes:
    """It takes in the file's name and its folder's, so that it fits no file of other weights or another precision."""
    return new_hash(os.fsencode(f"{path.parent.name}/{path.name} {digest}")).digest()


def _write(path: Path, make_entries: Callable[[], Iterable[Entry]], reading: Reading) -> None:
    partial, digest = path.with_suffix(".partial"), new_hash()
    try:
        with reading(), partial.open("wb") as file:
            file.seek(_CHECKSUM_BYTES)
            for piece in _pieces(make_entries()):
                digest.update(piece)
                file.write(piece)
            file.seek(0)
            file.write(_checksum(path, digest.hexdigest()))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _pieces(entries: Iterable[Entry]) -> Iterator[bytes | memoryview]:
    index: dict[str, dict[str, Any]] = {}
    offset = _CHECKSUM_BYTES
    for name, array in entries:
        if name not in index:
            yield bytes(-offset % _ALIGNMENT)
            offset = round_up(offset, _ALIGNMENT)
            index[name] = {"offset": offset, "dtype": array.dtype.name, "shape": [0, *array.shape[1:]]}
        index[name]["shape"][0] += len(array)
        yield np.ascontiguousarray(array).view(np.uint8).data
        offset += array.nbytes
    yield json.dumps(index).encode() + offset.to_bytes(8, "little")


def _map(path: Path) -> tuple[dict[str, NDArray[Any]], bytes]:
    """Its arrays and its checksum."""
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Fewer TLB misses, where the system and its file system offer huge pages.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    index = json.loads(memory[int.from_bytes(memory[-8:], "little") : -8])
    arrays = {name: np.ndarray(at["shape"], at["dtype"], memory, at["offset"]) for name, at in index.items()}
    return arrays, memory[:_CHECKSUM_BYTES]


def _join(entries: Iterable[Entry]) -> dict[str, NDArray[Any]]:
    """The arrays as a file would give them: aligned, and read-only."""
    arrays = {}
    for name, group in itertools.groupby(entries, lambda entry: entry[0]):
        slabs = [array for _, array in group]
        shape, memory = (sum(map(len, slabs)), *slabs[0].shape[1:]), mmap.mmap(-1, sum(s.nbytes for s in slabs) or 1)
        arrays[name] = np.concatenate(slabs, out=np.ndarray(shape, slabs[0].dtype, memory))
        arrays[name].flags.writeable = False
    return arrays
