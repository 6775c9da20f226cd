"""The keys that describe a GGUF file's model. Each that is read is noted, so that none can be passed over unseen."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from openllm.models.config_values import MOST_LAYERS
from openllm.weights.gguf.file import GgufFile, T
from openllm.weights.gguf.header import quoted
from openllm_core.exceptions import UnsupportedError


class Metadata:
    """Keys go without their first word, which is the architecture."""

    def __init__(self, file: GgufFile, architecture: str) -> None:
        self.file = file
        self.architecture = architecture
        self.warnings: list[str] = []
        self.used_tensors: set[str] = set()
        """Those that went into the config."""
        self._read: set[str] = set()
        self.num_blocks = self.size("block_count")
        self.num_layers = self.num_blocks - self.get("nextn_predict_layers", 0)
        """The blocks after these guess further tokens, and take no part."""
        if not 0 < self.num_layers <= self.num_blocks <= MOST_LAYERS:
            raise file.damaged(f"it claims {self.num_layers} layers in {self.num_blocks} blocks")

    def __contains__(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.file.metadata

    def get(self, key: str, otherwise: T) -> T:
        value = self.file.get(self._noted(key), type(otherwise))
        return otherwise if value is None else value

    def need(self, key: str, kind: type[T]) -> T:
        if (value := self.file.get(self._noted(key), kind)) is None:
            raise self.file.damaged(f"it lacks the key {self.architecture}.{key}")
        return value

    def size(self, key: str, otherwise: int | None = None) -> int:
        """One number above 0. It may be given by layer, with 0 for the layers that have no use for it."""
        if otherwise is not None and key not in self:
            return otherwise
        sizes = set(self.by_layer(key) if self.is_list(key) and key != "block_count" else [self.need(key, int)]) - {0}
        if len(sizes) > 1:
            raise UnsupportedError(f"its {self.architecture}.{key} differs between layers")
        if (size := sizes.pop() if sizes else otherwise or 0) < 1:
            raise self.file.damaged(f"its {self.architecture}.{key} is {size}")
        return size

    def by_layer(self, key: str) -> list[int]:
        if not self.is_list(key):
            return [self.need(key, int)] * self.num_layers
        if len(values := self.integers(key)) != self.num_blocks:
            raise self.file.damaged(
                f"its {self.architecture}.{key} has {len(values)} items for {self.num_blocks} blocks"
            )
        return list(map(int, values[: self.num_layers]))

    def integers(self, key: str) -> NDArray[Any]:
        if (values := self.file.array(self._noted(key))) is None:
            raise self.file.damaged(f"it lacks the key {self.architecture}.{key}")
        return values

    def is_list(self, key: str) -> bool:
        return isinstance(self.file.metadata.get(f"{self.architecture}.{key}"), np.ndarray)

    def expect(self, key: str, value: T) -> None:
        """The family can compute only this value."""
        if (found := self.get(key, value)) != value:
            raise UnsupportedError(f"its {self.architecture}.{key} is {found!a:.80}")

    def ignore(self, *keys: str) -> None:
        """These have no bearing on the logits of a text."""
        self._read.update(f"{self.architecture}.{key}" for key in keys)

    def has_tensor(self, name: str) -> bool:
        """In any layer."""
        return any(f"blk.{index}.{name}" in self.file.tensors for index in range(self.num_layers))

    def check_all_read(self) -> None:
        """Outside the architecture's own keys, only Prism's rotations change what llama.cpp computes."""
        for key in self.file.metadata:
            if key.startswith((f"{self.architecture}.", "prism.")) and key not in self._read:
                raise UnsupportedError(f"it has the key {quoted(key)}")

    def _noted(self, key: str) -> str:
        self.ignore(key)
        return f"{self.architecture}.{key}"
