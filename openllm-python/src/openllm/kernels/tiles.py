"""Tiles: a few rows of 16 numbers that live in vector registers.

Arithmetic on them is elementwise and broadcasts as NumPy's does: a scalar or a one-row tile repeats to fit.
A row is an LLVM vector, which becomes one AVX-512 register, two of AVX2 or four of NEON.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.extending import lower_builtin, models, register_model, type_callable

from openllm.kernels.jit import call_llvm, intrinsic
from openllm.kernels.processor import CPU_FEATURES, IS_ARM

LANES = 16
Tile: TypeAlias = Any

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(ir.IntType(32), LANES)


class TileType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, height: int = 1) -> None:
        self.dtype, self.height = dtype, height
        self.row = FLOATS if dtype == types.float32 else INTS
        super().__init__(f"Tile({dtype}, {height})")


@register_model(TileType)
class _TileModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.row, tile.height))


def stack(builder: Any, rows: list[Any]) -> Any:
    """Emit a tile made of these rows."""
    tile = ir.ArrayType(rows[0].type, len(rows))(ir.Undefined)
    for index, row in enumerate(rows):
        tile = builder.insert_value(tile, row, index)
    return tile


def pick(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Emit a vector of the given lanes of two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def splat(builder: Any, scalar: Any) -> Any:
    """Emit a row that holds one value in every lane."""
    row = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, ir.IntType(32)(0))
    return pick(builder, row, row, [0] * LANES)


def elementwise(emit_row: Callable[..., Any], *operands: Any, dtype: Any = None) -> Any:
    """The signature and emitter of an operation that `emit_row(builder, *rows)` does on each row."""
    tiles = [operand for operand in operands if isinstance(operand, TileType)]
    result = TileType(dtype or tiles[0].dtype, max(tile.height for tile in tiles))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def row(kind: Any, value: Any, index: int) -> Any:
            if isinstance(kind, TileType):
                return builder.extract_value(value, index % kind.height)
            return splat(builder, context.cast(builder, value, kind, tiles[0].dtype))

        pairs = list(zip(signature.args, arguments, strict=True))
        return stack(builder, [emit_row(builder, *(row(*pair, i) for pair in pairs)) for i in range(result.height)])

    return result(*operands), emit


def _define_operator(function: Any, on_floats: str | None, on_ints: str | None) -> None:
    def plan(left: Any, right: Any) -> Any:
        return elementwise(
            lambda b, x, y: getattr(b, str(on_floats if x.type == FLOATS else on_ints))(x, y), left, right
        )

    def result_type(left: Any, right: Any) -> Any:
        return plan(left, right)[0].return_type if TileType in (type(left), type(right)) else None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return plan(*signature.args)[1](context, builder, signature, arguments)

    type_callable(function)(lambda context: result_type)
    for operands in ((TileType, TileType), (TileType, types.Number), (types.Number, TileType)):
        lower_builtin(function, *operands)(emit)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "lshr")


def _all_zero(result: TileType, *operands: Any) -> Any:
    return result(*operands), lambda context, *_: context.get_value_type(result)(None)


@intrinsic
def zeros(_: Any, height: Any) -> Any:
    """A float32 tile. `height` is a constant."""
    is_constant = isinstance(height, types.IntegerLiteral)
    return _all_zero(TileType(types.float32, height.literal_value), height) if is_constant else None


@intrinsic
def int_zeros(_: Any, like: Any) -> Any:
    return _all_zero(TileType(types.int32, like.height), like)


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, in one instruction where there is one."""
    return elementwise(lambda b, *rows: call_llvm(b, "llvm.fmuladd.v16f32", FLOATS, *rows), left, right, addend)


@intrinsic
def maximum(_: Any, value: Any, floor: Any) -> Any:
    """A NaN in `value` gives `floor`."""
    return elementwise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y), value, floor)


@intrinsic
def minimum(_: Any, value: Any, ceiling: Any) -> Any:
    """A NaN in `value` gives `ceiling`."""
    return elementwise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), x, y), value, ceiling)


@intrinsic
def where_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    return elementwise(
        lambda b, x, y, *choices: b.select(b.fcmp_ordered("<", x, y), *choices), left, right, then, otherwise
    )


@intrinsic
def absolute(_: Any, tile: Any) -> Any:
    return elementwise(lambda b, x: call_llvm(b, "llvm.fabs.v16f32", FLOATS, x), tile)


@intrinsic
def nearest(_: Any, tile: Any) -> Any:
    """Round to whole numbers, which stay floats."""
    return elementwise(_rint if IS_ARM or "sse4.1" in CPU_FEATURES else portable_rint, tile)


def _rint(builder: Any, row: Any) -> Any:
    return call_llvm(builder, "llvm.rint.v16f32", FLOATS, row)


def portable_rint(builder: Any, row: Any) -> Any:
    """With no instruction for it, LLVM would call the C library for each lane. From 2**23 on, floats are whole."""
    size, whole = call_llvm(builder, "llvm.fabs.v16f32", FLOATS, row), FLOATS(2.0**23)
    rounded = builder.select(
        builder.fcmp_ordered("<", size, whole), builder.fsub(builder.fadd(size, whole), whole), size
    )
    return call_llvm(builder, "llvm.copysign.v16f32", FLOATS, rounded, row)


@intrinsic
def to_float(_: Any, tile: Any) -> Any:
    return elementwise(lambda b, x: b.sitofp(x, FLOATS), tile, dtype=types.float32)


@intrinsic
def to_int(_: Any, tile: Any) -> Any:
    return elementwise(lambda b, x: b.fptosi(x, INTS), tile, dtype=types.int32)


@intrinsic
def bits_as_float(_: Any, tile: Any) -> Any:
    return elementwise(lambda b, x: b.bitcast(x, FLOATS), tile, dtype=types.float32)


@intrinsic
def float_as_bits(_: Any, tile: Any) -> Any:
    return elementwise(lambda b, x: b.bitcast(x, INTS), tile, dtype=types.int32)


@intrinsic
def swap_lanes(_: Any, tile: Any, distance: Any) -> Any:
    """Exchange the lanes that lie this constant power of two apart."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    lanes = [lane ^ distance.literal_value for lane in range(LANES)]
    return elementwise(lambda b, x, _: pick(b, x, x, lanes), tile, distance)


def _fold(tile: Any, combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row = builder.extract_value(arguments[0], 0)
        while half := row.type.count // 2:
            row = combine(builder, pick(builder, row, row, range(half)), pick(builder, row, row, range(half, 2 * half)))
        return builder.extract_element(row, ir.IntType(32)(0))

    return types.float32(tile), emit


@intrinsic
def row_sum(_: Any, tile: Any) -> Any:
    return _fold(tile, lambda b, x, y: b.fadd(x, y))


@intrinsic
def row_max(_: Any, tile: Any) -> Any:
    return _fold(tile, lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def height_of(_: Any, tile: Any) -> Any:
    return types.int64(tile), lambda *_: ir.IntType(64)(tile.height)
