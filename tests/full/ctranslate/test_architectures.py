"""CTranslate2's converter drops what it does not know, so we take only what is shown here to match transformers."""

import random

import numpy as np
import pytest

from openllm.backends.ctranslate.architectures import ARCHITECTURES
from openllm.backends.ctranslate.backend import CTranslateBackend
from openllm.backends.preflight import preflight
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError
from tests.support.backends import generate, outputs_of, request
from tests.support.exactness import reference_logits, reference_model

PROMPT = random.Random(0).choices(range(4, 259), k=40)
NEEDS = {
    "bart": {"normalize_before": False},
    "pegasus": {"normalize_before": True, "normalize_embedding": False},
    "opt": {"vocab_size": 264},
    "codegen": {"rotary_dim": 8},
    "gptj": {"rotary_dim": 8},
}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
LONG = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 100}
VARIANTS = [
    ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    ("gemma2", {"sliding_window": 8}),
    ("gemma3_text", {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("falcon", {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    ("t5", {"relative_attention_max_distance": 20}),
]
REFUSED = [
    ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ("llama", {"attention_bias": True}),
    ("llama", {"head_dim": 32}),
    ("llama", {"hidden_act": "gelu"}),
    ("llama", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0}}),
    ("mistral", {"sliding_window": 8}),
    ("gemma", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    ("phi3", {"sliding_window": 8}),
    ("phi3", {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **LONG}}),
    ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 0}),
]


def error_of(folder):
    """The largest error of a log-probability over a few steps."""
    spec = ModelSpec(files=ModelFiles(folder, folder / "derived"), engine=EngineConfig(threads=1))
    backend = CTranslateBackend(spec)
    (events,) = generate(backend, request(PROMPT, max_new_tokens=4, logprobs=100))
    backend.close()
    (output,) = outputs_of(events)
    logits = reference_logits(reference_model(folder), PROMPT + output[:-1], len(PROMPT))[-4:]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    rows = zip(events, expected, strict=True)
    return max(abs(value - row[token]) for event, row in rows for token, value in event.logprobs[0].items())


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_matches_transformers(tiny, name):
    assert error_of(tiny(name, **NEEDS.get(name, {}))) < 1e-3


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_a_variant_matches_transformers(tiny, name, options):
    folder = tiny(name, **NEEDS.get(name, {}) | options)
    preflight("ctranslate", EngineConfig(), folder)
    assert error_of(folder) < 1e-3


@pytest.mark.parametrize(("name", "options"), REFUSED, ids=str)
def test_a_variant_that_it_would_get_wrong_is_refused(tiny, name, options):
    with pytest.raises(UnsupportedError, match="--backend pt"):
        preflight("ctranslate", EngineConfig(), tiny(name, **options))
