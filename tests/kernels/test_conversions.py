"""Float16 and rounding, by the processor's instructions and by the portable twins, against NumPy and each other."""

import numpy as np
from numba import types

from openllm.kernels.float16 import HALF_BITS, portable_from_float16, portable_to_float16
from openllm.kernels.jit import entry_point, intrinsic
from openllm.kernels.memory import FLOAT16, load, store, store_float16, widen
from openllm.kernels.pointers import pointer
from openllm.kernels.tiles import FLOATS, LANES, nearest, portable_rint

EVERY_FLOAT16 = np.arange(2**16, dtype=np.uint16).view(np.float16)


def between_pointers(convert, kind):
    @intrinsic
    def operation(_, source, target):
        def emit(context, builder, signature, arguments):
            result = convert(builder, builder.load(builder.bitcast(arguments[0], kind.as_pointer()), align=1))
            builder.store(result, builder.bitcast(arguments[1], result.type.as_pointer()), align=1)

        return types.void(source, target), emit

    return operation


widen_portably = between_pointers(portable_from_float16, HALF_BITS)
narrow_portably = between_pointers(portable_to_float16, FLOATS)
round_portably = between_pointers(portable_rint, FLOATS)


@entry_point
def widen_both_ways(halves, host, portable):
    for i in range(0, len(halves), LANES):
        store(pointer(host, np.float32) + i, widen(pointer(halves, np.uint16) + i, FLOAT16))
        widen_portably(pointer(halves, np.uint16) + i, pointer(portable, np.float32) + i)


@entry_point
def narrow_both_ways(floats, host, portable):
    for i in range(0, len(floats), LANES):
        store_float16(pointer(host, np.uint16) + i, load(pointer(floats, np.float32) + i))
        narrow_portably(pointer(floats, np.float32) + i, pointer(portable, np.uint16) + i)


@entry_point
def round_both_ways(floats, host, portable):
    for i in range(0, len(floats), LANES):
        store(pointer(host, np.float32) + i, nearest(load(pointer(floats, np.float32) + i)))
        round_portably(pointer(floats, np.float32) + i, pointer(portable, np.float32) + i)


def bits(array):
    return array.view(f"u{array.itemsize}")


def hard_floats():
    """Every sign, exponent and leading fraction, each with the last bits that decide a rounding, and random ones."""
    leading = np.arange(2**19, dtype=np.uint32)[:, None] << 13
    last = np.array([0, 1, 0x0FFF, 0x1000, 0x1001, 0x1FFF], np.uint32)
    random = np.random.default_rng(0).integers(2**32, size=2**18, dtype=np.uint32)
    return np.concatenate([(leading | last).ravel(), random]).view(np.float32)


def check(both_ways, values, expected):
    host, portable = np.empty_like(expected), np.empty_like(expected)
    both_ways(bits(values), bits(host), bits(portable))
    # NumPy may leave a NaN signalling, which a processor does not.
    is_nan = np.isnan(expected)
    assert np.array_equal(np.isnan(portable), is_nan)
    assert np.array_equal(bits(portable)[~is_nan], bits(expected)[~is_nan])
    return bits(host), bits(portable)


def test_every_float16_widens_exactly():
    with np.errstate(invalid="ignore"):
        assert np.array_equal(*check(widen_both_ways, EVERY_FLOAT16, EVERY_FLOAT16.astype(np.float32)))


def test_narrowing_rounds_to_the_nearest_and_ties_to_even():
    floats = hard_floats()
    with np.errstate(over="ignore", invalid="ignore"):
        assert np.array_equal(*check(narrow_both_ways, floats, floats.astype(np.float16)))


def test_rounding_to_whole_numbers():
    floats = hard_floats()
    floats[np.isnan(floats)] = np.nan
    assert np.array_equal(*check(round_both_ways, floats, np.rint(floats)))
