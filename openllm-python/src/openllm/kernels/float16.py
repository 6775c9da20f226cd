"""Rows of float16, held as 16-bit integers, to float32 and back.

Where the processor has no instruction for this, LLVM would call a runtime library that Numba does not bring. There the
bits are moved by integer arithmetic, with the same results as the instructions give.
"""

from typing import Any

from llvmlite import ir

from openllm.kernels.processor import CPU_FEATURES, IS_ARM
from openllm.kernels.tiles import FLOATS, INTS, LANES

HALF_BITS = ir.VectorType(ir.IntType(16), LANES)

_HALVES = ir.VectorType(ir.HalfType(), LANES)
_HAS_INSTRUCTIONS = IS_ARM or "f16c" in CPU_FEATURES

_EXTRA_BITS = 13
"""How much longer a float32's fraction is."""
_EXTRA_BIAS = (127 - 15) << 23
_SIGN, _INFINITY, _QUIET_NAN, _FRACTION, _SMALLEST_NORMAL = 0x8000, 0x7C00, 0x7E00, 0x03FF, 0x0400
_WIDE_INFINITY, _WIDE_QUIET_NAN = 0x7F800000, 0x7FC00000


def from_float16(builder: Any, bits: Any) -> Any:
    if _HAS_INSTRUCTIONS:
        return builder.fpext(builder.bitcast(bits, _HALVES), FLOATS)
    return portable_from_float16(builder, bits)


def to_float16(builder: Any, row: Any) -> Any:
    if _HAS_INSTRUCTIONS:
        return builder.bitcast(builder.fptrunc(row, _HALVES), HALF_BITS)
    return portable_to_float16(builder, row)


def portable_from_float16(b: Any, bits: Any) -> Any:
    bits = b.zext(bits, INTS)
    size = b.and_(bits, INTS(_SIGN - 1))
    shifted = b.shl(size, INTS(_EXTRA_BITS))
    subnormal = b.bitcast(b.fmul(b.sitofp(size, FLOATS), FLOATS(2.0**-24)), INTS)
    wide = _where(b, size, "<", _SMALLEST_NORMAL, subnormal, b.add(shifted, INTS(_EXTRA_BIAS)))
    wide = _where(b, size, "==", _INFINITY, INTS(_WIDE_INFINITY), wide)
    wide = _where(b, size, ">", _INFINITY, b.or_(shifted, INTS(_WIDE_QUIET_NAN)), wide)
    return b.bitcast(b.or_(wide, b.shl(b.and_(bits, INTS(_SIGN)), INTS(16))), FLOATS)


def portable_to_float16(b: Any, row: Any) -> Any:
    """Round to the nearest, and a tie to the even one."""
    bits = b.bitcast(row, INTS)
    size = b.and_(bits, INTS(0x7FFFFFFF))
    kept = b.lshr(size, INTS(_EXTRA_BITS))
    # Just under half a step is added, and one more where the kept bits are odd. A carry runs on into the exponent.
    nudge = b.add(b.and_(kept, INTS(1)), INTS(2 ** (_EXTRA_BITS - 1) - 1))
    normal = b.ashr(b.add(b.sub(size, INTS(_EXTRA_BIAS)), nudge), INTS(_EXTRA_BITS))
    # From 0.5 on, float32's step is that of the subnormals, so the addition rounds to them.
    subnormal = b.and_(b.bitcast(b.fadd(b.bitcast(size, FLOATS), FLOATS(0.5)), INTS), INTS(0xFFFF))
    half = _where(b, normal, ">", _INFINITY, INTS(_INFINITY), normal)
    half = _where(b, size, "<", (_SMALLEST_NORMAL << _EXTRA_BITS) + _EXTRA_BIAS, subnormal, half)
    half = _where(b, size, ">", _WIDE_INFINITY, b.or_(b.and_(kept, INTS(_FRACTION)), INTS(_QUIET_NAN)), half)
    return b.trunc(b.or_(half, b.and_(b.lshr(bits, INTS(16)), INTS(_SIGN))), HALF_BITS)


def _where(builder: Any, value: Any, relation: str, bound: int, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.icmp_signed(relation, value, INTS(bound)), then, otherwise)
