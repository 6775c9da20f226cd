"""Which backend gets a GGUF file when the user names none."""

import sys

import numpy as np
import pytest

from openllm import LLM
from openllm.backends import gguf_choice
from openllm_core.exceptions import MissingDependencyError, ModelLoadError, UnsupportedError
from tests.store.conftest import home, hub  # noqa: F401
from tools.fuzz.gguf_files import Stored, stored, tiny_llama

NOT_FOR_PT = {
    "its architecture is 'rwkv7'": ({"general.architecture": "rwkv7"}, {}),
    "it has the key 'llama.attention.clamp_kqv'": ({"llama.attention.clamp_kqv": 8.0}, {}),
    "its llama.attention.causal is False": ({"llama.attention.causal": False}, {}),
    "its tokenizer is of the kind 't5'": ({"tokenizer.ggml.model": "t5"}, {}),
    "its tokenizer splits text in the manner 'falcon'": ({"tokenizer.ggml.pre": "falcon"}, {}),
    "it has the tensor 'blk.0.attn_sub_norm.weight'": ({}, {"blk.0.attn_sub_norm.weight": stored(np.ones(64))}),
    "its tensor 'blk.0.attn_q.weight' has the type I8": (
        {},
        {"blk.0.attn_q.weight": Stored((64, 64), 24, bytes(4096))},
    ),
    "its tensor 'blk.0.attn_q.weight' has the type 999": ({}, {"blk.0.attn_q.weight": Stored((64, 64), 999, b"")}),
}


@pytest.fixture
def write(tmp_path):
    def write(metadata=(), tensors=()):
        model = tiny_llama(has_merges=True)
        model.metadata.update(metadata)
        model.tensors.update(tensors)
        return model.write(tmp_path / "model.gguf")

    return write


@pytest.fixture
def with_llama_cpp(monkeypatch, tmp_path):
    """Only its presence is looked at."""
    (tmp_path / "llama_cpp.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(gguf_choice, "_has_gpu_for_ggml", lambda: False)


@pytest.fixture
def without_llama_cpp(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)


@pytest.mark.parametrize("model_id", ["org/model:Q4_K_M", "./model.gguf", "gguf-model:1", "ollama:model"])
def test_a_file_that_is_not_here_yet_counts_as_one_for_pt(model_id, with_llama_cpp, hub):  # noqa: F811
    assert LLM(model_id).backend == "pt"
    assert not hub.downloads


@pytest.mark.parametrize(
    ("has_gpu", "settings", "backend"),
    [
        (False, {}, "pt"),
        (False, {"backend": "ggml"}, "ggml"),
        (False, {"device": "0"}, "ggml"),
        (True, {}, "ggml"),
        (True, {"device": "cpu"}, "pt"),
        (True, {"draft_model": "./draft.gguf"}, "pt"),
        (True, {"disk_cache_size": "1GiB"}, "pt"),
    ],
    ids=str,
)
def test_ggml_keeps_the_gpu_unless_an_option_needs_pt(has_gpu, settings, backend, write, with_llama_cpp, monkeypatch):
    monkeypatch.setattr(gguf_choice, "_has_gpu_for_ggml", lambda: has_gpu)
    assert LLM(write(), **settings).backend == backend


@pytest.mark.parametrize("reason", NOT_FOR_PT)
def test_what_pt_cannot_run_goes_to_ggml_with_the_reason(reason, write, without_llama_cpp):
    file = write(*NOT_FOR_PT[reason])
    assert LLM(file).backend == "ggml"
    with pytest.raises(MissingDependencyError, match=f"needs llama.cpp, since {reason}. .*pip install"):
        LLM(file).load()
    with pytest.raises(UnsupportedError, match=f"since {reason}: use --backend ggml"):
        LLM(file, backend="pt").load()


def test_a_download_can_change_the_choice(write, with_llama_cpp, hub):  # noqa: F811
    hub.add("org/model", {"model-Q8_0.gguf": write({"general.architecture": "rwkv7"}).read_bytes()})
    llm = LLM("org/model:Q8_0")
    assert llm.backend == "pt"
    llm.ensure_pretrained_exists()
    assert llm.backend == "ggml"


def test_llama_cpp_gets_its_chance_with_a_sound_header_alone(write, with_llama_cpp):
    file = write({"llama.block_count": 3})
    assert LLM(file).backend == "ggml"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ModelLoadError, match="ends before its tensor"):
        LLM(file).load()


@pytest.mark.parametrize(
    "settings",
    [{"quantize": "int8"}, {"dtype": "float16"}, {"runner": "paged"}, {"device": "0"}, {"pipeline_parallel_size": 2}],
    ids=str,
)
def test_pt_refuses_by_name_what_it_cannot_do_with_a_file(settings, write):
    with pytest.raises(UnsupportedError, match="GGUF") as caught:
        LLM(write(), backend="pt", **settings).load()
    assert [caught.value.param] == [*settings]
