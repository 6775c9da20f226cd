import base64
import struct

import pytest
from openai.types import CreateEmbeddingResponse

from openllm.testing import run_server
from openllm_core.exceptions import UnsupportedError
from tests.support.models import MINILM, RERANKER, SMOLLM
from tests.support.wire import refusal, strictly

PATH = "/v1/embeddings"
TEXTS = ["The cat sleeps.", "A kitten is napping.", "Interest rates rose."]
HELLO_IDS = [101, 7592, 102]


@pytest.fixture(scope="module")
def vectors(server):
    reply = strictly(CreateEmbeddingResponse, server.http.post(PATH, json={"model": SMOLLM, "input": TEXTS}).json())
    assert (reply.model, [item.index for item in reply.data]) == (MINILM, [0, 1, 2])
    assert reply.usage.prompt_tokens == reply.usage.total_tokens > 12
    return [item.embedding for item in reply.data]


def test_like_texts_lie_close(vectors):
    like, unlike = (sum(a * b for a, b in zip(vectors[0], other, strict=True)) for other in vectors[1:])
    assert len(vectors[0]) == 384
    assert like > 0.5 > unlike


def test_every_form_gives_the_same_vectors(server, client, vectors):
    native = server.http.post(PATH, json=TEXTS).json()
    assert native.keys() == {"embeddings", "num_tokens"}
    assert native["embeddings"] == vectors
    packed = server.http.post(PATH, json={"input": TEXTS, "encoding_format": "base64"}).json()["data"]
    assert [list(struct.unpack("<384f", base64.b64decode(item["embedding"]))) for item in packed] == vectors
    assert [item.embedding for item in client.embeddings.create(model=MINILM, input=TEXTS).data] == vectors


def test_token_arrays_equal_their_text(client):
    forms = ("hello", HELLO_IDS, [HELLO_IDS])
    text, flat, nested = (client.embeddings.create(model=MINILM, input=form).data[0].embedding for form in forms)
    assert text == flat == nested


def test_dimensions_shorten_a_vector(client):
    assert len(client.embeddings.create(model=MINILM, input="a", dimensions=32).data[0].embedding) == 32


@pytest.mark.parametrize(
    "body",
    [[], [1], "a", {}, {"input": []}, {"input": [[]]}, {"input": [-1]}, {"input": [[10**6]]}, {"input": ["a"] * 2049}],
)
def test_bad_input_is_refused(server, body):
    refusal(server.http.post(PATH, json=body))


def test_an_unknown_model_is_not_found(server):
    assert MINILM in refusal(server.http.post(PATH, json={"model": "ada", "input": "a"}), 404).message


def test_a_long_input_is_cut_only_on_request(server):
    body = {"input": "word " * 300}
    error = refusal(server.http.post(PATH, json=body))
    assert error.code == "context_length_exceeded"
    assert "256" in error.message and "302" in error.message
    for asking in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert server.http.post(PATH, json=body | asking).json()["usage"]["prompt_tokens"] == 256


def test_rerank_puts_the_answer_first(server):
    body = {"query": "What is the cat doing?", "documents": [TEXTS[2], {"text": TEXTS[0]}, "Blue."]}
    reply = server.http.post("/v1/rerank", json=body | {"top_n": 2, "return_documents": True}).json()
    best, second = reply["results"]
    assert (reply["model"], best["index"], best["document"]) == (RERANKER, 1, {"text": TEXTS[0]})
    assert best["relevance_score"] > second["relevance_score"]
    assert refusal(server.http.post("/v1/rerank", json=body | {"documents": []})).param == "documents"


def test_rerank_without_a_model_names_the_flag(guarded):
    assert "--rerank-model" in refusal(guarded.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})).message


def test_an_embedding_model_is_served_alone(vectors):
    with run_server(MINILM) as alone:
        assert alone.health()
        assert alone.model_id == MINILM
        assert alone.embed(TEXTS).embeddings == vectors
        with pytest.raises(UnsupportedError, match="cannot generate"):
            alone.generate("a")
