"""A real mixture of experts on the fused runner."""

import numpy as np
import openai
import pytest

from openllm import store
from openllm.runners.fused import load_fused
from openllm.runners.step import Chunk
from openllm.text.tokenizers.light import load_light_tokenizer
from openllm_core.engine_config import EngineConfig
from tests.support.exactness import reference_logits, reference_model
from tests.support.models import GRANITE, checkpoint
from tests.support.server import ServerProcess
from tests.text.tokenizers.test_tokenizers import assert_same_as_transformers

PROMPT = "The lighthouse keeper climbed 112 steps each night, and wrote the weather in a book."


def test_the_tokenizer_and_the_template_are_those_of_transformers():
    assert_same_as_transformers(checkpoint(GRANITE))


def test_the_logits_are_those_of_transformers():
    files = store.resolve(str(checkpoint(GRANITE))).files
    tokens = load_light_tokenizer(files.path).encode(PROMPT, add_special_tokens=True)
    expected = reference_logits(reference_model(files.path), tokens, len(tokens))
    runner = load_fused(files, EngineConfig(kv_cache_dtype="float32"), {})
    runner.allocate(4)
    last = len(tokens) - 1
    chunks = Chunk(0, tokens[:last], 0, range(4), last, last), Chunk(0, tokens[last:], last, range(4), 1, last)
    found = np.concatenate([runner.run([chunk]).copy() for chunk in chunks])
    assert (np.abs(found - expected).max(axis=1) / np.ptp(expected, axis=1)).max() < 1e-4


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_server_gives_real_answers(quantize):
    with (
        ServerProcess(checkpoint(GRANITE), quantize=quantize, served_model_name="granite") as server,
        openai.OpenAI(base_url=f"{server.address}/v1", api_key="none") as client,
    ):

        def ask(*turns):
            messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
            return client.chat.completions.create(model="granite", messages=messages, temperature=0, max_tokens=40)

        assert "runs on the fused runner" in server.log()
        fact = ask("What is the capital of France? Answer in one sentence.").choices[0]
        assert "Paris" in fact.message.content
        assert fact.finish_reason == "stop"

        opening = "My dog is called Biscuit. Say hello to him in one sentence."
        first = ask(opening)
        second = ask(opening, first.choices[0].message.content, "What is my dog called?")
        assert "Biscuit" in second.choices[0].message.content
        assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16
