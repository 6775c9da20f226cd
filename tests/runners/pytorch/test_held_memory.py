"""The memory check counts what a loaded model holds."""

import itertools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from openllm.runners.pytorch import model as torch_model
from openllm.runners.pytorch.model import load_transformers_model
from openllm.runners.pytorch.quantized_linear import QuantizedLinear
from openllm.runners.pytorch.weights import held_bytes
from openllm_core.exceptions import ModelLoadError
from tests.support.vision import tiny_vision_checkpoint

SIZES = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32, "vocab_size": 512, "dtype": "bfloat16"}


def counted_and_held(spec, monkeypatch):
    counted = []
    monkeypatch.setattr(torch_model, "check_room_for_weights", lambda size, *_, **__: counted.append(size))
    model = load_transformers_model(spec)
    storages = [tensor.untyped_storage() for tensor in itertools.chain(model.parameters(), model.buffers())]
    held = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    products = [module.product for module in model.modules() if isinstance(module, QuantizedLinear)]
    return *counted, held + sum(product._matrix.panels.nbytes for product in products)


@pytest.mark.parametrize(
    ("architecture", "settings", "quantize"),
    [("mixtral", {}, "int4"), ("mixtral", {}, None), ("llama", {"tie_word_embeddings": True}, "int8")],
)
def test_experts_and_embeddings_count_as_floats(architecture, settings, quantize, tiny, make_spec, monkeypatch):
    spec = make_spec(tiny(architecture, **SIZES, **settings), quantize=quantize)
    counted, held = counted_and_held(spec, monkeypatch)
    assert counted == pytest.approx(held, rel=0.02)


def test_a_vision_tower_counts_as_floats(tmp_path, make_spec, monkeypatch):
    folder = tiny_vision_checkpoint(tmp_path / "model", "mistral3", intermediate_size=128)
    counted, held = counted_and_held(make_spec(folder, quantize="int8"), monkeypatch)
    assert counted == pytest.approx(held, rel=0.02)


def test_fp8_counts_as_it_is_widened(tiny, make_spec, monkeypatch):
    folder = tiny("llama", **SIZES)
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[f"{name}_scale_inv"] = torch.ones([-(-size // 128) for size in weights[name].shape])
        weights[name] = weights[name].to(torch.float8_e4m3fn)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config))
    counted, held = counted_and_held(make_spec(folder), monkeypatch)
    assert counted == pytest.approx(held, rel=0.02)
    assert held > 2.5 * (folder / "model.safetensors").stat().st_size


def test_a_mixture_that_only_seems_to_fit_is_refused(tiny, make_spec, monkeypatch):
    folder = tiny("mixtral", **SIZES)
    stored = (folder / "model.safetensors").stat().st_size
    monkeypatch.setattr("openllm.machine.memory.available_memory", lambda: stored)
    with pytest.raises(ModelLoadError, match="nor a mixture's experts"):
        load_transformers_model(make_spec(folder, quantize="int4"))


def test_on_a_gpu_the_count_is_that_of_bitsandbytes(tiny):
    folder, config = tiny("mixtral", **SIZES), transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
    counted = held_bytes(whole, torch.bfloat16, "int8", on_gpu=True)
    assert counted == pytest.approx(model.get_memory_footprint(), rel=0.02)
