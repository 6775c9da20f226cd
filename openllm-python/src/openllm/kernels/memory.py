"""Moving tiles between memory and registers, and between the formats in which numbers are stored."""

from typing import Any

from llvmlite import ir
from numba import types

from openllm.kernels.float16 import HALF_BITS, from_float16, to_float16
from openllm.kernels.jit import intrinsic
from openllm.kernels.tiles import FLOATS, INTS, LANES, TileType, pick, splat, stack

FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, FP8, TABLE4, MXFP4 = range(8)
"""Formats; `formats.py` has more. A row of BFLOAT16 lies as 0, 8, 1, 9, ..., so that a shift and a mask widen it."""

_BYTES = ir.VectorType(ir.IntType(8), LANES)
_PAIRS = ir.VectorType(ir.IntType(32), LANES // 2)


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def _row_starts(builder: Any, start: Any, stride: Any, height: int) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, stride.type(row))]) for row in range(height)]


@intrinsic
def load(_: Any, source: Any) -> Any:
    """One row, from a pointer to float32 or int32."""
    result = TileType(source.dtype)
    return result(source), lambda context, b, signature, args: stack(b, [emit_load(b, args[0], result.row)])


@intrinsic
def store(_: Any, target: Any, row: Any) -> Any:
    return types.void(target, row), lambda context, b, signature, args: emit_store(
        b, args[0], b.extract_value(args[1], 0)
    )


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
        return stack(builder, [emit_load(builder, start, result.row) for start in starts])

    return result(source, like), emit


@intrinsic
def transposed(_: Any, source: Any, stride: Any) -> Any:
    """A tile of 16 rows, whose row `r` holds element `r` of each of 16 rows in memory."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        rows = [emit_load(builder, start, FLOATS) for start in _row_starts(builder, arguments[0], arguments[1], LANES)]
        for bit in (8, 4, 2, 1):  # Each round exchanges one bit of the row's number with that of the lane's.
            for low in (index for index in range(LANES) if not index & bit):
                lanes = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
                pair = rows[low], rows[low + bit]
                rows[low], rows[low + bit] = (
                    pick(builder, *pair, lanes),
                    pick(builder, *pair, [at + bit for at in lanes]),
                )
        return stack(builder, rows)

    return TileType(types.float32, LANES)(source, types.int64), emit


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
                        emit_store(builder, start, builder.fadd(row, emit_load(builder, start, FLOATS)))
                    with replacing:
                        emit_store(builder, start, row)

    return types.void(target, types.int64, tile, types.int64, types.boolean), emit


def emit_widen(builder: Any, address: Any, format: int) -> Any:
    """INT8 is read as unsigned, FP8 gives 1/256 of its values, and MXFP4 reads exponents as their powers of two."""
    if format == FLOAT16:
        return from_float16(builder, emit_load(builder, address, HALF_BITS))
    if format == BFLOAT16:
        pairs = emit_load(builder, address, _PAIRS)
        low, high = builder.shl(pairs, _PAIRS(16)), builder.and_(pairs, _PAIRS(-0x10000))
        return builder.bitcast(pick(builder, low, high, range(LANES)), FLOATS)
    if format == INT8:
        return builder.uitofp(emit_load(builder, address, _BYTES), FLOATS)
    if format == FP8:  # E4M3's bits, moved to their places in a float16.
        bits = builder.shl(builder.sext(emit_load(builder, address, _BYTES), HALF_BITS), HALF_BITS(7))
        return from_float16(builder, builder.and_(bits, HALF_BITS(~0x4000)))
    if format == MXFP4:
        return builder.bitcast(builder.shl(builder.zext(emit_load(builder, address, _BYTES), INTS), INTS(23)), FLOATS)
    return emit_load(builder, address, FLOATS)


@intrinsic
def widen(_: Any, source: Any, format: Any) -> Any:
    """One row of float32, from memory in a constant format."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return stack(builder, [emit_widen(builder, arguments[0], format.literal_value)])

    return (TileType(types.float32)(source, format), emit) if isinstance(format, types.IntegerLiteral) else None


@intrinsic
def choose_rows(_: Any, table: Any, nibbles: Any) -> Any:
    """Each lane comes from the one of 16 rows of float32 that its lowest four bits name."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        starts = _row_starts(builder, arguments[0], ir.IntType(64)(LANES), 16)
        bits = [builder.shl(builder.extract_value(arguments[1], 0), INTS(31 - bit)) for bit in range(4)]
        are_set = [builder.icmp_signed("<", bit, INTS(0)) for bit in bits]

        def choose(first: int, num_bits: int) -> Any:
            if not num_bits:
                return emit_load(builder, starts[first], FLOATS)
            lower, upper = choose(first, num_bits - 1), choose(first + 2 ** (num_bits - 1), num_bits - 1)
            return builder.select(are_set[num_bits - 1], upper, lower)

        return stack(builder, [choose(0, 4)])

    return TileType(types.float32)(table, nibbles), emit


@intrinsic
def stack_rows(_: Any, count: Any) -> Any:
    """Room on the stack for a constant number of rows of int32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.goto_entry_block():
            rows = builder.alloca(ir.ArrayType(INTS, count.literal_value))
        rows.align = 4 * LANES
        return builder.bitcast(rows, ir.IntType(32).as_pointer())

    return (types.CPointer(types.int32)(count), emit) if isinstance(count, types.IntegerLiteral) else None


@intrinsic
def store_float16(_: Any, target: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_store(builder, arguments[0], to_float16(builder, builder.extract_value(arguments[1], 0)))

    return types.void(target, row), emit


@intrinsic
def store_bytes(_: Any, target: Any, row: Any) -> Any:
    """Write a row of whole numbers from -128 to 255, a byte each."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        whole = builder.fptosi(builder.extract_value(arguments[1], 0), INTS)
        emit_store(builder, arguments[0], builder.trunc(whole, _BYTES))

    return types.void(target, row), emit
