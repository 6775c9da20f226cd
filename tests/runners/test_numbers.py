"""Keys and values that float16 cannot hold, and weights that are not finite."""

import logging

import numpy as np
import pytest
import torch

from openllm.runners.choose import choose_runner
from openllm.runners.step import Chunk
from openllm.weights.adapters import read_adapter
from openllm_core.exceptions import GenerationError, OpenLLMException
from tests.support.backends import complete, open_backend
from tests.support.exactness import reference_logits, reference_model
from tests.support.models import SMOLLM, checkpoint
from tests.support.quantized import quantize_checkpoint, rewrite
from tests.support.tiny import tiny_adapter, tiny_checkpoint

TOKENS = list(range(100, 140))
LAYER_BYTES = 2 * 2 * 16 * 16 * 2
"""Of one block in float16: keys and values, KV heads, their size, tokens."""
FIRST, SECOND = "model.layers.0", "model.layers.1"
SLOW_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}


@pytest.fixture
def load(make_spec):
    def load(path, adapters=None, **settings):
        read = {name: read_adapter(name, folder) for name, folder in (adapters or {}).items()}
        runner = choose_runner(make_spec(path, **settings), read).runner
        runner.allocate(8)
        return runner

    return load


def logits_of(runner, tokens=TOKENS, start=0, adapter=None):
    return runner.run([Chunk(0, tokens, start, [2, 0, 1], len(tokens), start + len(tokens), adapter)]).copy()


def logprob_error(logits, path, adapter=None):
    expected = reference_logits(reference_model(path, adapter), TOKENS, len(TOKENS))
    return (torch.tensor(logits).log_softmax(-1) - torch.tensor(expected).log_softmax(-1)).abs().max()


def put(name, index, value):
    return lambda tensors: tensors[name].__setitem__(index, value)


def trade(factor, grown, shrunk):
    """Scale some tensors of the first layer up and others down, which leaves the model's function as it is."""

    def change(tensors):
        for names, scale in ((grown, factor), (shrunk, 1 / factor)):
            for name in tensors:
                if name.startswith(FIRST) and any(f".{part}" in name for part in names):
                    tensors[name] *= np.float32(scale)

    return change


def cancelled_value_bias(tensors):
    attention = f"{FIRST}.self_attn"
    tensors[f"{attention}.v_proj.bias"] += 1000
    tensors[f"{attention}.o_proj.bias"] -= 1000 * tensors[f"{attention}.o_proj.weight"].sum(1)


LARGE = {
    **{
        f"key bias {size:g} on channel {channel}": ("qwen2", put(f"{FIRST}.self_attn.k_proj.bias", channel, size))
        for size, channel in [(400, 7), (-5000, 31), (400, 0), (1500, 20)]
    },
    "query bias": ("qwen2", put(f"{FIRST}.self_attn.q_proj.bias", 39, 400)),
    "huge values": ("qwen2", trade(2**17, ["v_proj"], ["o_proj"])),
    "tiny values": ("qwen2", trade(2**22, ["o_proj"], ["v_proj"])),
    "huge keys": ("qwen2", trade(2**17, ["k_proj"], ["q_proj"])),
    "tiny keys": ("qwen2", trade(2**22, ["q_proj"], ["k_proj"])),
    "huge norm gains": ("mistral", trade(2**17, ["input_layernorm"], ["q_proj", "k_proj", "o_proj"])),
    "huge key norm": ("qwen3", trade(2**17, ["k_norm"], ["q_norm"])),
    "one key norm gain": ("qwen3", put(f"{FIRST}.self_attn.k_norm.weight", 7, 400)),
    "value bias": ("llama", cancelled_value_bias),
}


@pytest.mark.parametrize("name", LARGE)
def test_only_a_layer_that_needs_it_is_cached_in_float32(name, tmp_path, load):
    architecture, change = LARGE[name]
    path = tiny_checkpoint(tmp_path / "model", architecture, attention_bias=True, **SLOW_ROPE)
    rewrite(path, change)
    runner = load(path)
    assert logprob_error(logits_of(runner), path) < 0.02
    assert runner.block_bytes == 3 * LAYER_BYTES


@pytest.mark.parametrize("size", [0, 10, 20, 30, 40, 60, 100])
def test_key_biases_on_either_side_of_the_limit_are_exact_enough(size, tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", "qwen2", **SLOW_ROPE)
    for layer in (FIRST, SECOND):
        rewrite(path, put(f"{layer}.self_attn.k_proj.bias", [7, 23], size))
    runner = load(path)
    assert logprob_error(logits_of(runner), path) < 0.02
    assert size > 20 or runner.block_bytes == 2 * LAYER_BYTES


def test_smollm_keeps_16_bits(load):
    assert load(checkpoint(SMOLLM)).block_bytes == 30 * 2 * 3 * 64 * 16 * 2


def test_a_second_start_knows_the_formats_without_the_checkpoint(tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", "qwen2")
    rewrite(path, put(f"{SECOND}.self_attn.k_proj.bias", 7, 400))
    expected = logits_of(load(path))
    (path / "model.safetensors").unlink()
    runner = load(path)
    assert runner.block_bytes == 3 * LAYER_BYTES
    np.testing.assert_array_equal(logits_of(runner), expected)


def test_an_adapter_that_makes_values_large_counts(tmp_path, tiny, load):
    base = tiny("llama")
    mild = tiny_adapter(tmp_path / "mild", base)
    wild = tiny_adapter(tmp_path / "wild", base, target_modules=["v_proj"], layers_to_transform=[1], lora_alpha=2**24)
    assert load(base, {"mild": mild}).block_bytes == 2 * LAYER_BYTES
    runner = load(base, {"mild": mild, "wild": wild})
    assert runner.block_bytes == 3 * LAYER_BYTES
    assert logprob_error(logits_of(runner, adapter="wild"), base, wild) < 0.02


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_quantised_checkpoint_is_judged_by_the_weights_that_its_codes_stand_for(method, tmp_path, load):
    source = tiny_checkpoint(tmp_path / "model", "qwen2")
    rewrite(source, trade(2**13, ["v_proj"], []))
    path, _ = quantize_checkpoint(source, tmp_path, method)
    assert load(path).block_bytes == 3 * LAYER_BYTES


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_weights_too_small_for_float16_scales_stay_unquantised(runner, tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", "qwen2")
    rewrite(path, trade(2**22, ["post_attention_layernorm"], ["gate_proj", "up_proj"]))
    assert logprob_error(logits_of(load(path, runner=runner, quantize="int8")), path) < 0.3


@pytest.mark.parametrize("runner", ["fused", "paged"])
@pytest.mark.parametrize(
    "change", [trade(2**17, ["v_proj"], ["o_proj"]), put(f"{FIRST}.self_attn.k_proj.bias", 7, 1e5)]
)
def test_a_float16_cache_that_was_asked_for_and_overflows_is_an_error(change, runner, tmp_path, caplog):
    path = tiny_checkpoint(tmp_path / "model", "qwen2", **SLOW_ROPE)
    rewrite(path, change)
    with caplog.at_level(logging.WARNING):
        backend = open_backend(path, tmp_path, runner=runner, kv_cache_dtype="float16", threads=1)
    with pytest.raises(GenerationError, match="not finite"):
        complete(backend, TOKENS)
    backend.close()
    assert runner == "paged" or "need more than float16" in caplog.text


def failure_of(path, cache_dir, **settings):
    with pytest.raises(OpenLLMException, match=r"logits are (NaN|not finite)") as caught:
        backend = open_backend(path, cache_dir, threads=1, **settings)
        try:
            complete(backend, TOKENS)
        finally:
            backend.close()
    return caught.type, str(caught.value)


@pytest.mark.parametrize("runner", ["fused", "paged"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((f"{SECOND}.self_attn.{letter}_proj.weight", np.nan) for letter in "qkvo"),
        *((f"{SECOND}.mlp.{word}_proj.weight", np.nan) for word in ("gate", "down")),
        (f"{SECOND}.self_attn.k_proj.bias", np.nan),
        (f"{SECOND}.post_attention_layernorm.weight", np.nan),
        ("lm_head.weight", np.nan),
        (f"{FIRST}.self_attn.k_proj.weight", np.inf),
        (f"{FIRST}.mlp.up_proj.weight", -np.inf),
    ],
)
def test_one_weight_that_is_not_finite_is_the_same_error_quantised(name, value, runner, tmp_path):
    path = tiny_checkpoint(tmp_path / "model", "qwen2")
    rewrite(path, lambda tensors: tensors[name].put(21, value))
    failures = {failure_of(path, tmp_path, runner=runner, quantize=quantize) for quantize in (None, "int8", "int4")}
    assert len(failures) == 1


@pytest.mark.parametrize("runner", ["paged", "plain"])
def test_a_nan_that_attention_would_hide_in_a_short_prompt_is_refused_at_load(runner, tmp_path):
    path = tiny_checkpoint(tmp_path / "model", "qwen2")
    rewrite(path, lambda tensors: tensors[f"{SECOND}.self_attn.q_proj.weight"].put(21, np.nan))
    with pytest.raises(OpenLLMException, match="logits are NaN"):
        open_backend(path, tmp_path, runner=runner, threads=1)


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_a_nan_beside_gptq_weights_is_the_same_error(runner, tmp_path):
    source = tiny_checkpoint(tmp_path / "model", "qwen2")
    rewrite(source, put(f"{SECOND}.input_layernorm.weight", 3, np.nan))
    path, twin = quantize_checkpoint(source, tmp_path, "gptq")
    assert failure_of(path, tmp_path / "a", runner=runner) == failure_of(twin, tmp_path / "b", runner=runner)


@pytest.mark.parametrize(
    "settings", [{}, {"kv_cache_dtype": "float32"}, {"quantize": "int8"}, {"runner": "paged"}], ids=str
)
def test_a_nan_token_spoils_what_follows_it_and_nothing_else(settings, tmp_path, load):
    path = tiny_checkpoint(tmp_path / "model", "llama", hidden_size=72, head_dim=24)
    rewrite(path, put("model.embed_tokens.weight", 7, np.nan))
    runner = load(path, **settings)
    expected = logits_of(runner)
    spoilt = logits_of(runner, [*TOKENS[:20], 7, *TOKENS[21:]])
    assert np.isnan(spoilt[20:]).all()
    assert np.isnan(logits_of(runner, [9], start=40)).all()
    np.testing.assert_allclose(spoilt[:20], expected[:20], atol=1e-5)
    # Another request shares its first block, and takes over the others with what they hold.
    np.testing.assert_allclose(logits_of(runner, TOKENS[16:18], start=16), expected[16:18], atol=1e-5)


@pytest.mark.parametrize("fields", [{"temperature": 1, "top_k": 5}, {"num_beams": 2}], ids=str)
def test_one_nan_logit_is_an_error_however_tokens_are_chosen(fields, tmp_path):
    path = tiny_checkpoint(tmp_path / "model", "llama")
    rewrite(path, put("lm_head.weight", (200, 3), np.nan))
    backend = open_backend(path, tmp_path, threads=1)
    with pytest.raises(GenerationError, match="not finite"):
        complete(backend, TOKENS, **fields)
    backend.close()
