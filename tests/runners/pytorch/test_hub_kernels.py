"""Kernels from the hub are remote code. Only the fetch itself is replaced here, by a record of what was asked for."""

import json
import os

import attrs
import kernels
import pytest
import torch
import transformers
from transformers.integrations import hub_kernels

from openllm.embedding import Embedder
from openllm.runners.choose import choose_runner
from openllm.runners.pytorch.hub_kernels import hub_kernels_allowed
from openllm.runners.pytorch.model import load_transformers_model, read_config
from openllm.runners.pytorch.weights import stored_quantization
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.support.exactness import Harness, alone
from tests.support.models import MINILM
from tests.support.tiny import tiny_checkpoint


@pytest.fixture
def asked(monkeypatch):
    names = []

    def fetch(repo_id, **_):
        names.append(repo_id)
        raise FileNotFoundError(repo_id)

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    monkeypatch.setattr(kernels, "get_kernel", fetch)
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", lambda *_, **__: names.append("layers"))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    return names


def with_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes))
    return folder


@pytest.mark.parametrize("is_trusted", [False, True])
@pytest.mark.parametrize("by_hook", [False, True])
def test_layers_are_replaced_only_with_trust(is_trusted, by_hook, tiny, make_spec, asked):
    spec = make_spec(folder := tiny("llama"), trust_remote_code=is_trusted)
    if by_hook:
        spec = attrs.evolve(spec, load_model=lambda **_: transformers.AutoModelForCausalLM.from_pretrained(folder))
    load_transformers_model(spec)
    assert asked == (["layers"] if is_trusted else [])


@pytest.mark.parametrize(
    "changes",
    [
        {"attn_implementation": "someone/kernel"},
        {"attn_implementation": {"": "someone/kernel@main:attend"}},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
    ids=str,
)
def test_a_config_cannot_ask_for_a_kernel(changes, tiny, make_spec, asked):
    folder = with_config(tiny("mixtral", seed=0), **changes)
    runner = choose_runner(make_spec(folder, runner="paged"), {}).runner
    assert asked == []
    alone(Harness(runner, tiny("mixtral")))


def test_with_trust_it_can(tiny, make_spec, asked):
    folder = with_config(tiny("mixtral", seed=0), attn_implementation="someone/kernel")
    with pytest.raises(ModelLoadError):
        load_transformers_model(make_spec(folder, trust_remote_code=True))
    assert asked == ["someone/kernel"]


def test_nor_can_an_embedders(tmp_path, asked):
    folder = tiny_checkpoint(tmp_path / "bert", "bert", tokenizer=MINILM, auto_class=transformers.AutoModel)
    asked.clear()
    with_config(folder, attn_implementation="someone/kernel")
    assert Embedder(ModelFiles(folder, tmp_path), engine=EngineConfig(threads=1, runner="plain")).num_dimensions == 64
    assert asked == []


def test_nor_can_a_constructor(tiny, make_spec, asked, monkeypatch):
    folder = tiny("rwkv")
    for name in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{name}", lambda: True)
    load_transformers_model(make_spec(folder))
    assert asked == []
    load_transformers_model(make_spec(folder, trust_remote_code=True))
    assert "kernels-community/rwkv" in asked


@pytest.mark.parametrize("is_trusted", [False, True])
def test_fp8_is_widened_where_its_kernels_may_not_run(is_trusted, tiny, monkeypatch):
    config = read_config(with_config(tiny("llama", seed=0), quantization_config={"quant_method": "fp8"}), is_trusted)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    assert stored_quantization(config, may_use_hub_kernels=is_trusted).dequantize != is_trusted


@pytest.mark.parametrize("keywords", [{"use_kernels": True}, {"attn_implementation": "someone/kernel"}], ids=str)
def test_a_loaders_keyword_is_refused_and_not_dropped(keywords, tiny, make_spec, asked):
    with pytest.raises((UnsupportedError, ModelLoadError), match="--trust-remote-code"):
        load_transformers_model(attrs.evolve(make_spec(tiny("llama")), loader_kwargs=keywords))
    assert asked == []


def test_the_programs_own_use_is_as_before(asked, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    with hub_kernels_allowed(False), pytest.raises(FileNotFoundError, match="--trust-remote-code"):
        kernels.get_kernel("as/bitsandbytes-does")
    with pytest.raises(FileNotFoundError):
        kernels.get_kernel("the/programs")
    assert (asked, os.environ["USE_HUB_KERNELS"]) == (["the/programs"], "1")
