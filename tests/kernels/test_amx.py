"""The loop around Intel's matrix unit, with plain code in the unit's place, so that it is tested on any processor."""

import numba
import numpy as np
import pytest

from openllm.kernels import integers
from openllm.kernels.amx import HEIGHT
from openllm.kernels.formats import LAYOUTS, Q4_K, Q5_0, Q8_0, SPAN
from openllm.kernels.jit import call, kernel
from openllm.kernels.memory import INT8, store_rows
from openllm.kernels.pointers import pointer
from openllm.kernels.products import REPLACE, record_of
from openllm.kernels.quantize import pack_quantized
from openllm.kernels.team import Team
from openllm.kernels.tiles import LANES, zeros
from tests.kernels.test_blocks import packed
from tests.kernels.test_products import product
from tests.support.ggml_blocks import random_blocks

FORMATS = {"Q4_K": Q4_K, "Q5_0": Q5_0, "Q8_0": Q8_0, "int8": INT8}
REGISTERS = np.zeros((2, HEIGHT * LANES), np.int32)
_ADDRESS = REGISTERS.ctypes.data


@kernel
def start_dots(turn, activations, stride, codes):
    sums, x = pointer(_ADDRESS, np.int32) + (turn & 1) * HEIGHT * LANES, pointer(activations, np.int8)
    for index in range(HEIGHT * LANES):
        row, lane = divmod(index, LANES)
        sums[index] = 0
        for i in range(SPAN):
            sums[index] += x[row * stride + i] * pointer(codes + (i // 4 * LANES + lane), np.uint8)[i % 4]


@kernel
def store_dots(turn, out):
    for index in range(HEIGHT * LANES):
        out[index] = pointer(_ADDRESS, np.int32)[(turn & 1) * HEIGHT * LANES + index]


# Where this processor's products lower the codes, which none with the unit do, they are no reference for it.
@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if integers.suits_amx(LAYOUTS[format])])
def test_it_gives_the_other_products_results_bit_for_bit(name, monkeypatch):
    rng, depth = np.random.default_rng(0), 768
    if name == "int8":
        matrix = pack_quantized(rng.normal(size=(LANES, depth)), 8)
    else:
        matrix = packed(name, random_blocks(name, (LANES, depth)))
    for each, stand_in in {
        "configure": kernel(lambda: None),
        "start_dots": start_dots,
        "store_dots": store_dots,
    }.items():
        monkeypatch.setattr(integers, each, stand_in)
    add, format = kernel(integers.add_integers_by_amx.py_func), matrix.format

    @numba.njit
    def multiply(record, x, rounded, out):
        rows, weights = pointer(rounded, np.float32), pointer(record.panels, np.uint8)
        for row in range(HEIGHT):
            call(record.prepare, (record, pointer(x, np.float32) + row * depth, rows + row * depth, rows))
        sums = add(zeros(HEIGHT), (rows, record.depth), weights, record, format, weights, record.depth)
        store_rows(pointer(out, np.float32), LANES, sums, HEIGHT, REPLACE)

    x, out = rng.normal(size=(HEIGHT, depth)).astype(np.float32), np.empty((HEIGHT, LANES), np.float32)
    multiply(record_of(matrix), x, np.empty_like(x), out)
    np.testing.assert_array_equal(out, product(Team(1), matrix, x))
