import asyncio

import numpy as np
import pytest

from openllm import LLM, ContextLengthError, UnsupportedError, ValidationError
from tests.support.models import MINILM, RERANKER, checkpoint

QUERY = "Where do penguins live?"
DOCUMENTS = ["Bread needs yeast.", "Penguins live in Antarctica."]


@pytest.fixture(scope="module")
def embedder():
    with LLM(checkpoint(MINILM)) as llm:
        llm.load()
        yield llm


def test_an_embedding_model_alone(embedder):
    query, *documents = embedder.embeddings([QUERY, *DOCUMENTS]).embeddings
    assert np.argmax(np.dot(documents, query)) == 1
    assert (embedder.supports_generation, embedder.context_length, embedder.stats().healthy) == (False, 256, True)
    with pytest.raises(UnsupportedError, match="cannot generate"):
        embedder.chat("Hi")


@pytest.mark.parametrize("model", [MINILM, RERANKER])
@pytest.mark.parametrize(
    "setting",
    [
        {"quantize": "int4"},
        {"runner": "paged"},
        {"dtype": "bfloat16"},
        {"max_model_len": 64},
        {"adapter_map": ["./pirate"]},
    ],
)
def test_a_model_that_only_encodes_refuses_the_settings_of_generation(model, setting):
    llm = LLM(checkpoint(model), **setting)
    for use in (llm.load, lambda: llm.embeddings(QUERY) if model == MINILM else llm.rerank(QUERY, DOCUMENTS)):
        with pytest.raises(UnsupportedError) as caught:
            use()
        assert [caught.value.param] == list(setting)


def test_only_the_fused_runner_quantises_an_embedding_model():
    with pytest.raises(UnsupportedError, match="only on the fused runner"):
        LLM(checkpoint(MINILM), quantize="int8", runner="plain").load()


def test_a_chat_model_loads_the_default_embedder_on_first_use(tiny, embedder):
    expected = embedder.embeddings(QUERY)
    assert tiny.embedding_model_id == MINILM
    for output in (asyncio.run(tiny.aembeddings([QUERY])), tiny.to_runner().embed([embedder.tokenize(QUERY)])):
        np.testing.assert_allclose(output.embeddings, expected.embeddings, atol=1e-6)
        assert output.num_tokens == expected.num_tokens


@pytest.mark.parametrize("inputs", [[], [[-1]], [[10**6]]])
def test_bad_inputs(embedder, inputs):
    with pytest.raises(ValidationError):
        embedder.embeddings(inputs)


def test_a_long_input_is_cut_only_on_request(embedder):
    with pytest.raises(ContextLengthError, match=r"(?=.*256)(?=.*302)"):
        embedder.embeddings("word " * 300)
    assert embedder.embeddings("word " * 300, truncate=True).num_tokens == 256


def test_a_cross_encoder_alone_or_beside_a_chat_model(tiny, tiny_folder):
    for llm in (LLM(checkpoint(RERANKER)), LLM(tiny_folder, rerank_model=str(checkpoint(RERANKER)))):
        with llm:
            assert [result.index for result in llm.rerank(QUERY, DOCUMENTS).results] == [1, 0]
    with pytest.raises(UnsupportedError, match="rerank_model"):
        tiny.rerank(QUERY, DOCUMENTS)
