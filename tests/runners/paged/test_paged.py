"""The paged runner against transformers in float32."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm.runners.layout import Layout
from openllm.runners.paged.groups import groups_of
from openllm.runners.paged.runner import load_paged
from openllm.runners.pytorch.model import load_transformers_model
from openllm.runners.step import BLOCK_SIZE, Chunk
from openllm_core.exceptions import UnsupportedError, ValidationError
from tests.support.exactness import SCENARIOS, Harness, alone, batched, reference_logits, reference_model
from tests.support.models import DISTILGPT2, PYTHIA, SMOLLM, checkpoint

SLIDING_THEN_FULL = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "opt": {},
    "gemma2": {**SLIDING_THEN_FULL, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    "gemma3_text": {**SLIDING_THEN_FULL, "query_pre_attn_scalar": 7},
    "gpt_oss": {**SLIDING_THEN_FULL, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},  # Sinks.
    "falcon": {},
    "mixtral": {},
    "mistral": {"sliding_window": 10},
    # Its attention layers are not told of the window. Only its mask has it.
    "qwen2_moe": {**SLIDING_THEN_FULL, "use_sliding_window": True, "shared_expert_intermediate_size": 32},
    "llama4_text": {"attention_chunk_size": 12, "intermediate_size_mlp": 96},
    "llama": {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}},
    "phi": {},
    "stablelm": {},
    "gpt_bigcode": {},
    "starcoder2": {"sliding_window": 10},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tiny_checkpoints_match_transformers(architecture, tiny, make_runner):
    path = tiny(architecture, **ARCHITECTURES[architecture])
    harness = Harness(make_runner(load_paged, path), path)
    for scenario in SCENARIOS:
        scenario(harness)


# Pythia is ill-conditioned: float32 rounding alone moves its logits, between transformers' own eager and SDPA too.
@pytest.mark.parametrize(("model_id", "tolerance"), [(SMOLLM, 1e-4), (DISTILGPT2, 1e-4), (PYTHIA, 1e-3)])
def test_real_checkpoints_match_transformers(model_id, tolerance, make_runner):
    path = checkpoint(model_id)
    harness = Harness(make_runner(load_paged, path), path, tolerance=tolerance)
    for scenario in SCENARIOS:
        scenario(harness)


def test_the_harness_notices_a_window_that_is_off_by_one(tiny, make_runner):
    runner = make_runner(load_paged, tiny("mistral", sliding_window=10))
    with pytest.raises(AssertionError, match="position 10 "):
        alone(Harness(runner, tiny("mistral", sliding_window=11)))


def test_unwritten_slots_are_never_read(tiny, make_runner, monkeypatch):
    runner = make_runner(load_paged, tiny("llama"))
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *shape, **kw: like.new_full(shape, torch.nan, **kw))
    batched(Harness(runner, tiny("llama")))


@pytest.mark.parametrize(
    ("engine", "itemsize", "tolerance"),
    [({}, 4, 1e-4), ({"kv_cache_dtype": "float16"}, 2, 2e-3), ({"dtype": "bfloat16"}, 2, 3e-2)],
)
def test_the_cache_has_the_type_asked_for(engine, itemsize, tolerance, tiny, make_runner):
    path = tiny("llama", dtype="bfloat16")
    runner = make_runner(load_paged, path, **engine)
    assert runner.block_bytes == 2 * 2 * BLOCK_SIZE * 2 * 16 * itemsize
    batched(Harness(runner, path, tolerance=tolerance))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("architecture", "config", "reason"),
    [
        ("bart", {}, "encoder-decoder"),
        ("bloom", {}, "position_ids"),
        ("falcon", {"alibi": True}, "packed batch"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
    ],
)
def test_what_cannot_be_paged_is_refused_with_the_reason(architecture, config, reason, dtype, tiny, make_runner):
    with pytest.raises(UnsupportedError, match=reason):
        make_runner(load_paged, tiny(architecture, **config), dtype=dtype)


def test_the_trial_catches_a_model_that_mixes_tokens_outside_attention(tiny, make_spec):
    spec = make_spec(tiny("llama"))
    model = load_transformers_model(spec)
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    with pytest.raises(UnsupportedError, match="differ from those of a request alone"):
        load_paged(model, spec, {})


def test_the_model_stays_an_ordinary_one_and_its_weights_are_not_copied(tiny, make_spec):
    spec = make_spec(tiny("llama"))
    model = load_transformers_model(spec)
    harness = Harness(load_paged(model, spec, {}), tiny("llama"), references={None: model})
    expected = reference_logits(reference_model(tiny("llama")), [5, 6, 7], 3)
    np.testing.assert_allclose(reference_logits(model, [5, 6, 7], 3), expected, atol=1e-5)
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    alone(harness)


def test_the_context_is_capped_where_dynamic_rope_would_begin_to_leak(tiny, make_runner):
    path = tiny("llama", **ARCHITECTURES["llama"])
    assert make_runner(load_paged, path).context_length == 512
    assert make_runner(load_paged, path, max_model_len=100).context_length == 100
    with pytest.raises(ValidationError, match="513 is more than the model's 512"):
        make_runner(load_paged, path, max_model_len=513)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    spans=st.lists(st.tuples(st.integers(0, 400), st.sampled_from([1, 1, 1, 3, 128, 300])), min_size=1, max_size=12),
    window=st.sampled_from([None, 1, 50]),
)
def test_every_query_is_in_one_group_with_all_its_keys_and_no_stranger(spans, window):
    chunks = [
        Chunk(index, [index] * length, start, range(100 * index, 100 * index + 50), 0, 0, [None, "a", "b"][index % 3])
        for index, (start, length) in enumerate(spans)
    ]
    layout, seen = Layout(chunks), []
    for group in groups_of(layout, window, max_keys=1000):
        for rows, queries, keys, slots in zip(*group, strict=True):
            owner = layout.token_ids[rows[0]]
            seen += rows.tolist()
            assert np.array_equal(np.take(layout.positions, rows), queries)
            assert keys[0] <= (max(0, queries[0] - window + 1) if window else 0)
            assert keys[-1] >= queries[-1]
            assert np.array_equal(slots, 100 * owner * BLOCK_SIZE + keys.clip(max=queries[-1]))
    assert sorted(seen) == list(range(len(layout.token_ids)))
    for name, rows in layout.adapter_rows.items():
        assert layout.token_ids[rows] == [
            token for chunk in chunks if chunk.adapter == name for token in chunk.token_ids
        ]


def test_decode_steps_of_similar_lengths_attend_in_one_call():
    chunks = [Chunk(index, [1], 100 + index, range(10), 1, 1) for index in range(16)]
    assert len(list(groups_of(Layout(chunks), None, max_keys=4096))) == 1
