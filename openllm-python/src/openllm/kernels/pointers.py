"""Raw pointers. Inner loops use them because an array view costs a reference count and a check for negative indices."""

import operator
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import overload

from openllm.kernels.jit import call_llvm, intrinsic, kernel

Pointer: TypeAlias = Any
"""Indexed and advanced (`pointer + n`) by elements, as in C."""
FLOAT_POINTER = types.CPointer(types.float32)


@intrinsic
def pointer(_: Any, source: Any, dtype: Any) -> Any:
    """`pointer(source, np.float32)` points at an array's first element, at an address, or where a pointer does."""
    result = types.CPointer(dtype.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, target = arguments[0], context.get_value_type(result)
        if isinstance(source, types.Integer):
            return builder.inttoptr(value, target)
        if isinstance(source, types.Array):
            value = context.make_array(source)(context, builder, value).data
        return builder.bitcast(value, target)

    return result(source, dtype), emit


@intrinsic
def record_at(_: Any, address: Any, index: Any, dtype: Any) -> Any:
    """One record of the array at an address. It is not copied, so it can be written."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        offset = builder.mul(arguments[1], arguments[1].type(dtype.dtype.size))
        return builder.inttoptr(builder.add(arguments[0], offset), context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, types.int64, dtype), emit


@intrinsic
def _advance(_: Any, start: Any, count: Any) -> Any:
    return start(start, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@overload(operator.add)  # type: ignore[untyped-decorator]
@overload(operator.iadd)  # type: ignore[untyped-decorator]
def _add(start: Any, count: Any) -> Any:
    def advance(start: Any, count: Any) -> Any:
        return _advance(start, count)

    return advance if isinstance(start, types.CPointer) and isinstance(count, types.Integer) else None


def _prefetch_into(level: int) -> Any:
    def prefetch(_: Any, address: Any) -> Any:
        """Ask for a cache line ahead of its use. Any address is safe."""

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            line = builder.bitcast(arguments[0], ir.IntType(8).as_pointer())
            read, locality, data = (ir.IntType(32)(flag) for flag in (0, 4 - level, 1))
            call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), line, read, locality, data)

        return types.void(address), emit

    return intrinsic(prefetch)


prefetch, prefetch_to_l2 = _prefetch_into(1), _prefetch_into(2)


@kernel
def prefetch_floats(start: Pointer, count: int) -> None:
    for i in range(0, count, 16):
        prefetch_to_l2(start + i)
