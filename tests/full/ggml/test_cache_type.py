"""llama.cpp's cache is float32 for a model whose keys or values need it."""

import numpy as np
import pytest
import torch

from openllm.backends.ggml.cache_type import with_cache_type
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.runners.test_numbers import FIRST, SLOW_ROPE, TOKENS, put, trade
from tests.support.backends import generate, open_backend, request
from tests.support.exactness import reference_logits, reference_model
from tests.support.gguf_files import VOCAB_SIZE, write_gguf
from tests.support.models import SMOLLM, checkpoint
from tests.support.quantized import rewrite
from tests.support.tiny import tiny_checkpoint

CHANGES = {
    "key bias 400": put(f"{FIRST}.self_attn.k_proj.bias", 7, 400),
    "key bias 5000": put(f"{FIRST}.self_attn.k_proj.bias", 7, 5000),
    "huge values": trade(2**17, ["v_proj"], ["o_proj"]),
}


def type_for(file, cache_dir):
    return with_cache_type(EngineConfig(), ModelFiles(file, cache_dir)).kv_cache_dtype


@pytest.mark.parametrize("name", CHANGES)
def test_large_keys_and_values_give_transformers_logprobs(name, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "qwen2", vocab_size=VOCAB_SIZE, **SLOW_ROPE)
    assert type_for(write_gguf(folder, tmp_path / "ordinary.gguf"), tmp_path / "ordinary") == "auto"
    rewrite(folder, CHANGES[name])
    backend = open_backend(write_gguf(folder, tmp_path / "large.gguf"), tmp_path / "cache", name="ggml", threads=1)
    (events,) = generate(backend, request(TOKENS, prompt_logprobs=0, max_new_tokens=1))
    backend.close()
    expected = torch.tensor(reference_logits(reference_model(folder), TOKENS, len(TOKENS))).log_softmax(-1)
    actual = [row[token] for row, token in zip(events[0].prompt_logprobs[1:], TOKENS[1:], strict=True)]
    np.testing.assert_allclose(actual, expected[range(len(actual)), TOKENS[1:]], atol=0.02)


def test_smollm_keeps_float16(tmp_path, caplog):
    file = write_gguf(checkpoint(SMOLLM), tmp_path / "model.gguf", dtype="float16")
    assert type_for(file, tmp_path / "cache") == "auto"
    assert "Cannot tell" not in caplog.text
