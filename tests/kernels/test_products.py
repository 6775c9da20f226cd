"""Matrix products against NumPy, in every format and at sizes that fit no tile."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

from openllm.kernels.blocks import Blocks, with_zero_points
from openllm.kernels.formats import BRISK_INT8, SPAN
from openllm.kernels.matrix import Matrix, pack_floats, pack_fp8, pack_tables, padded
from openllm.kernels.memory import MXFP4
from openllm.kernels.products import SPARE_ROWS, multiply, record_of
from openllm.kernels.quantize import pack_quantized, quantize
from openllm.kernels.team import Team

SIZES = [(1, 1, 1), (2, 17, 33), (3, 16, 64), (5, 40, 100), (7, 129, 257), (13, 31, 576), (131, 50, 1500)]
"""Rows, outputs, inputs."""


@pytest.fixture(scope="module")
def team():
    return Team(3)


def product(team, matrix, x):
    rows = np.pad(np.ascontiguousarray(x, np.float32), [(0, SPARE_ROWS), (0, matrix.depth - x.shape[1])])
    out = np.full((len(x), matrix.width), np.nan, np.float32)
    team.run(multiply, record_of(matrix), rows, out, np.empty((len(rows), 2 * matrix.depth), np.float32))
    return out


def on_the_byte_grid(rng, num_rows, depth):
    """Activations that rounding leaves as they are: each 16 have a 127, and no pair sums to more."""
    x = rng.integers(-63, 64, (num_rows, depth)).astype(np.float32)
    x[:, ::16], x[:, 1::16] = 127, 0
    return x / 64


@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
@pytest.mark.parametrize(("num_rows", "width", "depth"), SIZES)
def test_float_products(team, dtype, num_rows, width, depth):
    rng = np.random.default_rng(depth)
    weights, x = rng.normal(size=(width, depth)).astype(dtype), rng.normal(size=(num_rows, depth)).astype(np.float32)
    bias, packed = rng.normal(size=width).astype(np.float32), pack_floats(weights)
    out = product(team, Matrix(packed.panels, packed.format, bias=padded(bias, 16)), x)
    np.testing.assert_allclose(out[:, :width], x @ weights.astype(np.float64).T + bias, atol=2e-6 * depth)
    assert not out[:, width:].any()


@pytest.mark.parametrize(("bits", "group_size"), [(8, 64), (8, 128), (6, 32), (5, 32), (4, 32), (4, 64), (4, 128)])
@pytest.mark.parametrize(("num_rows", "width", "depth"), SIZES)
def test_integer_products_with_zero_points_and_reordered_columns(team, bits, group_size, num_rows, width, depth):
    rng = np.random.default_rng(depth)
    codes, groups = rng.integers(2**bits, size=(width, depth), dtype=np.uint8), np.arange(depth) // group_size
    scales = rng.uniform(0.01, 0.02, (width, groups[-1] + 1)).astype(np.float16)
    zeros = rng.integers(2**bits, size=scales.shape)
    weights = scales[:, groups].astype(np.float64) * (codes - zeros[:, groups])
    packed = with_zero_points(codes, scales, zeros, bits, group_size).pack()
    order = np.concatenate([rng.permutation(depth), np.arange(depth, packed.depth)]).astype(np.int32)
    x = on_the_byte_grid(rng, num_rows, depth)
    shuffled = x[:, order[:depth].argsort()]
    for matrix, inputs in ((packed, x), (Matrix(packed.panels, packed.format, group_size, order=order), shuffled)):
        np.testing.assert_allclose(product(team, matrix, inputs)[:, :width], x @ weights.T, atol=2e-6 * depth)


@pytest.mark.parametrize(("num_rows", "width", "depth"), SIZES)
def test_mxfp4_products_keep_the_exact_values(team, num_rows, width, depth):
    rng, depth = np.random.default_rng(depth), -(-depth // SPAN) * SPAN
    codes = rng.integers(16, size=(width, depth), dtype=np.uint8)
    exponents = rng.integers(-3, 1, (width, depth // SPAN)) + rng.integers(20, 200, (width, 1))
    weights = np.ldexp(codes.view(float4_e2m1fn).astype(np.float64), exponents.repeat(SPAN, axis=1) - 127)
    x, sizes = on_the_byte_grid(rng, num_rows, depth), np.abs(weights).max(axis=1)
    out = product(team, Blocks(MXFP4, codes, exponents.astype(np.uint8)).pack(), x)
    np.testing.assert_allclose(out[:, :width] / sizes, x @ weights.T / sizes, atol=1e-6 * depth)


@pytest.mark.parametrize(("code", "value"), [(7, 6), (15, -6)])
def test_the_largest_mxfp4_values_do_not_saturate(team, code, value):
    matrix = Blocks(MXFP4, np.full((16, 64), code, np.uint8), np.full((16, 2), 127, np.uint8)).pack()
    np.testing.assert_allclose(product(team, matrix, np.ones((5, 64))), 64 * value, rtol=0.01)


@pytest.mark.parametrize("group_size", [1, 16, 128])
@pytest.mark.parametrize(("num_rows", "width", "depth"), SIZES)
def test_fp8_products(team, group_size, num_rows, width, depth):
    rng, groups = np.random.default_rng(depth), np.arange(depth) // group_size
    codes, x = rng.integers(256, size=(width, depth), dtype=np.uint8), rng.normal(size=(num_rows, depth))
    codes[codes & 0x7F == 0x7F] = 1
    scales = rng.uniform(0.001, 0.002, (width, groups[-1] + 1)).astype(np.float32)
    weights = codes.view(float8_e4m3fn).astype(np.float64) * scales[:, groups]
    out = product(team, pack_fp8(codes, scales, group_size), x)
    np.testing.assert_allclose(out[:, :width], x @ weights.T, atol=1e-6 * depth)


@pytest.mark.parametrize(("num_rows", "width", "depth"), SIZES)
def test_products_with_a_table_for_each_output(team, num_rows, width, depth):
    rng = np.random.default_rng(depth)
    words, tables = rng.integers(2**32, size=(width, -(-depth // 8)), dtype=np.uint32), rng.normal(size=(width, 16))
    codes = (words[..., None] >> np.arange(0, 32, 4) & 15).reshape(width, -1)[:, :depth]
    x, weights = rng.normal(size=(num_rows, depth)), np.take_along_axis(tables, codes, axis=1)
    out = product(team, pack_tables(words, tables.astype(np.float32)), x)
    np.testing.assert_allclose(out[:, :width], x @ weights.T, atol=2e-6 * depth)


def test_every_fp8_code_is_read_exactly(team):
    codes = np.arange(256, dtype=np.uint8)[:, None]
    out = product(team, pack_fp8(codes, np.ones((256, 1), np.float32), 1), np.ones((1, 1)))
    np.testing.assert_array_equal(out[0], codes[:, 0].view(float8_e4m3fn).astype(np.float32))


@pytest.mark.parametrize("bits", [8, 6, 5, 4])
@pytest.mark.parametrize(("num_rows", "sign"), [(5, 1), (5, -1), (40, 1), (40, -1)])
def test_the_largest_codes_times_the_largest_activations_do_not_saturate(team, bits, num_rows, sign):
    top = 2**bits - 1
    matrix = with_zero_points(np.full((16, 128), top, np.uint8), np.ones((16, 1)), np.zeros((16, 1)), bits, 128).pack()
    np.testing.assert_allclose(product(team, matrix, np.full((num_rows, 128), sign)), sign * 128 * top, rtol=0.01)


@pytest.mark.parametrize("num_rows", [1, 3, 40])
def test_brisk_int8_is_close_and_does_not_saturate(team, num_rows):
    rng = np.random.default_rng(0)
    codes = np.vstack([np.full(128, 255), 255 * rng.integers(2, size=(7, 128)), rng.integers(256, size=(8, 128))])
    packed = with_zero_points(codes.astype(np.uint8), np.ones((16, 1)), np.zeros((16, 1)), 8, 128).pack()
    matrix = Matrix(packed.panels, BRISK_INT8, packed.group_size)
    # Of the last, seven in eight are rounded up by nearly a half.
    for x in (np.ones(128), -np.ones(128), np.resize([15.51] * 12 + [15.51, 15.43] * 2, 128)):
        np.testing.assert_allclose(product(team, matrix, np.tile(x, (num_rows, 1)))[-1], codes @ x, rtol=0.04)
    x = rng.normal(size=(num_rows, 128))
    assert np.abs((product(team, matrix, x) - x @ codes.T) / np.linalg.norm(codes, axis=1)).max() < 0.05


@pytest.mark.parametrize("bits", [6, 5, 4])
def test_below_8_bits_activations_keep_all_their_own(team, bits):
    rng = np.random.default_rng(0)
    codes, x = rng.integers(2**bits, size=(16, 64), dtype=np.uint8), rng.integers(100, 128, (3, 64))
    x[:, ::32] = 127
    matrix = with_zero_points(codes, np.ones((16, 1)), np.zeros((16, 1)), bits, 64).pack()
    np.testing.assert_allclose(product(team, matrix, x), x @ codes.T, rtol=1e-6)


@pytest.mark.parametrize(("bits", "most_error"), [(8, 0.012), (6, 0.02), (5, 0.04), (4, 0.074)])
@pytest.mark.parametrize("depth", [333, 512])
def test_rounding_errors_are_those_of_the_bits(team, bits, most_error, depth):
    rng = np.random.default_rng(0)
    weights, x = rng.normal(size=(70, depth)).astype(np.float32), rng.normal(size=(9, depth))
    weights *= np.logspace(-4, 2, 70, dtype=np.float32)[:, None]
    scale = np.linalg.norm(weights, axis=1)
    error = (product(team, pack_quantized(weights, bits), x)[:, :70] - x @ weights.T) / scale
    assert np.sqrt(np.mean(error**2)) < most_error


@pytest.mark.parametrize("bits", [6, 5, 4])
@pytest.mark.parametrize("depth", [333, 512])
def test_rows_that_share_unpacked_codes_get_the_bits_that_they_get_alone(team, bits, depth):
    rng = np.random.default_rng(0)
    blocks, x = quantize(rng.normal(size=(32, depth)), bits), on_the_byte_grid(rng, 150, depth)
    together = product(team, matrix := blocks.pack(), x)
    np.testing.assert_allclose(together, x @ blocks.widen()[:, :depth].astype(np.float64).T, atol=2e-4)
    np.testing.assert_array_equal(together, np.concatenate([product(team, matrix, row[None]) for row in x]))


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("depth", [64, 256])
def test_flat_groups_and_empty_rows_survive_rounding(team, bits, depth):
    weights = np.repeat(np.array([[0], [0.5], [-2]], np.float32), depth, axis=1)
    x = np.concatenate([np.zeros((1, depth)), np.ones((1, depth))])
    np.testing.assert_allclose(product(team, pack_quantized(weights, bits), x)[:, :3], x @ weights.T, rtol=0.015)


@pytest.mark.parametrize("flaw", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("depth", [64, 256])
def test_a_weight_that_is_not_finite_spoils_its_own_output_alone(team, flaw, depth):
    weights = np.random.default_rng(0).normal(size=(16, depth)).astype(np.float32)
    weights[3, 40] = flaw
    out = product(team, pack_quantized(weights, 4), np.ones((1, depth)))
    assert np.flatnonzero(~np.isfinite(out)).tolist() == [3]
