"""A GGUF model, in one file or split over several: its metadata by type, and the bytes of its tensors."""

import contextlib
import copy
import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from openllm.store.contents import Stamp
from openllm.store.selection import gguf_parts
from openllm.weights.gguf.header import (
    MOST_TENSORS,
    Header,
    Opener,
    Strings,
    Tensor,
    Value,
    damaged,
    open_on_disk,
    quoted,
    read_header,
)
from openllm_core.exceptions import ModelLoadError

T = TypeVar("T", int, float, bool, str, Strings)

_WORDINGS = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    Strings: "a list of strings",
}


class GgufFile:
    def __init__(self, path: Path, opener: Opener = open_on_disk) -> None:
        """`path` is the first part. With another `opener`, it may name a file that is not on this machine."""
        self.path = path
        self._opener = opener
        first = _first_header(path, opener)
        self.metadata = dict(first.metadata)
        self.tensors: dict[str, Tensor] = {}
        self._add(first)
        if (num_parts := self.get("split.count", int) or 1) > 1:
            self._add_other_parts(num_parts)
        if self.get("split.tensors.count", int) not in (None, len(self.tensors)):
            raise self.damaged(f"its parts have {len(self.tensors)} tensors, which is not its split.tensors.count")

    def get(self, key: str, kind: type[T]) -> T | None:
        value: Any = self.metadata.get(key)
        if kind is float and type(value) is int:
            value = float(value)
        if value is not None and (type(value) is not kind or (isinstance(value, float) and not math.isfinite(value))):
            raise self.damaged(f"its key {quoted(key)} is not {_WORDINGS[kind]}")
        typed: T | None = value
        return typed

    def array(self, key: str, *, of_floats: bool = False) -> NDArray[Any] | None:
        value = self.metadata.get(key)
        if value is None or (isinstance(value, np.ndarray) and (of_floats or value.dtype.kind != "f")):
            return value
        raise self.damaged(f"its key {quoted(key)} is not a list of {'numbers' if of_floats else 'whole numbers'}")

    def seen_as(self, metadata: Mapping[str, Value], tensors: Mapping[str, Tensor]) -> Self:
        """The same bytes, under other keys and names."""
        other = copy.copy(self)
        other.metadata, other.tensors = dict(metadata), dict(tensors)
        return other

    def damaged(self, problem: str) -> ModelLoadError:
        return damaged(self.path, problem)

    def _add_other_parts(self, num_parts: int) -> None:
        names = gguf_parts(self.path.name)
        own_number = self.get("split.no", int)
        if len(names) != num_parts or own_number:
            ending = f"-00001-of-{num_parts:05}.gguf"
            raise ModelLoadError(
                f"{self.path} is one of {num_parts} parts: get them all, and give the one named *{ending}."
            )
        for number, name in enumerate(names[1:], 1):
            part = read_header(file := self.path.with_name(name), self._opener)
            place = [part.metadata.get(key) for key in ("split.no", "split.count")]
            if not all(isinstance(each, int) for each in place) or place != [number, num_parts]:
                raise damaged(file, f"it is not part {number + 1} of {num_parts}")
            self._add(part)

    def _add(self, header: Header) -> None:
        for tensor in header.tensors:
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise damaged(tensor.file, f"the tensor {quoted(tensor.name)} comes twice")
        if len(self.tensors) > MOST_TENSORS:
            raise self.damaged(f"its parts have over {MOST_TENSORS} tensors, which no model has")


def _first_header(path: Path, opener: Opener) -> Header:
    """It holds the vocabulary, and one load opens it for the backend, the tokenizer and the weights in turn."""
    with contextlib.suppress(OSError):  # That is for `read_header` to report.
        if opener is open_on_disk and (stamp := Stamp.of(path)).is_settled():
            return _remembered_header(path, stamp)
    return read_header(path, opener)


@functools.lru_cache(1)
def _remembered_header(path: Path, stamp: Stamp) -> Header:
    return read_header(path)


def read_bytes(tensor: Tensor, start: int, stop: int) -> NDArray[np.uint8]:
    """Counted from the tensor's first byte."""
    data = np.empty(stop - start, np.uint8)
    try:
        with tensor.opener(tensor.file) as stream:
            stream.seek(tensor.offset + start)
            if stream.readinto(data.data) != len(data):
                raise damaged(tensor.file, f"it ends within its tensor {quoted(tensor.name)}")
    except OSError as error:
        raise ModelLoadError(f"Cannot read {tensor.file}: {error.strerror}.") from error
    return data
