"""Embedders and rerankers on random checkpoints, and what transformers makes of the same."""

import asyncio
import json

import numpy as np
import tokenizers
import torch
import transformers

from openllm import store
from openllm.embedding import Embedder
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.support.models import checkpoint

AWKWARD_TEXTS = [
    *(
        "A cat sat on the mat.",
        "",
        " ",
        "  Ünïcode, 日本語, \uff46\uff55 ﬁ and 🙂\r\n",
        "a\x00b\u200bc\t\td  e",
        "x" * 120,
    ),
    *("a <mask> b [MASK] c", "<pad> a [PAD] <s></s>b [SEP]<unk>", "Don't STOP: 3.14, naïve café!"),
]


def load(kind, path, cache=None, **settings):
    """Without a folder for the packed weights, they are kept in the store."""
    files = ModelFiles(path, cache) if cache else store.resolve(str(path)).files
    return kind(files, engine=EngineConfig(**settings))


def real(kind, model_id, **settings):
    return load(kind, checkpoint(model_id), **settings)


def embed(embedder, inputs, **options):
    return asyncio.run(embedder.embed(inputs, **options))


def scores_of(reranker, query, documents, **options):
    results = asyncio.run(reranker.rerank(query, documents, **options)).results
    return [result.relevance_score for result in sorted(results, key=lambda result: result.index)]


def least_cosine(ours, theirs):
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    return ((ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)).min()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes), encoding="utf-8")


def add_byte_tokenizer(path):
    """It has the 259 tokens of a tiny checkpoint."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: id_ for id_, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<pad>"}
    transformers.TokenizersBackend(tokenizer_object=backend, **names).save_pretrained(path)
    return path


def add_pooling(path, *modes):
    (path / "pooling").mkdir(exist_ok=True)
    (path / "pooling/config.json").write_text(json.dumps({"pooling_mode": modes}))
    kinds = {"": "Transformer", "pooling": "Pooling"}
    modules = [{"path": folder, "type": f"sentence_transformers.models.{kind}"} for folder, kind in kinds.items()]
    (path / "modules.json").write_text(json.dumps(modules))
    return path


def assert_states_match(path, lengths=(150, 1, 17, 40, 3), modes=("cls", "mean", "lasttoken")):
    """On the fused runner, as transformers has them, and the same in a batch as alone. Some tokens are padding."""
    generator = np.random.default_rng(0)
    inputs = [generator.integers(0, 259, length).tolist() for length in lengths]
    inputs[0][5:7] = [0, 1]
    model = transformers.AutoModel.from_pretrained(path, dtype=torch.float32, experts_implementation="eager")
    pools = {"cls": lambda x: x[0], "mean": lambda x: x.mean(0), "lasttoken": lambda x: x[-1]}
    with torch.no_grad():
        states = [model(torch.tensor([ids]), use_cache=False)[0][0] for ids in inputs]
    expected = [torch.cat([pools[mode](each) for mode in modes]).numpy() for each in states]
    add_pooling(add_byte_tokenizer(path), *modes)
    embedder = load(Embedder, path, path / "packed", runner="fused", kv_cache_dtype="float32")
    vectors = embed(embedder, inputs).embeddings
    np.testing.assert_allclose(vectors, expected, atol=2e-4)
    assert [embed(embedder, [ids]).embeddings[0] for ids in inputs] == vectors
    return embedder
