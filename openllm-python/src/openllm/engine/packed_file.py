"""Packed weights on disk. They are written once and then mapped, so restarts are quick and workers share them.

A file holds aligned arrays, then a JSON index of them, then that index's offset as eight little-endian bytes.
"""

import contextlib
import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from openllm.engine.kernels.matrix import Matrix, round_up
from openllm.engine.kernels.tiles import LANES
from openllm_core.exceptions import ModelLoadError

FORMAT_VERSION = 1
"""Raise it with any change to the file, to the matrices' layout or to how weights are rounded."""

Entry: TypeAlias = tuple[str, NDArray[Any]]
"""A named array. Entries that follow each other under one name are joined along their first axis."""

_ALIGNMENT = 64
_SLAB_WEIGHTS = 2**20


class PackedFile:
    def __init__(self, folder: Path, name: str, make_entries: Callable[[], Iterable[Entry]]) -> None:
        """Map the file of this name, after writing it if it is not there."""
        path = folder / f"{name}.v{FORMAT_VERSION}.packed"
        if not path.exists():
            try:
                folder.mkdir(parents=True, exist_ok=True)
                with FileLock(path.with_suffix(".lock")):
                    if not path.exists():
                        _write(path, make_entries())
            except OSError as error:
                message = (
                    f"Cannot write packed weights to {folder}: {error.strerror}. Free space, or move BENTOML_HOME."
                )
                raise ModelLoadError(message) from error
        try:
            self.arrays = _map(path)
        except (ValueError, TypeError) as error:
            raise ModelLoadError(f"{path} is damaged. Delete it, and it is made again.") from error

    def matrix(self, name: str) -> Matrix:
        format, group_size = self.arrays[f"{name}.layout"][0].tolist()
        bias, order = self.arrays.get(f"{name}.bias"), self.arrays.get(f"{name}.order")
        return Matrix(self.arrays[f"{name}.panels"], format, group_size, bias, order)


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


def _write(path: Path, entries: Iterable[Entry]) -> None:
    partial = path.with_suffix(".partial")
    index: dict[str, dict[str, Any]] = {}
    try:
        with partial.open("wb") as file:
            for name, array in entries:
                if name not in index:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    index[name] = {"offset": file.tell(), "dtype": array.dtype.name, "shape": [0, *array.shape[1:]]}
                index[name]["shape"][0] += len(array)
                file.write(np.ascontiguousarray(array).view(np.uint8).data)
            file.write(json.dumps(index).encode() + file.tell().to_bytes(8, "little"))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _map(path: Path) -> dict[str, NDArray[Any]]:
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    # Fewer TLB misses, where the system and its file system offer huge pages.
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    index = json.loads(memory[int.from_bytes(memory[-8:], "little") : -8])
    return {name: np.ndarray(at["shape"], at["dtype"], memory, at["offset"]) for name, at in index.items()}
