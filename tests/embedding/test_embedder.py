"""Vectors and scores against sentence-transformers, and what is refused."""

import asyncio
import json
import shutil
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from openllm.embedding import Embedder, Reranker, is_embedding_model
from openllm.embedding.inputs import InputReader
from openllm.embedding.recipe import read_recipe
from openllm.text.tokenizers.light import load_light_tokenizer
from openllm_core.exceptions import ContextLengthError, ModelLoadError, UnsupportedError, ValidationError
from tests.support.embedders import AWKWARD_TEXTS, edit_json, embed, least_cosine, load, real, scores_of
from tests.support.models import DISTILGPT2, FLAN_T5, MINILM, RERANKER, SMOLLM, checkpoint
from tests.support.tiny import tiny_checkpoint

TEXTS = ["A cat sat on the mat.", "Hi", "  Ünïcode, 日本語 and 🙂\r\n", "The Stock Market fell sharply. " * 9, "Hello"]
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin has many museums.", "Berlin has 3.5 million inhabitants.", "", "Cats sleep a lot. " * 20]
PROMPTS = {"query": "Represent this question: ", "passage": "passage: "}


def assert_close(output, expected):
    np.testing.assert_allclose(output.embeddings, expected, atol=2e-5)


@pytest.fixture(scope="module")
def embedder():
    return real(Embedder, MINILM, runner="fused")


@pytest.fixture(scope="module")
def reference():
    return SentenceTransformer(str(checkpoint(MINILM)), device="cpu")


@pytest.fixture(scope="module")
def reranker():
    return real(Reranker, RERANKER, runner="fused")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("bert"), "bert", tokenizer=MINILM, auto_class=transformers.AutoModel)


def save_recipe(path, base, *stages, **settings):
    SentenceTransformer(modules=[modules.Transformer(str(base)), *stages], **settings).save(
        str(path), create_model_card=False
    )
    return path


def test_vectors_match_sentence_transformers(embedder, reference):
    texts = [*TEXTS, *AWKWARD_TEXTS]
    output, expected = embed(embedder, texts), reference.encode(texts)
    assert_close(output, expected)
    assert output.num_tokens == sum(map(len, reference.tokenizer(texts)["input_ids"]))
    assert least_cosine(embed(real(Embedder, MINILM, quantize="int8"), texts).embeddings, expected) > 0.99


@pytest.mark.parametrize(
    "settings",
    [{"do_lower_case": False}, {"strip_accents": False, "tokenize_chinese_chars": False}, {"truncation_side": "left"}],
)
def test_the_tokenizers_settings(settings, bert, tmp_path):
    path = shutil.copytree(bert, tmp_path / "model")
    edit_json(path / "tokenizer_config.json", model_max_length=12, **settings)
    expected = SentenceTransformer(str(path)).encode(TEXTS)
    assert_close(embed(load(Embedder, path), TEXTS, truncate=True), expected)


def test_modernbert_keeps_its_saved_tokenizer_whatever_class_it_names(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint(MINILM) / name, tmp_path / name)
    (tmp_path / "config.json").write_text('{"model_type": "modernbert"}')
    edit_json(tmp_path / "tokenizer_config.json", do_lower_case=False)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(TEXTS[0])["input_ids"]
    assert load_light_tokenizer(tmp_path).encode(TEXTS[0], add_special_tokens=True) == expected


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_digits_are_split_as_transformers_does(model_type, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint(SMOLLM) / name, tmp_path / name)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    texts, sizes = ["Steps:\n\n1. In  2024"], types.SimpleNamespace(context_length=99, vocab_size=10**5)
    (read,) = InputReader(read_recipe(tmp_path), sizes, False).tokenize(texts, first=0, truncate=False, param="input")
    assert [read.token_ids] == transformers.AutoTokenizer.from_pretrained(tmp_path)(texts)["input_ids"]


def test_token_ids_give_the_vectors_of_their_texts(embedder, reference):
    assert_close(embed(embedder, reference.tokenizer(TEXTS)["input_ids"]), reference.encode(TEXTS))


def test_a_long_input_is_refused_with_both_numbers_unless_truncated(embedder, reference):
    texts = ["short", "word " * 300]
    with pytest.raises(ContextLengthError, match=r"input\[1\] has 302 tokens, and the model takes 256"):
        embed(embedder, texts)
    with pytest.raises(ContextLengthError, match="257 tokens"):
        embed(embedder, [[5] * 257])
    assert_close(embed(embedder, texts, truncate=True), reference.encode(texts))
    assert embed(embedder, [[5] * 257], truncate=True).num_tokens == 256


def test_dimensions_are_cut_and_normalised_again(embedder, reference):
    expected = reference.encode(TEXTS, truncate_dim=32, normalize_embeddings=True)
    assert_close(embed(embedder, TEXTS, dimensions=32), expected)


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ([], {}, "one text or more"),
        ([[]], {}, "no tokens"),
        ([[101, 30522]], {}, "30522 is outside"),
        ([[-1]], {}, "-1 is outside"),
        ([[1.5]], {}, "token ids"),
        (["text", [101]], {}, "all strings"),
        ([None], {}, "all strings"),
        (["\ud800"], {}, "surrogate"),
        (["text"], {"dimensions": 385}, "1 to 384"),
        (["text"], {"dimensions": 0}, "1 to 384"),
        (["text"], {"prompt_name": "other"}, "no prompt 'other'"),
        ([[101]], {"prompt_name": "query"}, "not to token ids"),
    ],
)
def test_bad_input_is_refused(inputs, options, words, embedder):
    with pytest.raises(ValidationError, match=words):
        embed(embedder, inputs, **options)


def test_callers_on_many_loops_get_their_own_vectors(embedder, reference):
    texts = [f"Sentence number {index}. " * (1 + index % 3) for index in range(24)]

    async def several(share):
        outputs = await asyncio.gather(*(embedder.embed([text], truncate=len(text) % 2 == 0) for text in share))
        return [output.embeddings[0] for output in outputs]

    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda start: asyncio.run(several(texts[start : start + 6])), range(0, 24, 6))
        np.testing.assert_allclose(np.concatenate(list(shares)), reference.encode(texts), atol=2e-5)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_and_the_prompts(include_prompt, bert, tmp_path):
    pooling = modules.Pooling(64, modules.Pooling.POOLING_MODES[::-1], include_prompt=include_prompt)
    path = save_recipe(tmp_path, bert, pooling, prompts=PROMPTS, default_prompt_name="passage")
    theirs = SentenceTransformer(str(path))
    for ours in (load(Embedder, path, runner=runner) for runner in ("fused", "plain")):
        for name in (None, "query"):
            assert_close(embed(ours, TEXTS, prompt_name=name), theirs.encode(TEXTS, prompt_name=name))


def test_dense_layers_and_the_older_files(bert, tmp_path):
    dense = modules.Dense(128, 48), modules.Dense(48, 24, False, torch.nn.GELU(), use_residual=True)
    dense += (modules.Dense(24, 24, activation_function=torch.nn.Mish(), use_residual=True),)
    path = save_recipe(tmp_path, bert, modules.Pooling(64), *dense, modules.LayerNorm(24), modules.Normalize())
    flags = {"word_embedding_dimension": 64, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    (path / "1_Pooling/config.json").write_text(json.dumps(flags))
    torch.save(dense[0].state_dict(), path / "2_Dense/pytorch_model.bin")
    (path / "2_Dense/model.safetensors").unlink()
    assert_close(embed(load(Embedder, path), TEXTS), SentenceTransformer(str(path)).encode(TEXTS))


@pytest.mark.parametrize(
    ("architecture", "tokenizer", "auto_class", "mode"),
    [
        ("t5", FLAN_T5, transformers.AutoModelForTextEncoding, "mean"),
        ("qwen3", SMOLLM, transformers.AutoModel, "lasttoken"),
        ("mpnet", MINILM, transformers.AutoModel, "cls"),
    ],
)
def test_other_architectures(architecture, tokenizer, auto_class, mode, tmp_path):
    base = tiny_checkpoint(tmp_path / "base", architecture, tokenizer=tokenizer, auto_class=auto_class)
    path = save_recipe(tmp_path / "model", base, modules.Pooling(64, mode))
    (path / "sentence_bert_config.json").write_text('{"max_seq_length": 20, "do_lower_case": true}')
    expected = SentenceTransformer(str(path)).encode(TEXTS)
    for runner in ("auto", "plain"):
        embedder = load(Embedder, path, runner=runner, kv_cache_dtype="float32")
        assert_close(embed(embedder, TEXTS, truncate=True), expected)


def test_a_bare_encoder_is_mean_pooled(bert):
    assert_close(embed(load(Embedder, bert), TEXTS), SentenceTransformer(str(bert)).encode(TEXTS))


def test_a_recipe_that_cannot_be_followed_is_refused(bert, tmp_path):
    path = save_recipe(tmp_path, bert, modules.Pooling(64), modules.Dense(64, 8))
    edit_json(path / "2_Dense/config.json", activation_function="own.Swish")
    with pytest.raises(UnsupportedError, match=r"own\.Swish"):
        load(Embedder, path)
    shutil.rmtree(path / "1_Pooling")
    with pytest.raises(ModelLoadError, match=r"1_Pooling.config\.json is missing"):
        load(Embedder, path)
    edit_json(path / "sentence_bert_config.json", query_length=32)
    with pytest.raises(UnsupportedError, match="query_length"):
        load(Embedder, path)


def assert_ranked_like(output, scores):
    assert [result.index for result in output.results] == np.argsort(-scores).tolist()
    np.testing.assert_allclose([result.relevance_score for result in output.results], -np.sort(-scores), atol=1e-4)


def test_scores_match_sentence_transformers(reranker):
    theirs, documents = CrossEncoder(str(checkpoint(RERANKER))), [*DOCUMENTS, "Berlin " * 600]
    output = asyncio.run(reranker.rerank(QUERY, documents, truncate=True))
    scores = theirs.predict([(QUERY, document) for document in documents])
    assert_ranked_like(output, scores)
    rounded = scores_of(real(Reranker, RERANKER, quantize="int8"), QUERY, documents, truncate=True)
    np.testing.assert_allclose(rounded, scores, atol=0.3)
    assert output.results[0].index == 1
    with pytest.raises(ContextLengthError, match=r"documents\[4\] has 610 tokens, and the model takes 512"):
        asyncio.run(reranker.rerank(QUERY, documents))


def test_a_cross_encoder_as_sentence_transformers_saves_it_today(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    base = tiny_checkpoint(tmp_path / "base", "bert", tokenizer=MINILM, auto_class=classifier, num_labels=1)
    CrossEncoder(str(base), activation_fn=torch.nn.Tanh()).save(str(tmp_path / "saved"), create_model_card=False)
    for path, runner in ((base, "plain"), (tmp_path / "saved", "fused")):
        scores = CrossEncoder(str(path)).predict([(QUERY, document) for document in DOCUMENTS])
        assert_ranked_like(asyncio.run(load(Reranker, path, runner=runner).rerank(QUERY, DOCUMENTS)), scores)


@pytest.mark.parametrize(("query", "documents"), [("q", []), ("q", "one text"), ("q", [1]), (None, ["text"])])
def test_a_bad_rerank_is_refused(query, documents, reranker):
    with pytest.raises(ValidationError, match="must be a"):
        asyncio.run(reranker.rerank(query, documents))


def test_an_embedding_model_does_not_rerank():
    with pytest.raises(UnsupportedError, match="not a cross-encoder"):
        load(Reranker, checkpoint(MINILM))


def test_embedding_models_are_told_from_the_rest(bert):
    paths = [bert, *map(checkpoint, (MINILM, RERANKER, SMOLLM, FLAN_T5, DISTILGPT2)), bert / "config.json"]
    assert list(map(is_embedding_model, paths)) == [True, True, False, False, False, False, False]


def test_the_library_embeds_and_ranks_without_torch(tmp_path):
    code = """import pathlib, sys, openllm, openllm_core
from openllm.backends.preflight import preflight
preflight("pt", openllm_core.EngineConfig(), pathlib.Path(sys.argv[3]))  # As before a download.
llm = openllm.LLM(sys.argv[1], rerank_model=sys.argv[2], quantize="int8")
llm.embeddings("a"), llm.rerank("a", ["b"]), llm.tokenize("a")
print(llm.runner_name, {"torch", "transformers"} & set(sys.modules))"""
    command = [sys.executable, "-c", code, checkpoint(MINILM), checkpoint(RERANKER), tmp_path]
    shutil.copy(checkpoint(MINILM) / "config.json", tmp_path)
    assert subprocess.check_output(command, text=True).strip() == "fused set()"
