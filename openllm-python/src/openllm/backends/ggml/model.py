"""A GGUF file as llama.cpp has loaded it."""

import contextlib
import ctypes
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import llama_cpp

from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm.ggml")

_ERROR_LEVEL = 4
_errors: ContextVar[list[str] | None] = ContextVar("errors", default=None)


def _log(level: int, text: bytes, user_data: object) -> None:
    line = text.decode(errors="replace").strip()
    logger.debug("%s", line)
    if level == _ERROR_LEVEL and (errors := _errors.get()) is not None:
        errors.append(line)


_LOG_CALLBACK = llama_cpp.llama_log_callback(_log)
llama_cpp.llama_log_set(_LOG_CALLBACK, ctypes.c_void_p())
llama_cpp.llama_backend_init()


@contextlib.contextmanager
def logged_errors() -> Iterator[Callable[[], str]]:
    """llama.cpp gives a failure's reason only to its log. This yields a function that returns the first."""
    errors: list[str] = []
    token = _errors.set(errors)
    try:
        yield (
            lambda: " ".join(errors[0].rpartition("error loading model: ")[2].split()) if errors else "no reason given"
        )
    finally:
        _errors.reset(token)


def read_bytes(write: Callable[[Any, int], int]) -> bytes:
    """Call a function that fills a buffer and returns the length that it needs, with either sign."""
    size = 64
    while (length := abs(write(buffer := ctypes.create_string_buffer(size), size))) >= size:
        size = length + 1
    return buffer.raw[:length]


class Model:
    """It is freed when dropped, so whoever uses `pointer` or `vocabulary` must hold it."""

    def __init__(
        self, path: Path, *, vocabulary_only: bool = False, gpus: Sequence[int] = (), may_map: bool = True
    ) -> None:
        options = llama_cpp.llama_model_default_params()
        options.vocab_only = vocabulary_only
        if vocabulary_only or not may_map:
            options.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        options.n_gpu_layers = -1 if gpus else 0
        if gpus:
            num_devices = llama_cpp.llama_max_devices()
            options.tensor_split = (ctypes.c_float * num_devices)(*(index in gpus for index in range(num_devices)))
        with logged_errors() as reason:
            pointer = llama_cpp.llama_model_load_from_file(os.fsencode(path), options)
        if pointer is None:
            cure = "Download it again or, for a new architecture, upgrade llama-cpp-python."
            raise ModelLoadError(f"llama.cpp cannot load {path} ({reason()}). {cure}")
        weakref.finalize(self, llama_cpp.llama_model_free, pointer).atexit = False
        self.pointer: Any = pointer
        self.vocabulary: Any = llama_cpp.llama_model_get_vocab(pointer)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(self.vocabulary)
        self.metadata = dict(map(self._entry, range(llama_cpp.llama_model_meta_count(pointer))))
        """The file's keys, but for its arrays, with their values as text."""
        self.architecture = self.metadata["general.architecture"]

    def copy_headers(self, parts: Sequence[Path], folder: Path) -> None:
        """Copy its files with holes in place of the weights. That is enough to load the vocabulary from."""
        sizes = [part.stat().st_size for part in parts]
        most_header_bytes = sum(sizes) - llama_cpp.llama_model_size(self.pointer)
        for part, size in zip(parts, sizes, strict=True):
            with part.open("rb") as source, (folder / part.name).open("wb") as copy:
                copy.write(source.read(most_header_bytes))
                copy.truncate(size)

    def _entry(self, index: int) -> tuple[str, str]:
        key = read_bytes(lambda *buffer: llama_cpp.llama_model_meta_key_by_index(self.pointer, index, *buffer))
        value = read_bytes(lambda *buffer: llama_cpp.llama_model_meta_val_str_by_index(self.pointer, index, *buffer))
        return key.decode(errors="replace"), value.decode(errors="replace")
