"""Integer dot products. In each 32-bit lane, four unsigned weight codes meet four signed activation bytes.

Every instruction set gives the same sums. AVX2's `pmaddubsw` saturates at 16 bits, so activations are
scaled to keep each pair's sum within a byte (see `quantize_row`), which rules that out.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from openllm.kernels.jit import call_llvm, intrinsic
from openllm.kernels.processor import CPU_FEATURES, IS_ARM, allow_cpu_features
from openllm.kernels.tiles import INTS, LANES, elementwise, pick


def _vector(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


def _by_register(builder: Any, bits: int, emit: Callable[..., Any], *rows: Any) -> Any:
    """Apply an instruction that is only `bits` wide to each part of the rows, and join the results."""
    width = bits // 32
    parts = [
        builder.bitcast(emit(*(pick(builder, row, row, range(at, at + width)) for row in rows)), _vector(32, width))
        for at in range(0, LANES, width)
    ]
    while len(parts) > 1:
        lanes = range(2 * parts[0].type.count)
        parts = [pick(builder, low, high, lanes) for low, high in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _as(builder: Any, bits: int, value: Any) -> Any:
    return builder.bitcast(value, _vector(bits, value.type.count * 32 // bits))


def portable_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    for shift in (0, 8, 16, 24):
        code = builder.and_(builder.lshr(codes, INTS(shift)), INTS(0xFF))
        activation = builder.ashr(builder.shl(activations, INTS(24 - shift)), INTS(24))
        sums = builder.add(sums, builder.mul(code, activation))
    return sums


def _avx2_pairs(builder: Any, codes: Any, activations: Any) -> Any:
    def multiply(*registers: Any) -> Any:
        return call_llvm(
            builder, "llvm.x86.avx2.pmadd.ub.sw", _vector(16, 16), *(_as(builder, 8, r) for r in registers)
        )

    return _by_register(builder, 256, multiply, codes, activations)


def _avx2_join_pairs(builder: Any, pairs: Any) -> Any:
    def join(register: Any) -> Any:
        return call_llvm(
            builder, "llvm.x86.avx2.pmadd.wd", _vector(32, 8), _as(builder, 16, register), _vector(16, 16)(1)
        )

    return _by_register(builder, 256, join, pairs)


def avx2_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    return builder.add(sums, _avx2_join_pairs(builder, _avx2_pairs(builder, codes, activations)))


def _avx2_nibble_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    pairs = _avx2_pairs(builder, codes, activations)
    return builder.bitcast(builder.add(_as(builder, 16, sums), _as(builder, 16, pairs)), INTS)


def vnni_dot(builder: Any, sums: Any, codes: Any, activations: Any, bits: int = 256) -> Any:
    def accumulate(total: Any, *registers: Any) -> Any:
        # The bytes go as 32-bit lanes: LLVM 20 takes nothing else, and later releases convert the call.
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, *registers)

    return _by_register(builder, bits, accumulate, sums, codes, activations)


def vnni512_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    return vnni_dot(builder, sums, codes, activations, bits=512)


def arm_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    """`sdot` takes signed bytes only, so each code is lowered by 128; see CODE_OFFSET."""

    def accumulate(total: Any, *registers: Any) -> Any:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call_llvm(builder, name, total.type, total, *(_as(builder, 8, register) for register in registers))

    allow_cpu_features(builder)
    signed_codes = builder.bitcast(builder.xor(_as(builder, 8, codes), _vector(8, 4 * LANES)(-128)), INTS)
    return _by_register(builder, 128, accumulate, sums, signed_codes, activations)


_BY_FEATURE: dict[str, Callable[..., Any]] = {
    "avx512vnni": vnni512_dot,
    "avxvnni": vnni_dot,
    "avx2": avx2_dot,
    "dotprod": arm_dot,
}
HOST_DOT = next((emit for feature, emit in _BY_FEATURE.items() if feature in CPU_FEATURES), portable_dot)

CODE_OFFSET = 128 if HOST_DOT is arm_dot else 0
"""What the host's instruction takes off each code. The caller takes the same off the zero point."""


@intrinsic
def byte_dot(_: Any, sums: Any, codes: Any, activations: Any) -> Any:
    return elementwise(HOST_DOT, sums, codes, activations)


@intrinsic
def nibble_dot(_: Any, sums: Any, codes: Any, activations: Any) -> Any:
    """For codes up to 24. AVX2 keeps these sums in 16 bits: call `finish_nibble_dot` within 8 steps."""
    return elementwise(_avx2_nibble_dot if HOST_DOT is avx2_dot else HOST_DOT, sums, codes, activations)


@intrinsic
def finish_nibble_dot(_: Any, sums: Any) -> Any:
    return elementwise(_avx2_join_pairs if HOST_DOT is avx2_dot else lambda builder, row: row, sums)


FP4_ZERO = 12
_FP4_CODES = [FP4_ZERO + sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
"""Twice each E2M1 value is a whole number, and with this zero point an unsigned code."""


def portable_fp4(builder: Any, nibbles: Any) -> Any:
    kind, indices = _vector(8, 4 * LANES), _as(builder, 8, nibbles)
    codes = kind(_FP4_CODES[0])
    for index, code in enumerate(_FP4_CODES):
        codes = builder.select(builder.icmp_unsigned("==", indices, kind(index)), kind(code), codes)
    return builder.bitcast(codes, INTS)


def _fp4_by_table(name: str, bits: int) -> Callable[..., Any]:
    def emit(builder: Any, nibbles: Any) -> Any:
        table = _vector(8, bits // 8)(_FP4_CODES * (bits // 128))
        return _by_register(
            builder, bits, lambda part: call_llvm(builder, name, table.type, table, _as(builder, 8, part)), nibbles
        )

    return emit


_FP4_BY_FEATURE = {
    "avx512bw": _fp4_by_table("llvm.x86.avx512.pshuf.b.512", 512),
    "avx2": _fp4_by_table("llvm.x86.avx2.pshuf.b", 256),
}
_OTHER_FP4 = _fp4_by_table("llvm.aarch64.neon.tbl1.v16i8", 128) if IS_ARM else portable_fp4
_HOST_FP4 = next((emit for feature, emit in _FP4_BY_FEATURE.items() if feature in CPU_FEATURES), _OTHER_FP4)


@intrinsic
def fp4_codes(_: Any, nibbles: Any) -> Any:
    """Turn the E2M1 number in each byte into its code."""
    return elementwise(_HOST_FP4, nibbles)
