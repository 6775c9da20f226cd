"""Intel's matrix unit, which multiplies a span of 16 rows by a panel's codes in one instruction.

Its sums are those of `dots.py`, so results do not depend on it. Its registers are slow to fill and to empty, and are
not renamed, so two sets of them take turns.
"""

from typing import Any

from llvmlite import ir
from numba import types

from openllm.kernels.formats import SPAN
from openllm.kernels.jit import call_llvm, intrinsic
from openllm.kernels.tiles import LANES

HEIGHT = 16
ROW_BYTES = 4 * LANES

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)
_SUMS, _ACTIVATIONS, _CODES = 0, 2, 4
"""The first register of each pair."""
_SHAPES = [(HEIGHT, ROW_BYTES)] * 2 + [(HEIGHT, SPAN)] * 2 + [(SPAN // 4, ROW_BYTES)] * 2 + [(0, 0)] * 10
_CONFIG = bytes([1, *[0] * 15, *(byte for _, width in _SHAPES for byte in (width, 0)), *(rows for rows, _ in _SHAPES)])


def _emit(builder: Any, name: str, *arguments: Any) -> None:
    def operand(value: Any) -> Any:
        if isinstance(value, int):
            return _BYTE(value)
        return builder.bitcast(value, _BYTE.as_pointer()) if value.type.is_pointer else value

    call_llvm(builder, f"llvm.x86.{name}", ir.VoidType(), *map(operand, arguments))


@intrinsic
def configure(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _emit(builder, "ldtilecfg", context.insert_const_bytes(builder.module, _CONFIG))

    return types.void(), emit


def _by_turn(builder: Any, turn: Any, emit: Any) -> None:
    with builder.if_else(builder.trunc(turn, ir.IntType(1))) as (odd, even):
        with odd:
            emit(1)
        with even:
            emit(0)


@intrinsic
def start_dots(_: Any, turn: Any, activations: Any, stride: Any, codes: Any) -> Any:
    """`stride` is in bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def multiply(which: int) -> None:
            _emit(builder, "tilezero", _SUMS + which)
            _emit(builder, "tileloadd64", _ACTIVATIONS + which, arguments[1], arguments[2])
            _emit(builder, "tileloadd64", _CODES + which, arguments[3], _WORD(ROW_BYTES))
            _emit(builder, "tdpbsud", _SUMS + which, _ACTIVATIONS + which, _CODES + which)

        _by_turn(builder, arguments[0], multiply)

    return types.void(types.int64, activations, types.int64, codes), emit


@intrinsic
def store_dots(_: Any, turn: Any, out: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        turn, target = arguments
        _by_turn(builder, turn, lambda which: _emit(builder, "tilestored64", _SUMS + which, target, _WORD(ROW_BYTES)))

    return types.void(types.int64, out), emit
