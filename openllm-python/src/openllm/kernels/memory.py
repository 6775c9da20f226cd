"""Moving tiles between memory and registers, and between the formats in which numbers are stored."""

from typing import Any

from llvmlite import ir
from numba import types

from openllm.kernels.float16 import HALF_BITS, from_float16, to_float16
from openllm.kernels.jit import intrinsic
from openllm.kernels.tiles import FLOATS, INTS, LANES, TileType, pick, splat, stack

FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, FP8, MXFP4 = range(7)
"""Storage formats. A row of BFLOAT16 lies as 0, 8, 1, 9, ..., so that a shift and a mask widen it."""

_BYTES = ir.VectorType(ir.IntType(8), LANES)
_PAIRS = ir.VectorType(ir.IntType(32), LANES // 2)


def _read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def _write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _row_starts(builder: Any, start: Any, stride: Any, height: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, stride.type(row))]) for row in range(height)]


@intrinsic
def load(_: Any, source: Any) -> Any:
    """One row, from a pointer to float32 or int32."""
    result = TileType(source.dtype)
    return result(source), lambda context, b, signature, args: stack(b, [_read(b, args[0], result.row)])


@intrinsic
def store(_: Any, target: Any, row: Any) -> Any:
    return types.void(target, row), lambda context, b, signature, args: _write(b, args[0], b.extract_value(args[1], 0))


@intrinsic
def column(_: Any, source: Any, stride: Any, like: Any) -> Any:
    """A tile as high as `like`, whose row `r` holds `source[r * stride]` in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        starts = _row_starts(builder, arguments[0], arguments[1], like.height)
        return stack(builder, [splat(builder, builder.load(start)) for start in starts])

    return TileType(source.dtype, like.height)(source, types.int64, like), emit


@intrinsic
def load_rows(_: Any, source: Any, like: Any) -> Any:
    """A tile as high as `like`, from rows that lie end to end."""
    result = TileType(source.dtype, like.height)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        starts = _row_starts(builder, arguments[0], ir.IntType(64)(LANES), like.height)
        return stack(builder, [_read(builder, start, result.row) for start in starts])

    return result(source, like), emit


@intrinsic
def store_rows(_: Any, target: Any, stride: Any, tile: Any, num_rows: Any, accumulate: Any) -> Any:
    """Write a tile's first rows, or add them to what is there."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        first, step, values, count, adds = arguments
        for index, start in enumerate(_row_starts(builder, first, step, tile.height)):
            with builder.if_then(builder.icmp_signed(">", count, count.type(index)), likely=True):
                row = builder.extract_value(values, index)
                with builder.if_else(adds) as (adding, replacing):
                    with adding:
                        _write(builder, start, builder.fadd(row, _read(builder, start, FLOATS)))
                    with replacing:
                        _write(builder, start, row)

    return types.void(target, types.int64, tile, types.int64, types.boolean), emit


@intrinsic
def widen(_: Any, source: Any, format: Any) -> Any:
    """One row of float32, from memory in a constant format.

    INT8 is read as unsigned, FP8 gives 1/256 of its values, and MXFP4 reads a block's exponents as their powers of two.
    """
    if not isinstance(format, types.IntegerLiteral):
        return None

    def read_row(builder: Any, address: Any) -> Any:
        if format.literal_value == FLOAT16:
            return from_float16(builder, _read(builder, address, HALF_BITS))
        if format.literal_value == BFLOAT16:
            pairs = _read(builder, address, _PAIRS)
            low, high = builder.shl(pairs, _PAIRS(16)), builder.and_(pairs, _PAIRS(-0x10000))
            return builder.bitcast(pick(builder, low, high, range(LANES)), FLOATS)
        if format.literal_value == INT8:
            return builder.uitofp(_read(builder, address, _BYTES), FLOATS)
        if format.literal_value == FP8:  # E4M3's bits, moved to their places in a float16.
            bits = builder.shl(builder.sext(_read(builder, address, _BYTES), HALF_BITS), HALF_BITS(7))
            return from_float16(builder, builder.and_(bits, HALF_BITS(~0x4000)))
        if format.literal_value == MXFP4:
            return builder.bitcast(builder.shl(builder.zext(_read(builder, address, _BYTES), INTS), INTS(23)), FLOATS)
        return _read(builder, address, FLOATS)

    return TileType(types.float32)(source, format), lambda context, b, signature, args: stack(b, [read_row(b, args[0])])


@intrinsic
def store_float16(_: Any, target: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _write(builder, arguments[0], to_float16(builder, builder.extract_value(arguments[1], 0)))

    return types.void(target, row), emit


@intrinsic
def store_bytes(_: Any, target: Any, row: Any) -> Any:
    """Write a row of whole numbers from -128 to 255, a byte each."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        whole = builder.fptosi(builder.extract_value(arguments[1], 0), INTS)
        _write(builder, arguments[0], builder.trunc(whole, _BYTES))

    return types.void(target, row), emit
