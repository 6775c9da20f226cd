"""How kernels are compiled and cached, and what the processor offers them."""

import hashlib
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite.binding
import llvmlite.ir
import numba
import numba.extending

Function = TypeVar("Function", bound=Callable[..., Any])

IS_X86 = platform.machine().lower() in {"x86_64", "amd64"}


def _cpu_features() -> frozenset[str]:
    flags = numba.config.CPU_FEATURES
    if flags is None:
        flags = llvmlite.binding.get_host_cpu_features().flatten()
    return frozenset(flag[1:] for flag in flags.split(",") if flag.startswith("+"))


CPU_FEATURES = _cpu_features()
"""LLVM's names for the instruction sets that Numba compiles for."""

SOURCE_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]


def kernel(function: Function) -> Function:
    """A function that only other kernels call. It is compiled anew for each constant that it is passed."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It releases the GIL, and is cached on disk with all that it calls."""
    # Numba names a cache after the function and watches only its file, so it would miss an edit to a callee.
    function.__qualname__ += f"_{SOURCE_DIGEST}"
    return cast(Function, numba.njit(error_model="numpy", nogil=True, cache=True)(function))


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM IR. `define` takes its arguments' types and returns a signature and an emitter."""
    return cast(Callable[..., Any], numba.extending.intrinsic(prefer_literal=True)(define))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's own intrinsics, or to the C library."""
    signature = llvmlite.ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or llvmlite.ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)
