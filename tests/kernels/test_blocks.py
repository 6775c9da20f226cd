"""ggml's quantised types against the `gguf` package's dequantiser: their weights, their products and their rows."""

import attrs
import gguf
import numpy as np
import pytest

from openllm.kernels.blocks import Blocks
from openllm.kernels.formats import LAYOUTS
from openllm.kernels.products import matrix_record
from openllm.kernels.team import Team
from openllm.kernels.unpack import row_routine, widen_rows
from openllm.weights.ggml_types import BLOCKS, widen
from tests.kernels.test_products import on_the_byte_grid, product
from tests.support.ggml_blocks import TYPES, block_matrix, dequantize, random_blocks

each_type = pytest.mark.parametrize("name", TYPES)


@pytest.fixture(scope="module")
def team():
    return Team(3)


def packed(name, raw, order=None):
    (matrix,) = block_matrix(name, raw, order).slabs(range(len(raw)))
    return matrix


@each_type
def test_any_bytes_widen_to_the_reference_s_weights(name):
    type_id = TYPES[name]
    assert BLOCKS[type_id] == gguf.GGML_QUANT_SIZES[type_id]
    raw = np.random.default_rng(type_id).integers(256, size=(300, 3 * BLOCKS[type_id][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(widen(type_id, raw), dequantize(name, raw))


@each_type
def test_panels_take_no_more_room_than_the_blocks(name):
    raw = random_blocks(name, (32, 512))
    assert packed(name, raw).panels.nbytes <= raw.nbytes * (1.02 if name == "IQ4_XS" else 1)


@each_type
def test_products_use_the_exact_weights_and_do_not_depend_on_the_batch(team, name):
    rng, raw = np.random.default_rng(0), random_blocks(name, (37, 768))
    matrix, x = packed(name, raw), on_the_byte_grid(rng, 45, 768)
    together = product(team, matrix, x)
    np.testing.assert_allclose(together[:, :37], x @ dequantize(name, raw).astype(np.float64).T, atol=2e-4)
    assert not together[:, 37:].any()
    for count in (1, 2, 3, 5, 7, 9, 13):
        np.testing.assert_array_equal(product(team, matrix, x[-count:]), together[-count:])


@each_type
def test_the_extreme_codes_times_the_largest_activations_do_not_saturate(team, name):
    matrix = packed(name, random_blocks(name, (1, 256)))
    layout = LAYOUTS[matrix.format]
    values = np.array(layout.table or range(2**layout.bits))
    codes = np.array([values.argmin(), values.argmax()], np.uint8).repeat(256).reshape(2, -1)
    scales = np.ones((2, 256 // layout.group_size), np.float16)
    blocks = Blocks(
        matrix.format,
        codes,
        (128 * scales).astype(np.uint8) if layout.has_exponents else scales,
        0 * scales if layout.offset else None,
        np.full((2, 1, layout.num_steps), layout.step_zero + 1, np.uint8) if layout.step_bits else None,
    )
    x = np.vstack([np.ones(256), -np.ones(256), np.random.default_rng(0).choice([-1, 1], (9, 256))])
    expected = np.outer(x.sum(axis=1), np.array([values.min(), values.max()]) - layout.zero)
    np.testing.assert_allclose(product(team, blocks.pack(), x)[:, :2], expected, rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("name", ["Q8_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("flaw", [np.nan, np.inf])
def test_an_activation_that_is_not_finite_spoils_its_own_row_alone(team, name, flaw):
    x = np.ones((3, 256))
    x[1, 77] = flaw
    out = product(team, packed(name, random_blocks(name, (16, 256))), x)
    assert np.isfinite(out).sum(axis=1).tolist() == [16, 0, 16]


def test_reordered_columns(team):
    rng, raw = np.random.default_rng(0), random_blocks("Q4_K", (20, 256))
    order, x = rng.permutation(256).astype(np.int32), on_the_byte_grid(rng, 3, 256)
    (weights,) = block_matrix("Q4_K", raw, order).widened_slabs(range(20))
    np.testing.assert_array_equal(weights[:, order], dequantize("Q4_K", raw))
    matrix = packed("Q4_K", raw, order)
    expected = product(team, attrs.evolve(matrix, order=None), x)
    np.testing.assert_array_equal(product(team, matrix, x[:, order.argsort()]), expected)


@each_type
def test_rows_are_looked_up_exactly(name):
    raw, indices, out = random_blocks(name, (37, 512)), np.array([36, 0, 15, 16, 36]), np.empty((5, 512), np.float32)
    matrix = packed(name, raw)
    widen_rows(row_routine(matrix.format).address, matrix_record(matrix), indices, out)
    np.testing.assert_array_equal(out, dequantize(name, raw)[indices])
