"""How kernels are compiled."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import llvmlite.ir
import numba
import numba.extending

from openllm.kernels.code_cache import CodeCache
from openllm.kernels.processor import ADDED_FLAGS
from openllm.patches import numba_callback, set_numba_cache

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function, *, forceinline: bool = False) -> Function:
    """A function that only other kernels call. It is compiled anew for each constant that it is passed."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": forceinline}
    return cast(Function, numba.njit(error_model="numpy", **options)(function))


def inlined_kernel(function: Function) -> Function:
    """For one that runs too briefly for the cost of a call, though it is too long for LLVM to inline unasked.

    Not where a function may have features that its caller lacks: LLVM would inline it all the same, and then abort.
    """
    return kernel(function, forceinline=not ADDED_FLAGS)


def entry_point(function: Function) -> Function:
    """A kernel that Python calls. It releases the GIL, and is cached on disk with all that it calls."""
    dispatcher = numba.njit(error_model="numpy", nogil=True)(function)
    set_numba_cache(dispatcher, CodeCache(function))
    return cast(Function, dispatcher)


class Routine:
    """A kernel that others `call` by its address, so that it is compiled and cached only once a model needs it."""

    def __init__(self, function: Callable[..., None], parameters: Sequence[Any], variant: object = "") -> None:
        """`variant` tells the closures of one function apart, whose code is found by name."""
        function.__qualname__ += str(variant)
        self._function, self._parameters = function, tuple(parameters)

    @functools.cached_property
    def address(self) -> int:
        self._compiled = numba_callback(self._function, self._parameters, CodeCache(self._function))
        return int(self._compiled.address)


def intrinsic(define: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM IR. `define` takes its arguments' types and returns a signature and an emitter."""
    return cast(Callable[..., Any], numba.extending.intrinsic(prefer_literal=True)(define))


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a `Routine` with a tuple of just the types that it takes. A record is passed as a pointer."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        items = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        function = llvmlite.ir.FunctionType(llvmlite.ir.VoidType(), [item.type for item in items])
        builder.call(builder.inttoptr(values[0], function.as_pointer()), items)

    return numba.types.void(address, arguments), emit


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call to one of LLVM's own intrinsics, or to the C library."""
    signature = llvmlite.ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or llvmlite.ir.Function(builder.module, signature, name)
    return builder.call(function, arguments)
