"""Compiled kernels on disk, so that a second start is quick.

Numba's own cache runs whatever its files hold, misses an edit to a callee in another file, and fails where it cannot
write. This one takes its folders and its serialisation, and keeps each kernel in one file behind a checksum.
"""

import contextlib
import functools
import hashlib
import logging
import pickle
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import CompileResultCacheImpl, NullCache
from numba.core.serialize import dumps

from openllm.kernels.processor import CPU_FEATURES

logger = logging.getLogger("openllm")

SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
).hexdigest()
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CodeCache(NullCache):  # type: ignore[misc]
    """One function's compiled forms. A file that is missing, unreadable or damaged is compiled and written again."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            storage, path = self._locate(signature, context.codegen())
            content = path.read_bytes()
        except OSError:
            return None
        checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, code):
            logger.warning("The compiled kernel %s is damaged, so it is compiled again.", path)
            return None
        context.refresh()
        return storage.rebuild(context, pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            storage, path = self._locate(signature, compiled.codegen)
            if storage.check_cachable(compiled):
                code = dumps(storage.reduce(compiled))
                _replace(path, _checksum(path, code) + code)
        except OSError as error:
            _warn_unsaved(error.strerror or str(error))

    def _locate(self, signature: Any, codegen: Any) -> tuple[Any, Path]:
        """Numba's means of storing this function, and a file whose name stands for all that shapes the code."""
        try:
            storage = CompileResultCacheImpl(self._function)
        except RuntimeError as error:
            raise OSError("no cache folder can be written") from error
        versions = SOURCE_DIGEST, storage.locator.get_source_stamp(), numba.__version__, llvmlite.__version__
        key = repr((signature, versions, codegen.magic_tuple(), sorted(CPU_FEATURES)))
        name = f"{storage.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:24]}.nbc"
        return storage, Path(storage.locator.get_cache_path(), name)


def _checksum(path: Path, code: bytes) -> bytes:
    """It covers the name too, so that one kernel's file cannot pass for another's."""
    return hashlib.sha256(path.name.encode() + code).digest()


def _replace(path: Path, content: bytes) -> None:
    """Write a file in one step, since other workers may be reading or writing it."""
    draft = path.with_suffix(f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


@functools.cache
def _warn_unsaved(reason: str) -> None:
    logger.warning("Every start compiles the kernels, since they cannot be saved: %s. Set NUMBA_CACHE_DIR.", reason)
