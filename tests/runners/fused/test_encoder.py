"""The encoder step against the same description worked out in float64, one input at a time."""

import math

import numpy as np
import pytest
from safetensors.numpy import save_file

from openllm.models import blocks
from openllm.models.description import (
    BOUNDS,
    Array,
    Attention,
    Block,
    Dense,
    DistanceBiases,
    Encoder,
    Layer,
    LayerNorm,
    Part,
    Product,
    Vector,
)
from openllm.models.rope import Rope
from openllm.runners.fused import encoder as encoder_module
from openllm.runners.fused.encoder import finish, load_encoder
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.naming import Naming
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError

WIDTH, INNER = 40, 72
LENGTHS = [1, 17, 48, 5, 300, 600, 33]
PATCHES = Product(12, (Part("patches", range(WIDTH)),))
GELU = blocks.activation("gelu")


def product(depth, is_clamped=False, **widths):
    return Product(depth, tuple(Part(name, range(size)) for name, size in widths.items()), is_clamped=is_clamped)


def layer_norm(name, has_bias=True):
    return LayerNorm(Vector(f"{name}.weight", WIDTH), Vector(f"{name}.bias", WIDTH) if has_bias else None)


def bert_layer(at):
    qkv = product(WIDTH, **{f"{at}q": WIDTH, f"{at}k": WIDTH, f"{at}v": WIDTH})
    biases = DistanceBiases(Array("distances", (4, 2)), (0, 0, 1, 2, 3, 3, 2))
    mixer = Attention(2, 2, 20, qkv, product(WIDTH, **{f"{at}o": WIDTH}), 0.2, None, distance_biases=biases)
    ups, down = product(WIDTH, **{f"{at}up": INNER}), product(INNER, **{f"{at}down": WIDTH})
    dense = Dense(ups, down, GELU._replace(is_gated=False))
    return Layer((Block(None, mixer, sum_norm=layer_norm(f"{at}a")), Block(None, dense, sum_norm=layer_norm(f"{at}b"))))


def gemma_layer(at, window):
    rope = Rope([1, 0.3, 0.1, 1, 0.3, 0.1], axes=(0, 0, 0, 1, 1, 1), num_sections=2)
    qkv, out = (
        product(WIDTH, True, **{f"{at}q": 48, f"{at}k": 24, f"{at}v": 24}),
        product(48, True, **{f"{at}o": WIDTH}),
    )
    norms = {"query_norm": Vector(f"{at}qn", 12), "key_norm": Vector(f"{at}kn", 12), "normalizes_values": True}
    mixer = Attention(4, 2, 12, qkv, out, 0.5, rope, window, score_cap=4.0, **norms)
    ups = product(WIDTH, **{f"{at}gate": INNER, f"{at}up": INNER})
    dense = Dense(ups, product(INNER, True, **{f"{at}down": WIDTH}), GELU)
    first = Block(Vector(f"{at}a", WIDTH), mixer, Vector(f"{at}b", WIDTH))
    return Layer((first, Block(layer_norm(f"{at}c", has_bias=False), dense)))


ENCODER = Encoder(
    hidden_size=WIDTH,
    epsilon=1e-5,
    layers=(bert_layer("x"), gemma_layer("y", 21), gemma_layer("z", None)),
    first_norm=layer_norm("first"),
    final_norm=Vector("last", WIDTH),
    others=(PATCHES,),
    naming=Naming(),
)


def random_tensors():
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in ENCODER.tensor_shapes():
        if not shape:
            tensors[name] = np.array(rng.uniform(1, 2) * (-1 if name.endswith("min") else 1))
        else:
            tensors[name] = rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.normal(1, 0.2, shape)
    tensors |= {f"{module}.bias": rng.normal(0, 0.3, shape[:1]) for module, shape in ENCODER.linear_shapes().items()}
    return {name: array.astype(np.float32) for name, array in tensors.items()}


TENSORS = random_tensors()


def normed(norm, x):
    if isinstance(norm, LayerNorm):
        return normed(norm.gain, x - x.mean(-1, keepdims=True)) + (TENSORS[norm.bias.tensor] if norm.bias else 0)
    return unit(x) * TENSORS[norm.tensor] if norm else x


def unit(x):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + ENCODER.epsilon)


def projected(product, x):
    for module, _ in product.parts:
        bounds = [TENSORS[f"{module}.{bound}"] for bound in BOUNDS] if product.is_clamped else [-np.inf, np.inf] * 2
        yield (x.clip(*bounds[:2]) @ TENSORS[f"{module}.weight"].T + TENSORS[f"{module}.bias"]).clip(*bounds[2:])


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def turned(rope, heads, positions):
    angles = (positions[:, rope.axes] * rope.frequencies).reshape(len(positions), rope.num_sections, -1)
    first, second = np.split(heads.reshape(*heads.shape[:2], rope.num_sections, -1), 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1).reshape(heads.shape)


def attended(mixer, x, positions):
    queries, keys, values = (
        each.reshape(len(x), -1, mixer.head_size).swapaxes(0, 1) for each in projected(mixer.qkv, x)
    )
    if mixer.rope:
        queries = turned(mixer.rope, normed(mixer.query_norm, queries), positions)
        keys, values = turned(mixer.rope, normed(mixer.key_norm, keys), positions), unit(values)
    scores = queries @ keys.repeat(mixer.group_size, 0).swapaxes(1, 2) * mixer.scale
    distances = np.arange(len(x)) - np.arange(len(x))[:, None]
    if biases := mixer.distance_biases:
        scores += TENSORS[biases.table.tensor].T[:, np.array(biases.buckets)[distances.clip(-3, 3) + 3]]
    if mixer.score_cap:
        scores = np.tanh(scores / mixer.score_cap) * mixer.score_cap
    weights = np.exp(scores) * (abs(distances) < (mixer.window or np.inf))
    mixed = weights / weights.sum(-1, keepdims=True) @ values.repeat(mixer.group_size, 0)
    return next(projected(mixer.out, mixed.swapaxes(0, 1).reshape(len(x), -1)))


def reference(x, positions):
    x = normed(ENCODER.first_norm, x.astype(np.float64))
    for block in ENCODER.find(Block):
        body, own = block.body, normed(block.norm, x)
        if isinstance(body, Attention):
            out = attended(body, own, positions)
        else:
            gate, *ups = projected(body.gate_up, own)
            out = next(projected(body.down, gelu(gate) * (ups[0] if ups else 1)))
        x = normed(block.sum_norm, x + normed(block.post_norm, out))
    return normed(ENCODER.final_norm, x)


def load(folder, tensors=TENSORS, **settings):
    as_convolution = {"patches.weight": tensors["patches.weight"].reshape(WIDTH, 3, 2, 2)}
    save_file(tensors | as_convolution, folder / "model.safetensors")
    files = ModelFiles(folder, folder / "derived")
    return load_encoder(ENCODER, lambda: FolderCheckpoint(folder), files, "test", EngineConfig(**settings))


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return load(tmp_path_factory.mktemp("encoder"), threads=2)


@pytest.fixture(scope="module")
def inputs():
    rng = np.random.default_rng(1)
    return [(rng.normal(size=(n, WIDTH)).astype(np.float32), rng.integers(0, 30, (n, 2))) for n in LENGTHS]


def packed(inputs):
    rows, positions = zip(*inputs, strict=True)
    return np.concatenate(rows), [len(each) for each in rows], np.concatenate(positions)


def test_packed_inputs_agree_with_the_reference(encoder, inputs):
    expected = np.concatenate([reference(*each) for each in inputs])
    np.testing.assert_allclose(encoder.encode(*packed(inputs)), expected, atol=5e-5)


def test_a_row_is_the_same_whatever_its_batch_pieces_and_threads(encoder, inputs, tmp_path, monkeypatch):
    together = encoder.encode(*packed(inputs))
    monkeypatch.setattr(encoder_module, "_PIECE_PRODUCTS", 1)
    other = load(tmp_path, threads=1)
    np.testing.assert_array_equal(np.concatenate([other.encode(*packed([each])) for each in inputs]), together)


def test_first_rows_alone_are_those_of_the_whole(encoder, inputs):
    firsts = finish(encoder.pieces(*packed(inputs), firsts_only=True))
    np.testing.assert_array_equal(firsts, encoder.encode(*packed(inputs))[np.cumsum(LENGTHS) - LENGTHS])


def test_runs_may_take_turns(encoder, inputs, monkeypatch):
    monkeypatch.setattr(encoder_module, "_PIECE_PRODUCTS", 1)
    runs = [encoder.pieces(*packed(inputs[:2])), encoder.pieces(*packed(inputs[2:4]))]
    for run in runs * 2:
        next(run)
        encoder.project(PATCHES, np.ones((3, 12)))
    np.testing.assert_array_equal(np.concatenate([*map(finish, runs)]), encoder.encode(*packed(inputs[:4])))


def test_a_nan_stays_within_its_input(encoder, inputs):
    expected, spoilt = encoder.encode(*packed(inputs[1:4])), (np.full((30, WIDTH), np.nan), np.zeros((30, 2)))
    beside = encoder.encode(*packed([spoilt, *inputs[1:4]]))
    assert np.isnan(beside[:30]).all()
    np.testing.assert_array_equal(beside[30:], expected)
    np.testing.assert_array_equal(encoder.encode(*packed(inputs[1:4])), expected)


def test_products_and_norms_outside_the_layers(encoder):
    x = np.random.default_rng(2).normal(0, 3, (700, 12))
    out = encoder.project(PATCHES, x, GELU._replace(is_gated=False))
    np.testing.assert_allclose(out, gelu(next(projected(PATCHES, x))), atol=5e-6)
    np.testing.assert_allclose(encoder.normalize(ENCODER.first_norm, out), normed(ENCODER.first_norm, out), atol=1e-5)


def test_int8_stays_close(encoder, inputs, tmp_path):
    whole, rounded = (each.encode(*packed(inputs)) for each in (encoder, load(tmp_path, quantize="int8")))
    assert 0 < np.linalg.norm(whole - rounded) / np.linalg.norm(whole) < 0.05


def test_a_tensor_of_another_shape_is_refused(tmp_path):
    with pytest.raises(ModelLoadError, match=r"distances has the shape \(3, 2\)"):
        load(tmp_path, TENSORS | {"distances": np.zeros((3, 2), np.float32)})
