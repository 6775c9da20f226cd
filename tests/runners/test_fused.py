"""The fused runner against transformers in float32."""

import itertools
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from openllm.runners.fused import load_fused
from openllm.runners.step import Chunk
from openllm.weights.adapters import read_adapter
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.support.exactness import SCENARIOS, Harness, mixed_adapters, reference_model
from tests.support.models import SMOLLM, checkpoint
from tests.support.tiny import tiny_adapter, tiny_checkpoint

ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 6}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
SHORT = {"original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1.5, 2, 3],
    "long_factor": [4.0] * 4,
    "partial_rotary_factor": 0.5,
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 8.0, **parameters}}


MODELS = {
    "llama": ("llama", {}),
    "llama, odd sizes and biases": ("llama", {**ODD, "attention_bias": True, "mlp_bias": True, "dtype": "bfloat16"}),
    "llama, tied, one KV head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "dtype": "float16"}),
    "llama, no shared heads": ("llama", {"num_key_value_heads": 4, "head_dim": 40}),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear rope": ("llama", rope("linear")),
    "dynamic rope": ("llama", rope("dynamic")),
    "yarn rope": ("qwen2", rope("yarn", **SHORT)),
    "yarn rope with mscale": ("llama", rope("yarn", mscale=3.0, mscale_all_dim=0.5, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {**SLIDING, "max_window_layers": 1, "dtype": "bfloat16"}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "smollm3": ("smollm3", {**SLIDING, "no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"sliding_window": 33, "intermediate_size": 77}),
    "phi3, longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 256}),
}


@pytest.fixture
def load(tmp_path):
    def load(path, adapters=None, **options):
        adapters = {name: read_adapter(name, folder) for name, folder in (adapters or {}).items()}
        return load_fused(ModelFiles(path, tmp_path / "cache"), EngineConfig(**options), adapters)

    return load


@pytest.fixture
def llama(tmp_path):
    return tiny_checkpoint(tmp_path / "llama", "llama")


def edit_config(path, **changes):
    config = path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


def logits_of(runner, tokens, cuts=(), company=()):
    """Every position's logits, with the tokens cut into chunks, and other tokens in the same steps."""
    runner.allocate(64)
    others = [Chunk(1, company, 0, [62, 63], 0, len(company))] if company else []
    edges = [0, *cuts, len(tokens)]
    chunks = [Chunk(0, tokens[a:b], a, range(62), b - a, len(tokens)) for a, b in itertools.pairwise(edges)]
    return np.concatenate([runner.run([*others, chunk]).copy() for chunk in chunks])


@pytest.mark.parametrize("name", MODELS)
def test_tiny_checkpoints_match_transformers(name, tmp_path, load):
    architecture, options = MODELS[name]
    path = tiny_checkpoint(tmp_path / "model", architecture, **options)
    harness = Harness(load(path, kv_cache_dtype="float32"), path, tolerance=1e-5)
    for scenario in SCENARIOS:
        scenario(harness)


@pytest.mark.parametrize(("kv_cache_dtype", "tolerance"), [("float32", 2e-5), ("auto", 5e-3)])
def test_smollm_matches_transformers(kv_cache_dtype, tolerance, load):
    harness = Harness(load(checkpoint(SMOLLM), kv_cache_dtype=kv_cache_dtype), checkpoint(SMOLLM), tolerance=tolerance)
    for scenario in SCENARIOS:
        scenario(harness)


@pytest.mark.parametrize("window", [None, 100, 300])
def test_contexts_of_several_stretches(window, tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", "mistral", sliding_window=window, max_position_embeddings=1024)
    harness = Harness(load(path, dtype="float32"), path, tolerance=2e-5)
    sequence = harness.sequence(800, 2)
    for count in (250, 30, 520):
        harness.step((sequence, count, count))
    harness.finish(sequence)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_logits_do_not_depend_on_chunks_company_or_threads(quantize, llama, load):
    tokens = np.random.default_rng(0).integers(259, size=300).tolist()
    whole = logits_of(load(llama, quantize=quantize, threads=1), tokens)
    pieces = logits_of(load(llama, quantize=quantize, threads=3), tokens, (1, 2, 5, 250, 259, 299), company=[7] * 20)
    np.testing.assert_array_equal(pieces, whole)


@pytest.mark.parametrize(("quantize", "most_divergence"), [("int8", 0.01), ("int4", 0.4)])
def test_quantised_smollm_stays_near_the_original(quantize, most_divergence, load):
    from tokenizers import Tokenizer

    path = checkpoint(SMOLLM)
    text = "The river rose all night, and by morning the village had moved its boats, its goats and its bread uphill. "
    tokens = (
        Tokenizer.from_file(str(path / "tokenizer.json")).encode(text + "Nobody was hurt, but the mill was lost.").ids
    )
    original, rounded = (
        torch.from_numpy(logits_of(load(path, quantize=q), tokens)).log_softmax(-1) for q in (None, quantize)
    )
    assert 0 < (original.exp() * (original - rounded)).sum(-1).mean() < most_divergence


@pytest.mark.parametrize(("architecture", "options"), [("llama", ODD), ("phi3", {"intermediate_size": 77})])
def test_loras_mixed_in_a_batch_match_peft(architecture, options, tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", architecture, **options)
    adapters = {
        "all": tiny_adapter(tmp_path / "all", path),
        "wide": tiny_adapter(tmp_path / "wide", path, seed=1, r=35, use_rslora=True),
        "few": tiny_adapter(tmp_path / "few", path, seed=2, target_modules=["o_proj"], layers_to_transform=[1]),
    }
    mixed_adapters(Harness(load(path, adapters, dtype="float32"), path, adapters=adapters, tolerance=1e-5))


def test_loras_apply_over_quantised_weights(llama, tmp_path, load):
    adapters = {name: tiny_adapter(tmp_path / name, llama, seed=seed) for seed, name in enumerate("ab")}
    mixed_adapters(Harness(load(llama, adapters, quantize="int8"), llama, adapters=adapters, tolerance=0.05))


@pytest.mark.parametrize("form", ["shards", "pickle"])
def test_other_serialisations_give_the_same_logits(form, tmp_path, load):
    path, other = tiny_checkpoint(tmp_path / "model", "llama", dtype="bfloat16"), tmp_path / "other"
    expected = logits_of(load(path), [5, 6, 7])
    shutil.rmtree(tmp_path / "cache")
    reference_model(path).bfloat16().save_pretrained(other, max_shard_size="40KB")
    assert len(list(other.glob("*.safetensors"))) > 1
    if form == "pickle":
        for file in other.glob("model*"):
            file.unlink()
        torch.save(load_file(path / "model.safetensors"), other / "pytorch_model.bin")
    np.testing.assert_array_equal(logits_of(load(other), [5, 6, 7]), expected)


def test_a_16_bit_dtype_rounds_float32_weights(llama, load):
    rounded = reference_model(llama)
    for weight in rounded.parameters():
        weight.data = weight.data.bfloat16().float()
    runner = load(llama, dtype="bfloat16", kv_cache_dtype="float32")
    SCENARIOS[0](Harness(runner, llama, tolerance=1e-5, references={None: rounded}))


def test_a_second_load_needs_only_the_packed_file(llama, load):
    expected = logits_of(load(llama, quantize="int8"), [5, 6, 7])
    (llama / "model.safetensors").unlink()
    np.testing.assert_array_equal(logits_of(load(llama, quantize="int8"), [5, 6, 7]), expected)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model_type": "gemma2"}, "gemma2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "by layer type"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_what_is_not_understood_is_left_to_another_runner(changes, reason, llama, load, tmp_path):
    edit_config(llama, **changes)
    with pytest.raises(UnsupportedError, match=reason):
        load(llama)
    assert not list(tmp_path.glob("cache/*.pa*"))


def test_longrope_is_served_only_as_far_as_its_frequencies_hold(tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", "phi3", **MODELS["phi3, longrope"][1])
    assert load(path).context_length == 256
    with pytest.raises(UnsupportedError, match="past 256 tokens"):
        load(path, max_model_len=257)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 128}, r"gate_proj.weight has the shape \(96, 64\)"),
        ({"num_hidden_layers": 3}, "layers.2.* is missing"),
        ({"intermediate_size": 10**11}, "GiB of memory.*--quantize int4"),
    ],
)
def test_a_model_that_cannot_load_says_why(changes, message, llama, load):
    edit_config(llama, **changes)
    with pytest.raises(ModelLoadError, match=message):
        load(llama)


def test_a_damaged_packed_file_is_made_again_and_damaged_weights_are_named(llama, load, tmp_path):
    expected = logits_of(load(llama), [5, 6, 7])
    (packed,) = tmp_path.glob("cache/*.packed")
    half = packed.read_bytes()[:5000]
    packed.unlink()  # It is still mapped.
    packed.write_bytes(half)
    np.testing.assert_array_equal(logits_of(load(llama), [5, 6, 7]), expected)
    packed.unlink()
    (llama / "model.safetensors").write_bytes(half)
    with pytest.raises(ModelLoadError, match=r"model\.safetensors is damaged"):
        load(llama)
