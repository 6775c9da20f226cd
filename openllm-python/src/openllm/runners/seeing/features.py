"""What a tower made of recent images, so that a second question about them does not run it again."""

import copy
import functools
import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

_MAX_BYTES = 256 * 2**20


class Features:
    """An entry is found by the tower's very arguments, since some towers also read the text."""

    def __init__(self) -> None:
        self._entries: OrderedDict[bytes, Any] = OrderedDict()
        self._lock = threading.Lock()

    def remembering(self, tower: Callable[..., Any], owner: bytes) -> Callable[..., Any]:
        """Only calls for the same `owner` share an entry: a quick answer tells what another request held."""

        @functools.wraps(tower)  # transformers reads its signature.
        def encode(*arguments: Any, **keywords: Any) -> Any:
            key = hashlib.sha256(owner + _digest([arguments, keywords])).digest()
            with self._lock:
                output = self._entries.get(key)
            if output is None:
                output = tower(*arguments, **keywords)
                if getattr(output, "hidden_states", None) is not None:  # Every layer's rows, which no decoder reads.
                    output = type(output)(**{name: each for name, each in output.items() if name != "hidden_states"})
            self._keep(key, output)
            return copy.deepcopy(output)  # The model may change it.

        return encode

    def _keep(self, key: bytes, output: Any) -> None:
        with self._lock:
            self._entries[key] = output
            self._entries.move_to_end(key)
            while size_of(self._entries) > _MAX_BYTES:
                self._entries.popitem(last=False)


def size_of(value: object) -> int:
    """The bytes of the tensors within lists and dicts."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def _digest(value: object) -> bytes:
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return hashlib.sha256(b"".join(map(_digest, value))).digest()
    if not isinstance(value, torch.Tensor):
        return hashlib.sha256(repr(value).encode()).digest()
    digest = hashlib.sha256(f"{value.dtype} {value.shape}".encode())
    digest.update(value.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
