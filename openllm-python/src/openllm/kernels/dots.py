"""Integer dot products. In each 32-bit lane, four weight codes meet four signed activation bytes.

Every instruction set gives the exact sums, for activations from -127 to 127.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from openllm.kernels.formats import Layout
from openllm.kernels.jit import call_llvm
from openllm.kernels.processor import CPU_FEATURES, IS_ARM, allow_cpu_features
from openllm.kernels.tiles import INTS, LANES, pick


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
    """Each two products are added in 16 bits, so the caller must see to it that they fit."""
    return _pinned(builder, builder.add(sums, _avx2_join_pairs(builder, _avx2_pairs(builder, codes, activations))))


def vnni_dot(builder: Any, sums: Any, codes: Any, activations: Any, bits: int = 256) -> Any:
    def accumulate(total: Any, *registers: Any) -> Any:
        # The bytes go as 32-bit lanes: LLVM 20 takes nothing else, and later releases convert the call.
        return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, total, *registers)

    return _by_register(builder, bits, accumulate, sums, codes, activations)


def vnni512_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    return vnni_dot(builder, sums, codes, activations, bits=512)


def arm_dot(builder: Any, sums: Any, codes: Any, activations: Any) -> Any:
    """For signed codes."""

    def accumulate(total: Any, *registers: Any) -> Any:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return call_llvm(builder, name, total.type, total, *(_as(builder, 8, register) for register in registers))

    allow_cpu_features(builder)
    return _by_register(builder, 128, accumulate, sums, codes, activations)


_BY_FEATURE: dict[str, Callable[..., Any]] = {
    "avx512vnni": vnni512_dot,
    "avxvnni": vnni_dot,
    "avx2": avx2_dot,
    "dotprod": arm_dot,
}
HOST_DOT = next((emit for feature, emit in _BY_FEATURE.items() if feature in CPU_FEATURES), portable_dot)

TAKES_SIGNED_CODES = HOST_DOT is arm_dot

Quad: TypeAlias = Iterable[tuple[Any, Any]]
"""The codes and the activations for each row of sums."""


def code_offset(layout: Layout) -> int:
    """What `add_dots` takes off each code. The caller makes up for it."""
    return 128 if TAKES_SIGNED_CODES and layout.top > 127 else 0


def needs_opposite_signs(layout: Layout) -> bool:
    """Whether two neighbouring products fit AVX2's 16 bits only if their activations have opposite signs."""
    return HOST_DOT is avx2_dot and not _quads_in_16_bits(layout)


def _quads_in_16_bits(layout: Layout) -> int:
    """How many sums of two products cannot overflow them."""
    return layout.limited_pairs or (2**15 - 1) // (layout.top * 2 * 127)


def add_dots(builder: Any, sums: list[Any], quads: Iterable[Quad], layout: Layout) -> list[Any]:
    """Quads are taken one by one, so that an iterator can emit each just before its use, which spares registers."""
    if HOST_DOT is avx2_dot and _quads_in_16_bits(layout) > 1:
        return _add_small_avx2_dots(builder, sums, quads, _quads_in_16_bits(layout))

    def lowered(codes: Any) -> Any:
        return builder.xor(codes, INTS(0x80808080 - 2**32)) if code_offset(layout) else codes

    for quad in quads:
        sums = [HOST_DOT(builder, total, lowered(codes), row) for total, (codes, row) in zip(sums, quad, strict=True)]
    return sums


def _pinned(builder: Any, row: Any) -> Any:
    """Left to itself, LLVM adds up one row after another, and spills all the codes that the later rows still need."""

    def pin(register: Any) -> Any:
        return builder.asm(ir.FunctionType(register.type, [register.type]), "", "=x,0", [register], side_effect=True)

    return _by_register(builder, 256, pin, row)


def _add_small_avx2_dots(builder: Any, sums: list[Any], quads: Iterable[Quad], most: int) -> list[Any]:
    """The sums stay in 16 bits for so many quads."""

    def widened(total: Any, pairs: Any) -> Any:
        return _pinned(builder, builder.add(total, _avx2_join_pairs(builder, pairs)))

    sums, pairs = [*sums], [INTS(0)] * len(sums)
    for count, quad in enumerate(quads, start=1):
        for index, (codes, row) in enumerate(quad):
            added = builder.add(*(_as(builder, 16, each) for each in (pairs[index], _avx2_pairs(builder, codes, row))))
            pairs[index] = builder.bitcast(added, INTS)
            if count % most:
                pairs[index] = _pinned(builder, pairs[index])
            else:
                sums[index], pairs[index] = widened(sums[index], pairs[index]), INTS(0)
    return [*map(widened, sums, pairs)] if count % most else sums


def portable_translate(builder: Any, nibbles: Any, table: Sequence[int]) -> Any:
    kind, indices = _vector(8, 4 * LANES), _as(builder, 8, nibbles)
    codes = kind(table[0])
    for index, code in enumerate(table):
        codes = builder.select(builder.icmp_unsigned("==", indices, kind(index)), kind(code), codes)
    return builder.bitcast(codes, INTS)


def _translate_by(name: str, bits: int) -> Callable[..., Any]:
    def emit(builder: Any, nibbles: Any, table: Sequence[int]) -> Any:
        entries = _vector(8, bits // 8)([*table] * (bits // 128))
        return _by_register(
            builder, bits, lambda part: call_llvm(builder, name, entries.type, entries, _as(builder, 8, part)), nibbles
        )

    return emit


_TRANSLATIONS = {
    "avx512bw": _translate_by("llvm.x86.avx512.pshuf.b.512", 512),
    "avx2": _translate_by("llvm.x86.avx2.pshuf.b", 256),
}
translate = next(
    (emit for feature, emit in _TRANSLATIONS.items() if feature in CPU_FEATURES),
    _translate_by("llvm.aarch64.neon.tbl1.v16i8", 128) if IS_ARM else portable_translate,
)
"""Emits what a table of 16 bytes has for the number in each byte of a row."""
