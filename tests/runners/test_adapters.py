"""Adapters on the paged and plain runners, against PEFT's own logits."""

import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from openllm.runners.paged.runner import load_paged
from openllm.runners.plain.runner import load_plain
from openllm.weights.adapters import read_adapter
from openllm_core.exceptions import MissingDependencyError, ModelLoadError
from tests.support.exactness import SCENARIOS, Harness, alone, chunked, mixed_adapters, preemption, stepping_back
from tests.support.tiny import tiny_adapter

# PEFT's advice on training, which it also gives when it loads.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

ATTENTION = ["q_proj", "v_proj"]
OTHER_TYPES = {
    "adalora": lambda: peft.AdaLoraConfig(init_r=4, target_r=2, total_step=10, target_modules=ATTENTION),
    "ia3": peft.IA3Config,
    "prefix_tuning": lambda: peft.PrefixTuningConfig(num_virtual_tokens=5),
    "p_tuning": lambda: peft.PromptEncoderConfig(num_virtual_tokens=4, encoder_hidden_size=16),
    "prompt_tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=6),
    "adaption_prompt": lambda: peft.AdaptionPromptConfig(adapter_len=4, adapter_layers=2),
    "dora": lambda: peft.LoraConfig(r=4, use_dora=True, target_modules=ATTENTION),
    "modules_to_save": lambda: peft.LoraConfig(r=4, target_modules=ATTENTION, modules_to_save=["lm_head", "norm"]),
    "biases": lambda: peft.LoraConfig(r=4, target_modules=ATTENTION, bias="all"),
    "embeddings": lambda: peft.LoraConfig(r=4, target_modules=["embed_tokens", "lm_head"]),
    "olora": lambda: peft.LoraConfig(r=4, target_modules=ATTENTION, init_lora_weights="olora"),
}


@pytest.fixture(scope="module")
def llama(tiny):
    return tiny("llama", attention_bias=True)


@pytest.fixture(scope="module")
def lora(llama, tmp_path_factory):
    return tiny_adapter(tmp_path_factory.mktemp("lora"), llama, target_modules=ATTENTION)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "opt"])  # Linear, transposed, and on flattened rows.
def test_loras_mix_in_one_packed_batch(architecture, tiny, tmp_path, make_runner):
    base = tiny(architecture)
    patterns = {"rank_pattern": {"q_proj|c_attn": 7}, "alpha_pattern": {r"1\..*_proj": 3}}
    adapters = {
        "plain": tiny_adapter(tmp_path / "plain", base),
        "rslora": tiny_adapter(tmp_path / "rslora", base, seed=1, use_rslora=True, r=9, dtype="bfloat16"),
        "patterns": tiny_adapter(tmp_path / "patterns", base, seed=2, dtype="float16", **patterns),
    }
    harness = Harness(make_runner(load_paged, base, adapters), base, adapters=adapters)
    assert all(harness.runner.is_paged(name) for name in adapters)
    mixed_adapters(harness)
    for scenario in SCENARIOS:
        scenario(harness, "patterns")


def test_every_other_type_runs_beside_paged_requests_and_leaks_into_none(llama, lora, tmp_path, make_runner, caplog):
    others = {
        name: tiny_adapter(tmp_path / name, llama, config(), strength=0.3) for name, config in OTHER_TYPES.items()
    }
    adapters = {"lora": lora, **others}
    harness = Harness(make_runner(load_paged, llama, adapters), llama, adapters=adapters)
    assert [name for name in (None, *adapters) if harness.runner.is_paged(name)] == [None, "lora"]
    assert all(read_adapter(name, path).lora is None for name, path in others.items())
    assert harness.runner.context_length == 512 - 6
    mixed_adapters(harness)
    for name in others:
        stepping_back(harness, name)
    assert "computed from the start" not in caplog.text


@pytest.mark.parametrize(
    ("architecture", "names"),
    [("t5", ["ia3", "prefix_tuning", "prompt_tuning"]), ("bloom", ["ia3", "p_tuning"]), ("gpt2", ["prefix_tuning"])],
)
def test_adapters_on_the_plain_runner(architecture, names, tiny, tmp_path, make_runner, caplog):
    base = tiny(architecture)
    adapters = {name: tiny_adapter(tmp_path / name, base, OTHER_TYPES[name]()) for name in names}
    adapters["lora"] = tiny_adapter(tmp_path / "lora", base)
    harness = Harness(make_runner(load_plain, base, adapters), base, adapters=adapters)
    mixed_adapters(harness)
    for name in adapters:
        for scenario in (chunked, preemption, stepping_back):
            scenario(harness, name)
    assert "computed from the start" not in caplog.text


@pytest.mark.parametrize("load", [load_paged, load_plain])
@pytest.mark.parametrize(
    ("architecture", "config", "words"),
    [
        ("llama", {"hidden_size": 32}, r"q_proj is \(64, 32\) in the model and \(64, 64\) in the adapter"),
        ("llama", {"num_hidden_layers": 3}, "no weights for model.layers.2"),
        ("llama", {"num_hidden_layers": 1}, "layers.1"),
        ("gpt2", {}, "q_proj"),
    ],
)
def test_a_lora_for_another_model_is_refused(load, architecture, config, words, lora, tiny, make_runner):
    with pytest.raises(ModelLoadError, match=f"^Adapter 'x' does not fit this model: .*{words}.* Serve it with .*$"):
        make_runner(load, tiny(architecture, **config), {"x": lora})


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("ia3", {"intermediate_size": 32}),
        ("prompt_tuning", {"hidden_size": 32}),
        ("prefix_tuning", {"num_hidden_layers": 1}),
    ],
)
def test_another_type_for_another_model_is_refused(name, config, llama, tiny, tmp_path, make_runner):
    adapter = tiny_adapter(tmp_path / name, llama, OTHER_TYPES[name]())
    with pytest.raises(ModelLoadError, match=r"^Adapter 'x' does not fit this model: .*$"):
        make_runner(load_paged, tiny("llama", **config), {"x": adapter})


def test_only_the_plain_path_needs_peft(llama, lora, make_runner, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert make_runner(load_paged, llama, {"x": lora}).is_paged("x")
    with pytest.raises(MissingDependencyError, match="pip install peft"):
        make_runner(load_plain, llama, {"x": lora})


def test_a_lora_on_some_layers_only(llama, tmp_path, make_runner):
    adapters = {"x": tiny_adapter(tmp_path / "x", llama, target_modules=ATTENTION, layers_to_transform=[1])}
    alone(Harness(make_runner(load_paged, llama, adapters), llama, adapters=adapters), "x")


@pytest.fixture
def copy(lora, tmp_path):
    return shutil.copytree(lora, tmp_path / "copy")


def rewrite_config(folder, encoding="utf-8", **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | changes, indent=1), encoding=encoding, newline="\r\n")


def test_the_fingerprint_follows_the_contents_alone(lora, copy, llama, tmp_path):
    original = read_adapter("a", lora).fingerprint
    rewrite_config(copy, encoding="utf-8-sig")
    assert read_adapter("b", copy).fingerprint == original
    rewrite_config(copy, lora_alpha=9)
    assert read_adapter("a", copy).fingerprint != original
    retrained = tiny_adapter(tmp_path / "retrained", llama, seed=1, target_modules=ATTENTION)
    shutil.copy(lora / "adapter_config.json", retrained)
    assert read_adapter("a", retrained).fingerprint != original


def test_an_unknown_option_is_not_plain_lora(copy):
    rewrite_config(copy, some_future_option=None)
    assert read_adapter("a", copy).lora is not None
    rewrite_config(copy, some_future_option=True)
    assert read_adapter("a", copy).lora is None


def test_pickled_adapters_load_only_if_they_hold_tensors_alone(lora, copy):
    weights = load_file(lora / "adapter_model.safetensors")
    (copy / "adapter_model.safetensors").unlink()
    torch.save(weights, copy / "adapter_model.bin")
    np.testing.assert_equal(read_adapter("a", copy).lora, read_adapter("a", lora).lora)
    torch.save({**weights, "extra": copy}, copy / "adapter_model.bin")
    with pytest.raises(ModelLoadError, match="more than tensors"):
        read_adapter("a", copy)


@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_damaged_or_missing_file_is_one_line(file, copy):
    (copy / file).write_bytes((copy / file).read_bytes()[:100])
    with pytest.raises(ModelLoadError, match=r"^Adapter 'a' in .* is damaged .*$"):
        read_adapter("a", copy)
    (copy / file).unlink()
    with pytest.raises(ModelLoadError, match=f"lacks .*{file}"):
        read_adapter("a", copy)


def test_reading_a_lora_imports_no_torch(lora):
    code = (
        "import pathlib, sys; from openllm.weights.adapters import read_adapter;"
        "print(len(read_adapter('a', pathlib.Path(sys.argv[1])).lora), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, lora], text=True).split() == ["4", "False"]
