"""How kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import llvmlite.ir
import numba
import numba.extending

from openllm.kernels.code_cache import CodeCache
from openllm.patches import set_numba_cache

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """A function that only other kernels call. It is compiled anew for each constant that it is passed."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It releases the GIL, and is cached on disk with all that it calls."""
    dispatcher = numba.njit(error_model="numpy", nogil=True)(function)
    set_numba_cache(dispatcher, CodeCache(function))
    return cast(Function, dispatcher)


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM IR. `define` takes its arguments' types and returns a signature and an emitter."""
    return cast(Callable[..., Any], numba.extending.intrinsic(prefer_literal=True)(define))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's own intrinsics, or to the C library."""
    signature = llvmlite.ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or llvmlite.ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)
