"""Row operations and attention against NumPy."""

import numpy as np
import pytest

from openllm.kernels.feed_forward.dense import ACTIVATION, gate_row
from openllm.kernels.jit import entry_point, kernel
from openllm.kernels.memory import FLOAT16, FLOAT32, load, store
from openllm.kernels.mixers.attention import Pages, Queries, attend, page_bytes, scratch_size, write_token
from openllm.kernels.pointers import pointer
from openllm.kernels.products import SPARE_ROWS
from openllm.kernels.rows import exp, rms_norm, rotate
from openllm.kernels.select import log_sum_exp, top_indices


def floats(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@kernel
def at(array):
    return pointer(array, np.float32)


@entry_point
def row_operations(x, y, size, activation, out):
    rms_norm(at(x), at(y), size, 1e-5, at(out[0]))
    gate_row(activation[0], at(x), at(y), len(x), at(out[1]))
    for i in range(0, len(x), 16):
        store(at(out[2]) + i, exp(load(at(x) + i)))
    rotate(at(out[3]), at(x), at(y), size // 2)


@pytest.mark.parametrize("size", [2, 15, 16, 50, 576])
def test_row_operations(size):
    x, y, out = 20 * floats(0, 576), floats(1, 576), floats(2, 4, 576)
    half, before = size // 2, out.copy()
    row_operations(x, y, size, np.array([(1, 0, np.inf, 0, False, False, True)], ACTIVATION), out)
    np.testing.assert_allclose(out[0, :size], (x * y)[:size] / np.sqrt(np.mean(x[:size] ** 2) + 1e-5), rtol=1e-6)
    np.testing.assert_array_equal(out[0, size:], before[0, size:])
    np.testing.assert_allclose(out[1], x * y / (1 + np.exp(-x.astype(np.float64))), rtol=1e-6)
    np.testing.assert_allclose(out[2], np.exp(x.astype(np.float64)), rtol=4e-7)
    turned = (before[3, :half] + 1j * before[3, half : 2 * half]) * (x[:half] + 1j * y[:half])
    np.testing.assert_allclose(out[3, : 2 * half], np.concatenate([turned.real, turned.imag]), rtol=1e-4)


@entry_point
def cache_and_attend(cache, format, blocks, keys, values, queries, window, sinks, zeros, scratch, out):
    num_tokens, group_size, size = out.shape
    pages = Pages(pointer(cache, np.uint8), cache.shape[1], cache.shape[1], size, format, pointer(blocks, np.int64))
    for position in range(len(keys)):
        write_token(pages, position, at(keys[position]), at(values[position]), at(scratch))
    first, masks, none = len(keys) - num_tokens, pointer(0, np.uint16), pointer(zeros, np.int64)
    asking = Queries(at(queries), num_tokens, group_size, first, window, 0.0, at(sinks), masks, 0, none, none)
    if format == FLOAT32:
        attend(asking, pages, FLOAT32, at(scratch), at(out), group_size * size)
    else:
        attend(asking, pages, FLOAT16, at(scratch), at(out), group_size * size)


@pytest.mark.parametrize(("format", "dtype"), [(FLOAT32, np.float32), (FLOAT16, np.float16)])
@pytest.mark.parametrize(
    ("length", "num_tokens", "group_size", "size", "window"),
    [
        (1, 1, 1, 2, 9),
        (17, 17, 1, 64, 99),
        (257, 1, 3, 64, 999),
        (530, 7, 5, 22, 270),
        (770, 9, 4, 80, 3),
        (40, 1, 71, 16, 99),
    ],
)
def test_attention(format, dtype, length, num_tokens, group_size, size, window):
    keys, values, queries = (
        floats(0, length, size + 16),
        floats(1, length, size + 16),
        floats(2, num_tokens + SPARE_ROWS, group_size, size),
    )
    cache, blocks = np.zeros((60, page_bytes(size, format)), np.uint8), np.random.default_rng(3).permutation(60)
    out, scratch = (
        np.empty((num_tokens, group_size, size), np.float32),
        np.empty(scratch_size(size, group_size), np.float32),
    )
    sinks, zeros = np.full(group_size, -np.inf, np.float32), np.zeros(num_tokens, np.int64)
    # An earlier owner of the blocks left what no product may pick up.
    stale = np.resize(np.array([np.nan, np.inf], np.float32), (900, size + 16))
    cache_and_attend(cache, format, blocks, stale, stale, queries, window, sinks, zeros, scratch, out)
    cache_and_attend(cache, format, blocks, keys, values, queries, window, sinks, zeros, scratch, out)

    age = np.arange(length - num_tokens, length)[:, None, None] - np.arange(length)
    scores = queries[:num_tokens] @ keys[:, :size].astype(dtype).astype(np.float64).T
    weights = np.exp(np.where((age >= 0) & (age < window), scores, -np.inf))
    np.testing.assert_allclose(
        out, weights / weights.sum(-1, keepdims=True) @ values[:, :size].astype(dtype), atol=3e-5
    )


@pytest.mark.parametrize("size", [1, 5, 64, 1000, 50257])
@pytest.mark.parametrize("kind", ["spread", "ties", "masked"])
def test_selection(size, kind):
    logits = 4 * floats(size, size)
    if kind == "ties":
        logits = logits.round()
    if kind == "masked":
        logits[:-2] = -np.inf
    for k in (1, 3, 40, 2000):
        np.testing.assert_array_equal(top_indices(logits, k), np.argsort(-logits, kind="stable")[:k])
    assert log_sum_exp(logits) == pytest.approx(np.logaddexp.reduce(logits.astype(np.float64)), abs=1e-6)
