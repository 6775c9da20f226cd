"""Nothing stays mapped from a user's folder, which may be overwritten while its model is served."""

import asyncio
import gc
import shutil
from pathlib import Path

import attrs
import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from openllm.backends import load_backend
from openllm.embedding import Embedder, Reranker
from openllm.runners.pytorch.model import load_transformers_model
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.support.backends import complete
from tests.support.models import MINILM
from tests.support.tiny import tiny_checkpoint

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="The maps are read from /proc.")


def is_mapped(folder):
    gc.collect()
    return any(Path(each.path).is_relative_to(folder) for each in psutil.Process().memory_maps())


def spoil(folder):
    """In place, as `cp` does. Were anything still mapped, truncating would end the tests' process."""
    assert not is_mapped(folder)
    for file in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        file.write_bytes(b"")


def users(folder, tmp_path):
    return ModelFiles(folder, tmp_path / "cache" / folder.name, may_change=True)


@pytest.mark.parametrize(
    ("settings", "way"),
    [
        ({"runner": "paged"}, "safetensors"),
        ({"runner": "plain"}, "pickle"),
        ({"quantize": "int8"}, "safetensors"),
        ({}, "hook"),
        ({}, "device_map"),
        ({}, "draft"),
    ],
    ids=str,
)
def test_a_served_model_keeps_its_answers(settings, way, tiny, tmp_path, make_spec):
    folder = shutil.copytree(tiny("gpt_neox"), tmp_path / "model")
    if way == "pickle":
        torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
    others = {
        "hook": {"load_model": lambda **_: transformers.AutoModelForCausalLM.from_pretrained(folder)},
        "device_map": {"loader_kwargs": {"device_map": "cpu"}},
        "draft": {"draft": users(folder, tmp_path)},
    }
    spec = attrs.evolve(make_spec(folder, **settings), files=users(folder, tmp_path), **others.get(way, {}))
    backend = load_backend("pt", spec)
    before = complete(backend, [5, 6, 7])
    spoil(folder)
    assert complete(backend, [5, 6, 7]) == before
    backend.close()


def test_a_stored_model_stays_mapped_so_that_workers_share_it(tiny, tmp_path, make_spec):
    folder = shutil.copytree(tiny("gpt_neox"), tmp_path / "model")
    model = load_transformers_model(make_spec(folder))
    assert is_mapped(folder)
    del model


def test_the_model_that_a_caller_gets_keeps_its_weights_and_their_ties(tiny, tmp_path, make_spec):
    folder = tiny("llama", tie_word_embeddings=True)
    model = load_transformers_model(attrs.evolve(make_spec(folder), files=users(folder, tmp_path)))
    before = model(torch.tensor([[5, 6]])).logits
    spoil(folder)
    assert torch.equal(model(torch.tensor([[5, 6]])).logits, before)
    assert model.lm_head.weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()


@pytest.mark.parametrize(
    ("kind", "auto_class", "ask"),
    [
        (Embedder, transformers.AutoModel, lambda model: model.embed(["a cat"])),
        (Reranker, transformers.AutoModelForSequenceClassification, lambda model: model.rerank("a cat", ["a dog"])),
    ],
    ids=["embedder", "reranker"],
)
@pytest.mark.parametrize("runner", ["fused", "plain"])
def test_an_encoder_keeps_its_answers(kind, auto_class, ask, runner, tmp_path):
    folder = tiny_checkpoint(tmp_path / "bert", "bert", tokenizer=MINILM, auto_class=auto_class, num_labels=1)
    model = kind(users(folder, tmp_path), engine=EngineConfig(threads=1, runner=runner))
    before = asyncio.run(ask(model))
    spoil(folder)
    assert asyncio.run(ask(model)) == before
