"""What cannot run is refused in one line, before any weights are downloaded."""

import json
import shlex
import sys

import pytest
from packaging.requirements import Requirement

from openllm import LLM
from openllm.backends import backend_names, default_backend
from openllm_core.exceptions import (
    MissingDependencyError,
    ModelLoadError,
    NotFoundError,
    UnsupportedError,
    ValidationError,
)
from tests.store.conftest import home, hub  # noqa: F401
from tests.support.checkout import project

EXTRAS = {"vllm": "vllm", "ggml": "llama_cpp", "ctranslate": "ctranslate2", "flax": "jax", "tf": "tensorflow"}
CONFIGS = {
    "llama": {"model_type": "llama"},
    "biased": {"model_type": "llama", "attention_bias": True},
    "yarn": {"model_type": "qwen2", "rope_scaling": {"type": "yarn", "factor": 4.0}},
    "mamba": {"model_type": "mamba"},
    "unheard-of": {"model_type": "unheard_of"},
    "short": {"model_type": "llama", "max_position_embeddings": 64},
    "short-neox": {"model_type": "gpt_neox", "max_position_embeddings": 64},
    "robot": {"model_type": "pi0", "architectures": ["PI0ForConditionalGeneration"]},
    "pix2struct": {"model_type": "pix2struct", "architectures": ["Pix2StructForConditionalGeneration"]},
    "whisper": {"model_type": "whisper", "architectures": ["WhisperForConditionalGeneration"]},
    "vit": {"model_type": "vit", "architectures": ["ViTModel"]},
    "own-code": {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}},
    "modelopt": {"model_type": "llama", "quantization_config": {"quant_method": "modelopt"}},
    "hqq": {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}},
    "awq": {"model_type": "llama", "quantization_config": {"quant_method": "awq", "version": "gemv"}},
}


@pytest.fixture
def refusal(hub, monkeypatch, tmp_path):  # noqa: F811
    for name, config in CONFIGS.items():
        hub.add(f"org/{name}", {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"})
    old_gptq = {"config.json": b"{}", "quantize_config.json": b'{"bits": 3}', "model.safetensors": b"weights"}
    hub.add("org/old-gptq", old_gptq)
    hub.add("org/gguf", {"model-Q8_0.gguf": b"weights"})
    # Only its presence is looked at before a download.
    for module in [*EXTRAS.values(), "keras_hub"]:
        (tmp_path / f"{module}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def refuse(llm, kind=UnsupportedError):
        with pytest.raises(kind) as caught:
            llm.load()
        assert {name for name, _ in hub.downloads} <= {"config.json", "quantize_config.json"}
        assert "\n" not in str(caught.value)
        return caught.value

    return refuse


@pytest.mark.parametrize(
    ("model_id", "settings", "param", "words"),
    [
        ("org/llama", {"backend": "mlc"}, "backend", "nearest is ggml"),
        ("org/llama", {"backend": "vllm", "runner": "paged"}, "runner", "--backend pt"),
        ("org/gguf", {"backend": "vllm"}, "backend", "cannot read a GGUF"),
        ("org/mamba", {"backend": "flax"}, "backend", "'mamba'"),
        ("org/biased", {"backend": "tf"}, "backend", "attention_bias"),
        ("org/awq", {"backend": "flax"}, "backend", "quantization_config"),
        ("org/gguf", {"backend": "tf"}, "backend", "cannot read a GGUF"),
        ("org/llama", {"backend": "flax", "quantize": "int8"}, "quantize", "quantize"),
        ("org/llama", {"backend": "flax", "dtype": "int8"}, "dtype", "no dtype"),
        ("org/llama", {"backend": "tf", "kv_cache_dtype": "float16"}, "kv_cache_dtype", "kv_cache_dtype"),
        ("org/llama", {"quantize": "squeezellm"}, "quantize", "take a dense 4-bit one"),
        ("org/llama", {"backend": "vllm", "quantize": "squeezellm"}, "quantize", "use --backend pt"),
        ("org/llama", {"quantize": "gptq"}, "quantize", "make one with GPTQModel"),
        ("org/llama", {"quantize": "int3"}, "quantize", "int8, int4"),
        ("org/llama", {"dtype": "int8_float32"}, "dtype", "no dtype"),
        ("org/awq", {}, "model", "the gemv format"),
        ("org/awq", {"quantize": "int8"}, "quantize", "already quantised"),
        ("org/awq", {"backend": "pt", "device": "0"}, "backend", "--backend vllm"),
        ("org/old-gptq", {"quantize": "gptq"}, "model", "3 bits"),
        ("org/llama", {"ray_address": "127.0.0.1:6379"}, "ray_address", "--replicas or --backend vllm"),
        ("org/unheard-of", {}, None, "'unheard_of'"),
        ("org/robot", {}, "model", "does not reply to a prompt of text and images"),
        ("org/pix2struct", {}, "model", "does not reply to a prompt of text and images"),
        ("org/whisper", {}, None, "does not generate text from text"),
        ("org/vit", {}, None, "does not generate text from text"),
        ("org/mamba", {"runner": "fused"}, "runner", "it is a mamba"),
        ("org/llama", {"tensor_parallel_size": 2}, "tensor_parallel_size", "by layers only"),
        ("org/gguf", {"runner": "paged"}, "runner", "only the fused one"),
        ("org/gguf", {"backend": "ctranslate"}, "backend", "cannot read a GGUF"),
        ("org/llama", {"backend": "ggml"}, "backend", "reads only GGUF"),
        ("org/gguf", {"quantize": "int8"}, "quantize", "choose the file"),
        ("org/gguf:Q8_0", {"dtype": "float16"}, "dtype", "choose the file"),
        ("org/gguf:Q8_0", {"backend": "ggml", "draft_model": "org/llama"}, "draft_model", "draft_model"),
        ("org/gguf:Q8_0", {"device_map": "auto"}, "device_map", "device_map"),
        ("org/mamba", {"backend": "ctranslate"}, "backend", "'mamba'"),
        ("org/biased", {"backend": "ctranslate"}, "backend", "attention_bias"),
        ("org/yarn", {"backend": "ctranslate"}, "backend", "rope_type yarn"),
        ("org/awq", {"backend": "ctranslate"}, "backend", "awq"),
        ("org/llama", {"backend": "ctranslate", "quantize": "int4"}, "quantize", "use int8"),
        ("org/llama", {"backend": "ctranslate", "adapter_map": {"org/lora": "a"}}, "adapter_map", "adapter_map"),
        ("org/llama", {"backend": "ctranslate", "kv_cache_size": "1GiB"}, "kv_cache_size", "kv_cache_size"),
    ],
    ids=str,
)
def test_it_is_refused_by_name(refusal, model_id, settings, param, words):
    error = refusal(LLM(model_id, **settings))
    assert error.param == param
    assert words in str(error)


@pytest.mark.parametrize(
    ("model_id", "settings", "kind", "words"),
    [
        ("org/short", {"max_model_len": 65}, ValidationError, "at most 64"),
        ("org/short-neox", {"max_model_len": 65}, ValidationError, "at most 64"),
        ("org/own-code", {}, ModelLoadError, "--trust-remote-code"),
        ("org/modelopt", {}, ModelLoadError, "modelopt"),
        ("org/hqq", {}, MissingDependencyError, "hqq"),
    ],
    ids=str,
)
def test_whatever_else_the_config_tells_comes_before_the_download(refusal, model_id, settings, kind, words):
    assert words in str(refusal(LLM(model_id, **settings), kind)).lower()


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]},
        {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
        {"model_type": "distilbert"},
        {"model_type": "longformer", "architectures": ["LongformerModel"]},
        {"model_type": "t5", "architectures": ["T5EncoderModel"]},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_model_that_may_generate_embed_or_rank_is_downloaded(hub, config):  # noqa: F811
    hub.add("org/model", {"config.json": json.dumps(config).encode(), "model.safetensors": b"weights"})
    LLM("org/model").supports_generation  # noqa: B018
    assert "model.safetensors" in {name for name, _ in hub.downloads}


def test_a_near_miss_gets_a_suggestion(refusal):
    assert "Did you mean 'ctranslate'?" in str(refusal(LLM("org/llama", backend="ctranslate2"), NotFoundError))


@pytest.mark.parametrize("backend", EXTRAS)
def test_a_missing_extra_gives_a_command_that_installs_nothing_called_openllm(refusal, monkeypatch, backend):
    model_id = "org/gguf:Q8_0" if backend == "ggml" else "org/llama"
    monkeypatch.setitem(sys.modules, EXTRAS[backend], None)
    message = str(refusal(LLM(model_id, backend=backend), MissingDependencyError))
    words = shlex.split(message.split("`")[1])
    declared = project("openllm-python")["optional-dependencies"][backend]
    assert words[:4] == [sys.executable, "-m", "pip", "install"]
    assert set(map(Requirement, words[4:])) == set(map(Requirement, declared))
    assert "openllm" not in "".join(words[4:])


def test_the_default_is_never_a_backend_that_cannot_run(monkeypatch, tmp_path):
    for module in EXTRAS.values():
        monkeypatch.setitem(sys.modules, module, None)
    assert backend_names() == sorted(["pt", *EXTRAS])
    assert {default_backend(tmp_path, name) for name in ("vllm", "flax", "tf", "ggml", "ctranslate")} == {"pt"}


@pytest.mark.parametrize(
    ("resource", "settings", "backend"),
    [
        ("cpu", {}, "pt"),
        ("nvidia.com/gpu", {}, "vllm"),
        ("amd.com/gpu", {}, "vllm"),
        ("nvidia.com/gpu", {"device": "cpu"}, "pt"),
        ("nvidia.com/gpu", {"runner": "paged"}, "pt"),
    ],
    ids=str,
)
def test_the_default_follows_the_hardware_and_the_options(refusal, monkeypatch, resource, settings, backend):
    monkeypatch.setattr("openllm_core.configuration.local_resource", lambda: resource)
    assert LLM("org/llama", **settings).backend == backend
