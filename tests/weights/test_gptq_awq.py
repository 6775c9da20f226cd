"""GPTQ and AWQ checkpoints on each runner, against transformers on a float32 twin that has the same weights."""

import contextlib
import json
import subprocess
import sys

import attrs
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from openllm import LLM
from openllm.runners.choose import choose_runner
from openllm.runners.pytorch.quantized_linear import QuantizedLinear
from openllm.weights.adapters import read_adapter
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.gptq_awq import GroupedMatrix
from openllm.weights.quantized_config import Quantization, check_quantize, read_quantization
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.support.backends import complete, open_backend
from tests.support.exactness import Harness, alone, chunked, mixed_adapters, reference_model
from tests.support.models import SMOLLM
from tests.support.quantized import quantize_checkpoint, rewrite
from tests.support.tiny import tiny_adapter

ROUNDED_ACTIVATIONS = 0.03
ODD_SIZES = {"hidden_size": 160, "intermediate_size": 256, "head_dim": 24, "attention_bias": True}
"""Groups of 64 or 128 end short, and queries, keys and values end within a panel."""
WITH_HEAD = r"\.layers\.|lm_head"
VARIANTS = {
    "gptq": ("gptq", {}),
    "v2": ("gptq", {"checkpoint_format": "gptq_v2", "group_size": 64}),
    "symmetric": ("gptq", {"sym": True, "group_size": 96}),
    "act-order": ("gptq", {"desc_act": True, "group_size": 128}),
    "whole-rows": ("gptq", {"group_size": -1}),
    "8-bits": ("gptq", {"bits": 8, "group_size": 128, "desc_act": True}),
    "dynamic": ("gptq", {"only": r"attn|0\.mlp|lm_head", "own": {"down|lm_head": {"bits": 8, "group_size": 64}}}),
    "awq": ("awq", {"only": WITH_HEAD}),
    "awq-bfloat16": ("awq", {"group_size": 128, "scales_dtype": ml_dtypes.bfloat16}),
}


@pytest.fixture(scope="module")
def odd_llama(tiny):
    return tiny("llama", num_attention_heads=2, num_key_value_heads=1, **ODD_SIZES)


@pytest.fixture
def quantized(tmp_path):
    return lambda source, method, **settings: quantize_checkpoint(source, tmp_path, method, **settings)


@pytest.fixture
def run(make_spec):
    """Loads a checkpoint, holds its logits against its twin's, and returns what was chosen."""

    def run(path, twin, scenario=alone, adapters=None, **engine):
        read = {name: read_adapter(name, folder) for name, folder in (adapters or {}).items()}
        chosen = choose_runner(make_spec(path, **engine), read)
        scenario(Harness(chosen.runner, twin, adapters=adapters, tolerance=ROUNDED_ACTIVATIONS))
        return chosen

    return run


@pytest.mark.parametrize(("method", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_each_variant_is_unpacked_exactly_and_runs_on_both_runners(method, settings, odd_llama, quantized, run):
    path, twin = quantized(odd_llama, method, **settings)
    expected = load_file(twin / "model.safetensors")
    matrices = FolderCheckpoint(path).quantized
    assert len(matrices) >= 12
    for name, matrix in matrices.items():
        np.testing.assert_array_equal(
            np.concatenate([*matrix.widened_slabs(range(matrix.width))]), expected[f"{name}.weight"]
        )
    assert run(path, twin, quantize=method).name == "fused"
    model = run(path, twin, runner="paged").model
    assert {name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)} == set(matrices)


def test_a_zero_point_that_is_off_by_one_would_be_noticed(odd_llama, quantized, run):
    path, twin = quantized(odd_llama, "gptq", sym=True)
    rewrite(path, lambda tensors: tensors["model.layers.1.mlp.down_proj.qzeros"].__isub__(0x11111111))
    with pytest.raises(AssertionError, match="is off by"):
        run(path, twin)


@pytest.mark.parametrize(
    ("architecture", "sizes", "method", "runner"),
    [
        ("phi3", {"hidden_size": 96, "num_attention_heads": 16}, "awq", "fused"),  # Its values begin within a word.
        ("phi3", {}, "gptq", "fused"),
        ("opt", {}, "awq", "paged"),
        ("gpt2", {}, "gptq", "paged"),
        ("mixtral", {"num_experts_per_tok": 4}, "awq", "fused"),  # All of them, as a rounding can change a choice.
        ("mixtral", {"num_experts_per_tok": 4}, "gptq", "fused"),
        ("olmoe", {"num_experts_per_tok": 4}, "awq", "paged"),
        ("bloom", {}, "gptq", "plain"),
    ],
)
def test_other_architectures(architecture, sizes, method, runner, tiny, quantized, run):
    assert run(*quantized(tiny(architecture, **sizes), method), chunked).name == runner


@pytest.mark.parametrize(
    "settings",
    [
        {"desc_act": True, "own": {"k_proj": {"desc_act": 2}}},
        {"own": {"up_proj": {"bits": 8}}},
        {"only": r"q_proj|mlp"},
    ],
    ids=["orders", "bits", "partly-quantised"],
)
def test_the_modules_of_one_product_may_differ(settings, tiny, quantized, run):
    assert run(*quantized(tiny("llama"), "gptq", **settings)).name == "fused"


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("runner", ["fused", "paged", "plain"])
def test_loras_on_top(runner, tiny, quantized, run, tmp_path):
    path, twin = quantized(tiny("llama"), "gptq", desc_act=True)
    run(path, twin, mixed_adapters, {"a": tiny_adapter(tmp_path / "a", twin)}, runner=runner)


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_a_checkpoint_as_autogptq_wrote_it(runner, tiny, quantized, run):
    """Its settings and its weights have files of their own, every layer has a bias, and early ones have no g_idx."""
    path, twin = quantized(tiny("llama"), "gptq")
    config = json.loads((path / "config.json").read_text())
    (path / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 32}), encoding="utf-8-sig")
    (path / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))

    def age(tensors):
        for module in [name.removesuffix(".g_idx") for name in tensors if name.endswith(".g_idx")]:
            del tensors[f"{module}.g_idx"]
            tensors[f"{module}.bias"] = np.zeros_like(tensors[f"{module}.scales"][0])

    rewrite(path, age)
    (path / "model.safetensors").rename(path / "gptq_model-4bit-32g.safetensors")
    run(path, twin, runner=runner)


def test_a_scalar_that_an_older_transformers_saved_is_passed_over(tiny, quantized, run):
    path, twin = quantized(tiny("gpt_neox"), "gptq")
    buffers = {"gpt_neox.layers.0.attention.masked_bias": np.array(-1e9, np.float32)}
    rewrite(path, lambda tensors: tensors.update(buffers))
    run(path, twin)


def test_awqs_scaled_activations(tiny, quantized, run):
    path, twin = quantized(tiny("gpt_neox"), "awq")
    mlp, scales = "gpt_neox.layers.0.mlp", np.linspace(0.2, 3, 96, dtype=np.float32)
    rewrite(path, lambda tensors: tensors.update({f"{mlp}.act.scales": scales}))
    rewrite(twin, lambda tensors: tensors[f"{mlp}.dense_4h_to_h.weight"].__itruediv__(scales))
    run(path, twin)


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_weights_are_packed_once(runner, tiny, quantized, run, monkeypatch):
    checkpoints = quantized(tiny("llama"), "awq")
    run(*checkpoints, runner=runner)
    monkeypatch.delattr(GroupedMatrix, "slabs")
    run(*checkpoints, runner=runner)


def test_the_fused_runner_needs_no_torch(tiny, quantized):
    path, _ = quantized(tiny("llama", tokenizer=SMOLLM), "gptq", desc_act=True)
    program = """
import sys, openllm
openllm.LLM(sys.argv[1], device="cpu").generate("Hello", max_new_tokens=2)
sys.exit("torch" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program, path], check=True)


@pytest.mark.parametrize("quantize", ["awq", "int8"])
def test_an_awq_opt_as_the_draft_of_an_awq_or_int8_target(quantize, tiny, tmp_path):
    model = reference_model(tiny("opt", num_hidden_layers=12, tie_word_embeddings=False))
    for layer in model.model.decoder.layers[1:]:  # The later layers matter little, so the first is a fair draft.
        for weight in (*layer.self_attn.out_proj.parameters(), *layer.fc2.parameters()):
            weight.data *= 0.05
    model.save_pretrained(target := tmp_path / "deep")
    del model.model.decoder.layers[1:]
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path / "shallow")
    draft, _ = quantize_checkpoint(tmp_path / "shallow", tmp_path / "draft", "awq")
    if quantize == "awq":
        target, _ = quantize_checkpoint(target, tmp_path / "target", "awq")

    def generate(**options):
        backend = open_backend(target, tmp_path / "cache", quantize=quantize, prompt_lookup=False, **options)
        with contextlib.closing(backend):
            return complete(backend, list(range(5, 25)), max_new_tokens=16), backend.stats()

    (expected, _), (drafted, stats) = generate(), generate(draft=draft)
    assert drafted == expected
    assert stats.num_accepted_draft_tokens > 0


@pytest.mark.parametrize(
    ("tensor", "change", "words"),
    [
        ("scales", lambda scales: scales.astype(np.float32) * 1.0001, "float16 scales"),
        ("scales", lambda scales: scales[:1], "shapes"),
        ("qweight", lambda words: words[:-1], "shapes"),
        ("qweight", lambda words: words.astype(np.int16), "int32"),
        ("g_idx", lambda groups: np.maximum(groups, np.arange(len(groups)) > 5), "groups"),
        ("g_idx", lambda groups: groups + 7, "groups"),
    ],
)
@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_tensors_that_cannot_be_run_exactly_stop_the_load(tensor, change, words, runner, tiny, quantized, make_spec):
    path, _ = quantized(tiny("llama"), "gptq")
    name = f"model.layers.1.mlp.down_proj.{tensor}"
    rewrite(path, lambda tensors: tensors.update({name: change(tensors[name])}))
    with pytest.raises(ModelLoadError, match=f"down_proj.*{words}|{words}.*down_proj"):
        choose_runner(make_spec(path, runner=runner), {})


def test_a_gpu_is_pointed_to_vllm(tiny, quantized, make_spec):
    spec = attrs.evolve(make_spec(quantized(tiny("llama"), "awq")[0]), loader_kwargs={"device_map": "cuda:0"})
    with pytest.raises(UnsupportedError, match="--backend vllm"):
        choose_runner(spec, {})


def test_training_is_refused(tiny, quantized):
    path, _ = quantized(tiny("llama", tokenizer=SMOLLM), "awq")
    with pytest.raises(UnsupportedError, match="train on the unquantised model"):
        LLM(str(path), device="cpu").prepare_for_training("lora")


@pytest.fixture
def configured(tmp_path):
    """Gives a folder without weights."""

    def write(settings, **files):
        for name, content in {"config": {"quantization_config": settings}, **files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(content))
        return tmp_path

    return write


def test_autoawqs_own_file_is_read(configured):
    folder = configured(None, quant_config={"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True})
    assert check_quantize(folder, "awq") == Quantization("awq", "gemm", 4, 64)


def test_the_format_may_stand_in_the_older_file_alone(configured):
    folder = configured({"quant_method": "gptq", "bits": 8}, quantize_config={"bits": 8, "format": "gptq_v2"})
    assert read_quantization(folder) == Quantization("gptq", "gptq_v2", 8, 128)


@pytest.mark.parametrize(
    ("settings", "quantize", "words"),
    [
        ({"quant_method": "gptq", "bits": 3}, None, "3 bits"),
        ({"quant_method": "gptq", "dynamic": {"-:a": {"bits": 3}, "+:b": {"bits": 2}}}, None, "2 bits"),
        ({"quant_method": "gptq", "group_size": 16}, None, "group_size 16"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, None, "marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, None, "marlin"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, None, "int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, None, "rotation"),
        ({"quant_method": "awq", "version": "GEMV"}, None, "gemv"),
        ({"quant_method": "awq", "backend": "llm-awq"}, None, "llm-awq"),
        ({"quant_method": "awq", "bits": 8}, None, "8 bits"),
        ({"quant_method": "gptq"}, "int8", "already quantised by gptq"),
        ({"quant_method": "gptq"}, "awq", "already quantised by gptq"),
        (None, "gptq", "make one with GPTQModel"),
        (None, "int3", "int8, int4, gptq, awq"),
    ],
    ids=str,
)
def test_it_is_refused_by_name_from_the_config_alone(settings, quantize, words, configured):
    with pytest.raises(UnsupportedError, match=words):
        check_quantize(configured(settings), quantize)
