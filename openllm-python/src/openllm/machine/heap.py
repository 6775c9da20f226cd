"""Has glibc give freed memory back to the system. Other allocators are left as they are."""

import ctypes
import sys

_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Else each thread gets its own, and may keep tens of megabytes at its end, where `trim_heap` does not reach."""
    _call("mallopt", _M_ARENA_MAX, 1)


def trim_heap() -> None:
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
