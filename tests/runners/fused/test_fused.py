"""The fused runner against transformers in float32."""

import itertools
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from openllm.runners.fused import load_fused
from openllm.runners.step import Chunk, lone_chunk
from openllm.weights.adapters import read_adapter
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.support.backends import complete, open_backend
from tests.support.exactness import SCENARIOS, Harness, mixed_adapters, reference_logits, reference_model
from tests.support.families import MODELS, family_checkpoint
from tests.support.models import SMOLLM, checkpoint
from tests.support.tiny import tiny_adapter, tiny_checkpoint

SOME_HYBRIDS = ["qwen3_5", "qwen4_moe", "lfm3", "nemotron_h, latent experts"]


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
    whole, num_blocks = lone_chunk(runner.cache_needs, tokens, 0)
    other, num_more = lone_chunk(runner.cache_needs, company or [0], 0, first_block=num_blocks)
    runner.allocate(num_blocks + num_more)

    def piece(start, end):
        state, previous_ids = whole.state and whole.state.after(start), tokens[:start][-16:]
        chunk = whole._replace(token_ids=tokens[start:end], start=start, num_logits=end - start)
        return chunk._replace(state=state, previous_ids=previous_ids)

    pieces = itertools.starmap(piece, itertools.pairwise([0, *cuts, len(tokens)]))
    return np.concatenate([runner.run([other, each] if company else [each]).copy() for each in pieces])


@pytest.mark.parametrize("name", MODELS)
def test_tiny_checkpoints_match_transformers(name, tmp_path, load):
    path = family_checkpoint(tmp_path / "model", name)
    # On a delta net, the reference's own rounding puts it nearly 1e-5 from the same model in float64.
    tolerance = 2e-5 if name.startswith(("qwen3_5", "qwen4")) else 1e-5
    harness = Harness(load(path, kv_cache_dtype="float32"), path, tolerance=tolerance)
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


def test_no_ngram_reaches_back_past_the_end_of_a_text(tmp_path, load):
    path = family_checkpoint(tmp_path / "model", "qwen4_moe, multimodal")
    harness = Harness(load(path, dtype="float32"), path, tolerance=1e-5)
    sequence = harness.sequence(20, 3, prefix=[9, 7, 11, 12, 7, 7, 13, 2, 14, 15, 16, 17, 18, 19, 20, 7])
    for count in (5, 1, 11, 3):
        harness.step((sequence, count, count))
    harness.finish(sequence)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen4_moe", "granitemoehybrid"])
def test_a_hybrid_stays_exact_over_many_blocks(name, tmp_path, load):
    path = family_checkpoint(tmp_path / "model", name, max_position_embeddings=1024)
    harness = Harness(load(path, dtype="float32"), path, tolerance=2e-5)
    sequence = harness.sequence(800, 20)
    for count in (250, 30, 520):
        harness.step((sequence, count, count))
    harness.finish(sequence)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["llama", "granitemoe", "gpt_oss", "gemma4, small", "gemma4, experts", *SOME_HYBRIDS])
def test_logits_do_not_depend_on_chunks_company_or_threads(name, quantize, tmp_path, load):
    path = family_checkpoint(tmp_path / "model", name)
    tokens = np.random.default_rng(0).integers(259, size=600).tolist()
    whole = logits_of(load(path, quantize=quantize, threads=1), tokens)
    pieces = logits_of(load(path, quantize=quantize, threads=3), tokens, (1, 2, 5, 250, 259, 599), company=[7] * 20)
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(pieces, whole)


@pytest.mark.parametrize(
    "name", ["granitemoe", "mixtral", "gpt_oss", "gemma3", "gemma4, small", "gemma4, experts", *SOME_HYBRIDS]
)
def test_int8_stays_near_the_original(name, tmp_path, load):
    """A rounding may tip the choice of an expert, so the median counts."""
    path, tokens = family_checkpoint(tmp_path / "model", name), list(range(5, 65))
    original, rounded = (logits_of(load(path, quantize=quantize), tokens) for quantize in (None, "int8"))
    assert 0 < np.median(np.abs(rounded - original).max(axis=1) / np.ptp(original, axis=1)) < 0.04


def test_a_block_may_pass_between_tables_of_other_formats(tmp_path, load, caplog):
    """Half of a float32 may be a NaN in float16."""
    path = family_checkpoint(tmp_path / "model", "qwen2")
    tensors = load_file(path / "model.safetensors")
    tensors["model.layers.0.self_attn.k_proj.bias"] += 1000
    save_file(tensors, path / "model.safetensors")
    with caplog.at_level("INFO", "openllm"):
        runner = load(path)
    assert "1 of 2 layers need more than float16" in caplog.text
    runner.allocate(2)

    def logits(count, first, second):
        return runner.run(
            [Chunk(0, list(range(5, 5 + count)), 0, [first], count, count, more_blocks=[[second]])]
        ).copy()

    expected = logits(16, 0, 1)[:3]
    np.testing.assert_array_equal(logits(3, 1, 0), expected)


def test_experts_that_are_not_chosen_take_no_part(tmp_path, load):
    path = family_checkpoint(tmp_path / "model", "gpt_oss")
    tensors = load_file(path / "model.safetensors")
    tensors["model.layers.0.mlp.router.bias"][2] = -1e4
    save_file(tensors, path / "model.safetensors")
    expected = logits_of(load(path), list(range(5, 65)))
    shutil.rmtree(tmp_path / "cache")
    tensors["model.layers.0.mlp.experts.gate_up_proj"][2] = torch.nan
    save_file(tensors, path / "model.safetensors")
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(logits_of(load(path), list(range(5, 65))), expected)


def test_experts_need_not_all_fit_in_memory_if_the_chosen_ones_do(tmp_path, load, monkeypatch, caplog):
    path = tiny_checkpoint(tmp_path / "model", "mixtral", num_local_experts=16, dtype="bfloat16")
    size = (path / "model.safetensors").stat().st_size
    monkeypatch.setattr("openllm.machine.memory.memory_room", lambda: size // 2)
    load(path)
    assert "experts are read from disk" in caplog.text
    monkeypatch.setattr("openllm.machine.memory.memory_room", lambda: size // 16)
    with pytest.raises(ModelLoadError, match="GiB of memory"):
        load(path)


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


@pytest.mark.parametrize(
    "name",
    ["llama, odd sizes and biases", "phi3", "granite", "gemma4, small", "gemma4, experts", "qwen3_5", "qwen4", "lfm3"],
)
def test_loras_mixed_in_a_batch_match_peft(name, tmp_path, load):
    path = family_checkpoint(tmp_path / "model", name)
    adapters = {
        "all": tiny_adapter(tmp_path / "all", path),
        "wide": tiny_adapter(tmp_path / "wide", path, seed=1, r=35, use_rslora=True),
        "few": tiny_adapter(tmp_path / "few", path, seed=2, target_modules=["o_proj"], layers_to_transform=[1, 2]),
    }
    mixed_adapters(Harness(load(path, adapters, dtype="float32"), path, adapters=adapters, tolerance=1e-5))


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe", "gpt_oss", "gemma3, multimodal"])
def test_loras_on_attention_match_peft(name, tmp_path, load):
    path = family_checkpoint(tmp_path / "model", name)
    adapters = {"some": tiny_adapter(tmp_path / "some", path, target_modules=["q_proj", "v_proj", "o_proj"])}
    mixed_adapters(Harness(load(path, adapters, dtype="float32"), path, adapters=adapters, tolerance=1e-5))


def test_a_lora_that_was_trained_on_the_text_model_alone_fits_the_multimodal_one(tmp_path, load):
    path = family_checkpoint(tmp_path / "model", "gemma3, multimodal")
    adapters = {"text": tiny_adapter(tmp_path / "whole", path, target_modules=["q_proj", "v_proj", "o_proj"])}
    file = shutil.copytree(adapters["text"], tmp_path / "text") / "adapter_model.safetensors"
    tensors = {name: each for name, each in load_file(file).items() if "language_model" in name}
    renamed = {"base_model.model.model.layers." + name.partition(".layers.")[2]: tensors[name] for name in tensors}
    save_file(renamed, file)
    mixed_adapters(Harness(load(path, {"text": file.parent}, dtype="float32"), path, adapters=adapters, tolerance=1e-5))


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
        ({"model_type": "olmo2"}, "olmo2"),
        ({"hidden_act": "mish"}, "mish"),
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


def test_longrope_changes_its_frequencies_as_a_reply_crosses_the_original_length(tmp_path):
    path = family_checkpoint(tmp_path / "model", "phi3, longrope")
    reference, prompt = reference_model(path), list(range(5, 45))
    with closing(open_backend(path, tmp_path, runner="fused", kv_cache_dtype="float32", threads=1)) as backend:
        assert backend.context_length == 512
        (reply,) = complete(backend, prompt, max_new_tokens=20, ignore_eos=True)
    assert len(reply) == 20
    for count, token_id in enumerate(reply):
        assert token_id == reference_logits(reference, prompt + reply[:count], 0)[-1].argmax()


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


@pytest.mark.parametrize("field", ["num_hidden_layers", "num_local_experts"])
def test_a_config_that_asks_for_far_more_than_is_stored_is_left_to_no_other_runner(field, tmp_path, load):
    path = family_checkpoint(tmp_path / "model", "mixtral")
    edit_config(path, **{field: 500})
    with pytest.raises(ModelLoadError, match=r"do not match config\.json"):
        load(path)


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
