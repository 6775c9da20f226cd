"""The plain runner against transformers in float32."""

import numpy as np
import pytest
import torch
import transformers

from openllm.runners.paged.runner import load_paged
from openllm.runners.plain.runner import load_plain
from openllm.runners.pytorch.model import load_transformers_model
from openllm.runners.step import Chunk
from openllm_core.exceptions import UnsupportedError
from tests.support.exactness import SCENARIOS, Harness, alone, chunked, reference_logits, stepping_back
from tests.support.models import DISTILGPT2, FLAN_T5, checkpoint

ARCHITECTURES = {
    "mpt": {},
    "bloom": {},
    "falcon": {"alibi": True},
    "bart": {},
    "mamba": {},
    "rwkv": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mistral": {"sliding_window": 10},
    "gemma2": {"sliding_window": 10, "attn_logit_softcapping": 1.5},
}
LONGROPE = {
    "original_max_position_embeddings": 31,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
    },
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_tiny_checkpoints_match_transformers(architecture, tiny, make_runner, caplog):
    path = tiny(architecture, **ARCHITECTURES[architecture])
    harness = Harness(make_runner(load_plain, path), path)
    for scenario in SCENARIOS:
        scenario(harness)
    assert "computed from the start" not in caplog.text


@pytest.mark.parametrize(("model_id", "scenarios"), [(FLAN_T5, SCENARIOS), (DISTILGPT2, [stepping_back])])
def test_real_checkpoints_match_transformers(model_id, scenarios, make_runner):
    harness = Harness(make_runner(load_plain, checkpoint(model_id)), checkpoint(model_id))
    for scenario in scenarios:
        scenario(harness)


@pytest.mark.parametrize("forced_bos", [None, 7])
def test_greedy_seq2seq_tokens_are_those_of_generate(forced_bos, tiny, make_spec):
    spec = make_spec(tiny("bart"))
    model = load_transformers_model(spec)
    model.generation_config.update(forced_bos_token_id=forced_bos, forced_eos_token_id=None, eos_token_id=None)
    runner, tokens = load_plain(model, spec, {}), [11, 12, 13, 14]
    expected = model.generate(
        torch.tensor([tokens]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    start = 0
    for row in expected.logits[forced_bos is not None :]:
        logits = runner.run([Chunk(0, tokens[start:], start, [], 1, 4)])
        np.testing.assert_allclose(logits, row, atol=1e-4)
        start = len(tokens)
        tokens.append(int(logits.argmax()))
    assert tokens[4:] == expected.sequences[0, 4 - len(tokens) :].tolist()


def test_an_encoder_has_no_prompt_logits(tiny, make_runner):
    with pytest.raises(UnsupportedError, match="no logits for its prompt"):
        make_runner(load_plain, tiny("bart")).run([Chunk(0, [5, 6, 7], 0, [], 2, 3)])


def test_a_step_back_cuts_the_cache_and_computes_only_new_tokens(tiny, make_spec):
    spec = make_spec(tiny("bloom"))
    model = load_transformers_model(spec)
    runner, lengths = load_plain(model, spec, {}), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    runner.run([Chunk(0, [5] * 20, 0, [], 1, 16)])
    runner.run([Chunk(0, [6, 7], 17, [], 1, 16)])
    assert lengths == [20, 2]


class PrefixHarness(Harness):
    """With LongRoPE a row depends on the length of the pass, so the reference is a pass that ends at it."""

    def expected(self, sequence, position):
        return reference_logits(self.reference(), sequence.tokens[: position + 1], 0)[-1]


def test_longrope_is_right_on_both_sides_of_its_switch(tiny, make_runner):
    path = tiny("phi3", **LONGROPE)
    harness = PrefixHarness(make_runner(load_plain, path), path)
    for scenario in (alone, chunked, stepping_back):
        scenario(harness)


def test_longrope_is_paged_only_below_its_switch(tiny, make_runner):
    path = tiny("phi3", **LONGROPE)
    with pytest.raises(UnsupportedError, match="--max-model-len 31"):
        make_runner(load_paged, path)
    harness = Harness(make_runner(load_paged, path, max_model_len=31), path)
    harness.step((harness.sequence(31, 0), 31, 31))


def test_a_model_whose_cache_is_wrong_is_recomputed(tiny, make_spec, monkeypatch, caplog):
    spec = make_spec(tiny("llama"))
    harness_path, model = tiny("llama"), load_transformers_model(spec)
    update = transformers.DynamicLayer.update

    def forgetful(layer, *args, **kwargs):
        keys, values = update(layer, *args, **kwargs)
        layer.values = torch.zeros_like(values)
        return keys, values

    monkeypatch.setattr(transformers.DynamicLayer, "update", forgetful)
    chunked(Harness(load_plain(model, spec, {}), harness_path))
    assert "computed from the start" in caplog.text


def test_a_model_without_absolute_positions_takes_any_length(tiny, make_runner):
    assert make_runner(load_plain, tiny("bloom")).context_length == 2048
    assert make_runner(load_plain, tiny("bloom"), max_model_len=9000).context_length == 9000


def test_a_cache_type_that_it_cannot_honour_is_refused(tiny, make_runner):
    with pytest.raises(UnsupportedError, match="--kv-cache-dtype"):
        make_runner(load_plain, tiny("bloom"), kv_cache_dtype="float16")
