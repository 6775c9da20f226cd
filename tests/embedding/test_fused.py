"""Each family on the fused kernels against transformers, and what is left to transformers."""

import json
import logging
import random

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from sentence_transformers import CrossEncoder

from openllm import LLM, store
from openllm.embedding import Embedder, Reranker, on_decoder
from openllm.runners.fused.runner import FusedRunner
from openllm_core.exceptions import ContextLengthError, UnsupportedError
from tests.support.embedders import (
    add_byte_tokenizer,
    add_pooling,
    assert_states_match,
    edit_json,
    embed,
    least_cosine,
    load,
    scores_of,
)
from tests.support.families import MODELS
from tests.support.server import CatalogProcess, ServerProcess
from tests.support.tiny import tiny_checkpoint

BARE, MASKED = transformers.AutoModel, transformers.AutoModelForMaskedLM
CLASSIFIER = transformers.AutoModelForSequenceClassification
ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 3}
MODERN = {"num_hidden_layers": 4, "local_attention": 12, "cls_token_id": 1, "sep_token_id": 2}
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
BOTH_WAYS = {"use_bidirectional_attention": True, "sliding_window": 12}
BOTH_WAYS |= {"layer_types": ["sliding_attention", "full_attention"]}
ENCODERS = {
    "bert": ("bert", BARE, {"max_position_embeddings": 700}),
    "bert with its head": ("bert", MASKED, {**ODD, "hidden_act": "relu"}),
    "xlm-roberta": ("xlm-roberta", MASKED, {"pad_token_id": 1, "type_vocab_size": 1}),
    "roberta": ("roberta", BARE, {"hidden_act": "gelu_new"}),
    "camembert": ("camembert", MASKED, {"dtype": "float16"}),
    "mpnet": ("mpnet", MASKED, ODD),
    "modernbert": ("modernbert", MASKED, MODERN),
    "modernbert with biases": ("modernbert", BARE, {**MODERN, **ODD, **BIASED, "dtype": "bfloat16"}),
    "gemma3, both ways": ("gemma3_text", BARE, BOTH_WAYS),
    "mistral, both ways": ("mistral", BARE, {"is_causal": False, "sliding_window": 9}),
}


def tiny(path, model_type, auto_class=BARE, **options):
    return add_byte_tokenizer(tiny_checkpoint(path, model_type, auto_class=auto_class, **options))


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoders_states(name, tmp_path):
    model_type, auto_class, options = ENCODERS[name]
    lengths = (650 if name == "bert" else 150, 1, 17, 40, 3)
    assert_states_match(tiny_checkpoint(tmp_path, model_type, auto_class=auto_class, **options), lengths)


@pytest.mark.parametrize("modes", [("lasttoken",), ("cls", "mean")])
@pytest.mark.parametrize("name", ["qwen3", "mistral", "qwen3_5"])
def test_a_decoders_states(name, modes, tmp_path):
    model_type, options = MODELS[name]
    assert_states_match(tiny_checkpoint(tmp_path, model_type, auto_class=BARE, **options), modes=modes)


def test_berts_older_names(tmp_path):
    path = tiny(tmp_path / "bert", "bert", MASKED)
    expected = embed(load(Embedder, path, tmp_path / "new"), ["a cat"]).embeddings
    older = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(path / "model.safetensors").items()
    }
    assert "bert.embeddings.LayerNorm.gamma" in older
    save_file(older | {"bert.embeddings.position_ids": np.arange(512)[None]}, path / "model.safetensors")
    assert embed(load(Embedder, path, tmp_path / "old", runner="fused"), ["a cat"]).embeddings == expected


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("xlm-roberta", {}),
        ("mpnet", {}),
        ("modernbert", MODERN),
        ("modernbert", {**MODERN, **BIASED, "classifier_pooling": "mean", "classifier_activation": "silu"}),
        ("qwen3", {}),
    ],
)
def test_a_cross_encoders_scores(model_type, options, tmp_path):
    path = tiny(tmp_path / "model", model_type, CLASSIFIER, num_labels=1, **options)
    query, documents = "Where is <s>it?", ["Here.", "It ends in padding<pad><pad>", "Far, far away. " * 5]
    reranker = load(Reranker, path, tmp_path / "packed", runner="fused", kv_cache_dtype="float32")
    scores = scores_of(reranker, query, documents)
    np.testing.assert_allclose(scores, CrossEncoder(str(path)).predict([(query, d) for d in documents]), atol=1e-5)
    assert [scores_of(reranker, query, [document])[0] for document in documents] == scores


@pytest.mark.parametrize("model_type", ["bert", "qwen3"])
def test_at_int8_a_vector_is_near_and_does_not_depend_on_its_batch(model_type, tmp_path):
    path, generator = tiny(tmp_path / "model", model_type), random.Random(0)
    inputs = [generator.choices(range(259), k=generator.choice((1, 9, 60, 400))) for _ in range(12)]
    whole, rounded = (load(Embedder, path, tmp_path / "packed", quantize=each) for each in (None, "int8"))
    vectors = embed(rounded, inputs).embeddings
    assert 0.99 < least_cosine(vectors, embed(whole, inputs).embeddings) < 1 - 1e-7
    for order in (generator.sample(range(12), count) for count in (1, 5, 12)):
        assert embed(rounded, [inputs[index] for index in order]).embeddings == [vectors[index] for index in order]


def test_a_decoder_keeps_within_its_cache_and_reads_in_paced_steps(tmp_path, monkeypatch):
    path = add_pooling(tiny(tmp_path / "model", "qwen3"), "mean")
    inputs = [list(range(3, 3 + length)) for length in (96, 90, 20, 20)]
    expected = embed(load(Embedder, path, tmp_path / "packed"), inputs).embeddings
    small = load(Embedder, path, tmp_path / "packed", kv_cache_size=6 * 16 * 2 * 2 * 32 * 2)
    assert small.max_length <= 96
    with pytest.raises(ContextLengthError):
        embed(small, [[5] * 97])

    embedder, run, sizes = load(Embedder, path, tmp_path / "packed"), FusedRunner.run, []
    monkeypatch.setattr(on_decoder.Pacer, "prefill_budget", lambda self, decode_work: 7)
    monkeypatch.setattr(
        FusedRunner, "run", lambda self, step: sizes.append(sum(len(c.token_ids) for c in step)) or run(self, step)
    )
    assert embed(embedder, inputs).embeddings == expected
    assert (max(sizes), sum(sizes)) == (7, 226)
    fitting = [each[: small.max_length] for each in inputs]
    assert embed(small, fitting).embeddings == embed(embedder, fitting).embeddings


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_chat_model_that_embeds_does_so_with_its_whole_weights(quantize, tmp_path):
    path = tiny(tmp_path, "llama", transformers.AutoModelForCausalLM, tie_word_embeddings=True)
    with LLM(str(path), embedding_model=str(path), quantize=quantize) as llm:
        (vector,) = llm.embeddings([[5, 6, 7]]).embeddings
        llm.generate("a", max_new_tokens=1)
    assert len([*store.resolve(str(path)).files.cache_dir.glob("*.packed")]) == (2 if quantize else 1)
    with torch.no_grad():
        expected = BARE.from_pretrained(path)(torch.tensor([[5, 6, 7]]))[0][0, -1]
    assert least_cosine([vector], [expected.numpy()]) > 0.9999


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("electra", {}, "architecture 'electra'"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"hidden_act": "mish"}, "activation mish"),
        ("gemma2", {"is_causal": False}, "both ways"),
    ],
)
def test_what_the_kernels_cannot_compute_is_left_to_transformers(model_type, changes, reason, tmp_path, caplog):
    path = tiny(tmp_path / "model", model_type)
    edit_json(path / "config.json", **changes)
    with caplog.at_level(logging.WARNING, "openllm"):
        assert load(Embedder, path, tmp_path / "packed").runner_name == "plain"
    assert reason in caplog.text
    with pytest.raises(UnsupportedError, match=reason):
        load(Embedder, path, tmp_path / "packed", runner="fused")


def has_torch(server):
    return any("torch" in each.path for worker in server.workers() for each in worker.memory_maps())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny(folder / "chat", "llama", transformers.AutoModelForCausalLM)
    tiny(folder / "encoder", "bert")
    add_pooling(tiny(folder / "decoder", "qwen3"), "lasttoken")
    tiny(folder / "ranker", "bert", CLASSIFIER, num_labels=1)
    tiny(folder / "other", "electra")
    return folder


def assert_answers_at(quantize, server, folder, model=None, embedder="encoder"):
    reply = server.http.post("/v1/embeddings", json={"model": model, "input": "a cat"}).raise_for_status().json()
    both = quantize, None if quantize else "int8"
    vectors = [embed(load(Embedder, folder / embedder, quantize=each), ["a cat"]).embeddings for each in both]
    assert vectors[0] == [reply["data"][0]["embedding"]] != vectors[1]
    reply = server.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).raise_for_status().json()
    scores = [scores_of(load(Reranker, folder / "ranker", quantize=each), "a", ["b"]) for each in both]
    assert scores[0] == [reply["results"][0]["relevance_score"]] != scores[1]


def test_start_quantises_no_model_beside_a_chat_model_and_imports_no_torch(folder):
    beside = {"embedding_model": folder / "encoder", "rerank_model": folder / "ranker"}
    with ServerProcess(folder / "chat", quantize="int8", **beside) as server:
        assert_answers_at(None, server, folder)
        assert not has_torch(server)


def test_serve_quantises_those_whose_table_asks_and_imports_torch_only_for_the_others(folder):
    own = dict.fromkeys(("encoder", "decoder", "ranker"), "quantize = 'int8'") | {"other": ""}
    tables = [f"[models.{name}]\nmodel_id = {json.dumps(str(folder / name))}\n{own[name]}\n" for name in own]
    tables.append(f"[models.whole]\nmodel_id = {json.dumps(str(folder / 'encoder'))}")
    (file := folder / "models.toml").write_text("".join(tables))
    with CatalogProcess(models_file=file, stored_models=False, quantize="int8") as server:
        for name in ("encoder", "decoder"):
            assert_answers_at("int8", server, folder, name, name)
        reply = server.http.post("/v1/embeddings", json={"model": "whole", "input": "a"}).json()
        assert [reply["data"][0]["embedding"]] == embed(load(Embedder, folder / "encoder"), ["a"]).embeddings
        assert not has_torch(server)
        server.http.post("/v1/embeddings", json={"model": "other", "input": "a"}).raise_for_status()
        assert has_torch(server)
        assert "may take more" not in server.log()
