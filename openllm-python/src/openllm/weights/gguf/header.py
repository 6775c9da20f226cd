"""The header of one GGUF file. No count in it is trusted before it has been held against the file's size."""

import io
import itertools
import math
import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from openllm_core.exceptions import ModelLoadError

# A large file has room for any count, so time and memory need limits of their own. Gemma 4's header has 16 MB and
# 780,000 strings.
MOST_HEADER_BYTES = 2**27
MOST_STRINGS = 2**22
MOST_KEYS = 2**16
MOST_TENSORS = 2**17
_MOST_NAME_BYTES = 2**16
_MOST_AXES = 4

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    code: np.dtype(name)
    for code, name in enumerate(["<u1", "<i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "", "", "<u8", "<i8", "<f8"])
    if name
}
_LENGTH = struct.Struct("<Q")
_LEAST_KEY_BYTES, _LEAST_TENSOR_BYTES = 13, 24
_PIECE_BYTES = 2**20


class Strings:
    """An array of strings, which is decoded only for whoever wants it."""

    def __init__(self, data: bytes, count: int) -> None:
        self._data, self._count = data, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        """Raises `UnicodeDecodeError` at one that is not UTF-8."""
        data, unpack, end = self._data, _LENGTH.unpack_from, 0
        for _ in range(self._count):
            start = end + 8
            end = start + unpack(data, end)[0]
            yield data[start:end].decode()


Value: TypeAlias = int | float | bool | str | NDArray[Any] | Strings
Opener: TypeAlias = Callable[[Path], io.BufferedReader]


def open_on_disk(file: Path) -> io.BufferedReader:
    return file.open("rb")


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """As NumPy orders the axes, which is the reverse of the file's."""
    type_id: int
    file: Path
    offset: int
    num_bytes: int | None
    """None for a type that is newer than the `gguf` package."""
    opener: Opener = open_on_disk


class Header(NamedTuple):
    metadata: dict[str, Value]
    tensors: list[Tensor]


def read_header(file: Path, opener: Opener = open_on_disk) -> Header:
    try:
        with opener(file) as stream:
            metadata, tensors = _Parser(file, stream).header()
        return Header(metadata, [tensor._replace(opener=opener) for tensor in tensors])
    except OSError as error:
        raise ModelLoadError(f"Cannot read {file}: {error.strerror}.") from error


def damaged(file: Path, problem: str) -> ModelLoadError:
    return ModelLoadError(f"{file} is damaged: {problem}. Download or convert it again.")


def quoted(text: str) -> str:
    """A name from a file, fit for a message of one line."""
    return ascii(text[:80])


class _Parser:
    def __init__(self, file: Path, stream: io.BufferedReader) -> None:
        self._file, self._stream = file, stream
        self._size = stream.seek(0, os.SEEK_END)
        stream.seek(0)
        self._data = bytearray()
        self._at = 0
        self._num_strings = 0

    def header(self) -> Header:
        self._check_version()
        num_tensors = self._count("tensors", _LEAST_TENSOR_BYTES, MOST_TENSORS)
        metadata: dict[str, Value] = {}
        for _ in range(self._count("keys", _LEAST_KEY_BYTES, MOST_KEYS)):
            if (key := self._string(_MOST_NAME_BYTES)) in metadata:
                raise self._damaged(f"it has the key {quoted(key)} twice")
            metadata[key] = self._value(key)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its general.alignment is not a power of two")
        tensors = [self._tensor() for _ in range(num_tensors)]
        start = self._at + -self._at % alignment
        tensors = [tensor._replace(offset=start + tensor.offset) for tensor in tensors]
        self._check_places(tensors, alignment)
        return Header(metadata, tensors)

    def _check_version(self) -> None:
        if self._take(4) != b"GGUF":
            raise self._damaged("it does not begin as a GGUF file does")
        if (version := self._integer(4)) not in (2, 3):
            found = "is big-endian" if version in (2 << 24, 3 << 24) else f"has version {version} of the format"
            raise ModelLoadError(
                f"{self._file} {found}, and only little-endian GGUF 2 and 3 is read: convert it again."
            )

    def _value(self, key: str) -> Value:
        if (kind := self._integer(4)) == _STRING:
            return self._string(MOST_HEADER_BYTES)
        if kind != _ARRAY:
            (number,) = self._numbers(key, kind, 1)
            # By its shortest spelling, a float32 is again the 1e-05 that its author wrote.
            return float(str(number)) if isinstance(number, np.floating) else number.item()
        if (kind := self._integer(4)) == _STRING:
            return self._strings(self._count(f"strings in {quoted(key)}", 8, MOST_STRINGS - self._num_strings))
        return self._numbers(key, kind, self._count(f"items in {quoted(key)}", 1, MOST_HEADER_BYTES))

    def _numbers(self, key: str, kind: int, count: int) -> NDArray[Any]:
        if kind not in _NUMBERS:
            raise self._damaged(f"its key {quoted(key)} has no type of the format's")
        return np.frombuffer(self._take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind])

    def _strings(self, count: int) -> Strings:
        self._num_strings += count
        data, unpack, end = self._data, _LENGTH.unpack_from, self._at
        for _ in range(count):
            if end + 8 > len(data):
                self._load_up_to(end + 8)
            end += 8 + unpack(data, end)[0]
        return Strings(self._take(end - self._at), count)

    def _tensor(self) -> Tensor:
        from gguf.constants import GGML_QUANT_SIZES  # Whoever has no GGUF file is spared this import.

        name = self._string(_MOST_NAME_BYTES)
        if (num_axes := self._integer(4)) > _MOST_AXES:
            raise self._damaged(f"its tensor {quoted(name)} has {num_axes} axes")
        shape = tuple(reversed([self._integer(8) for _ in range(num_axes)])) or (1,)
        type_id, offset = self._integer(4), self._integer(8)
        if type_id not in GGML_QUANT_SIZES:
            return Tensor(name, shape, type_id, self._file, offset, None)
        block_weights, block_bytes = GGML_QUANT_SIZES[type_id]
        if shape[-1] % block_weights:
            raise self._damaged(f"the rows of its tensor {quoted(name)} are not whole blocks")
        return Tensor(name, shape, type_id, self._file, offset, math.prod(shape) // block_weights * block_bytes)

    def _check_places(self, tensors: list[Tensor], alignment: int) -> None:
        for tensor in tensors:
            if tensor.offset + (tensor.num_bytes or 0) > self._size:
                raise self._damaged(f"it has {self._size} bytes, and ends before its tensor {quoted(tensor.name)} does")
            if tensor.offset % alignment:
                raise self._damaged(f"its tensor {quoted(tensor.name)} is not aligned")
        # Tensors that shared their bytes would let a small file stand for a huge model.
        spans = sorted((tensor.offset, tensor.num_bytes or 0, tensor.name) for tensor in tensors)
        for (start, num_bytes, name), (next_start, _, other) in itertools.pairwise(spans):
            if start + num_bytes > next_start:
                raise self._damaged(f"its tensors {quoted(name)} and {quoted(other)} overlap")

    def _count(self, things: str, least_bytes: int, most: int) -> int:
        count = self._integer(8)
        if count * least_bytes > self._size - self._at:
            raise self._damaged(f"it claims {count} {things}, and has only {self._size} bytes")
        if count > most:
            raise self._damaged(f"it claims {count} {things}, which no model has")
        return count

    def _string(self, most_bytes: int) -> str:
        return self._take(self._count("bytes for a string", 1, most_bytes)).decode(errors="replace")

    def _integer(self, num_bytes: int) -> int:
        return int.from_bytes(self._take(num_bytes), "little")

    def _take(self, num_bytes: int) -> bytes:
        start, self._at = self._at, self._at + num_bytes
        self._load_up_to(self._at)
        with memoryview(self._data) as view:
            return bytes(view[start : self._at])

    def _load_up_to(self, end: int) -> None:
        """Not through a map, at which a file that is overwritten meanwhile ends the process."""
        if MOST_HEADER_BYTES < end <= self._size:
            raise self._damaged(f"its header takes over {MOST_HEADER_BYTES >> 20} MiB")
        while len(self._data) < end:
            if end > self._size or not (piece := self._stream.read(_PIECE_BYTES)):
                raise self._damaged(f"it has {self._size} bytes, and ends within its header")
            self._data += piece

    def _damaged(self, problem: str) -> ModelLoadError:
        return damaged(self._file, problem)
