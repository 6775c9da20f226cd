"""Published models on the fused kernels, against sentence-transformers."""

import json
import shutil

import pytest
import transformers
from sentence_transformers import SentenceTransformer

from openllm.embedding import Embedder
from openllm.text.tokenizers.light import build_backend
from tests.support.embedders import AWKWARD_TEXTS, embed, least_cosine, load
from tests.support.models import DISTILGPT2, checkpoint
from tools import hub

MPNET, MODERNBERT = "sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"
MULTILINGUAL, E5 = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "intfloat/e5-small-v2"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
TEXTS = [*AWKWARD_TEXTS, "The ferry leaves at nine every morning, unless the river has frozen over. " * 10]


@pytest.mark.parametrize("model_id", [MPNET, MULTILINGUAL, E5, MODERNBERT])
def test_vectors(model_id, tmp_path):
    path = checkpoint(model_id)
    reference = SentenceTransformer(str(path), device="cpu")
    expected, length = reference.encode(TEXTS, batch_size=1), reference.max_seq_length
    del reference
    for quantize, cosine in ((None, 0.9999), ("int8", 0.99)):
        embedder = load(Embedder, path, tmp_path / "packed", runner="fused", quantize=quantize)
        assert embedder.max_length == length
        assert least_cosine(embed(embedder, TEXTS, truncate=True).embeddings, expected) >= cosine
        shutil.rmtree(tmp_path / "packed")


@pytest.mark.parametrize(
    ("model_id", "model_type"),
    [
        *((model_id, None) for model_id in (MPNET, MULTILINGUAL, E5, MODERNBERT, XLM_ROBERTA)),
        (XLM_ROBERTA, "camembert"),
        (DISTILGPT2, "roberta"),
    ],
)
def test_token_ids(model_id, model_type, tmp_path):
    """With a `model_type`, the vocabulary stands in for one of that type."""
    path = hub.download(model_id, ["tokenizer*.json", "special_tokens_map.json"])
    if model_type:
        shutil.copy(path / "tokenizer.json", tmp_path)
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        path = tmp_path
        if model_type == "roberta":  # Saving adds its special tokens.
            transformers.AutoTokenizer.from_pretrained(path).save_pretrained(path)
    theirs, (ours, _) = transformers.AutoTokenizer.from_pretrained(path), build_backend(path)
    assert [each.ids for each in ours.encode_batch(TEXTS)] == theirs(TEXTS)["input_ids"]
    pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
    assert [each.ids for each in ours.encode_batch(pairs)] == theirs(TEXTS, TEXTS[::-1])["input_ids"]
