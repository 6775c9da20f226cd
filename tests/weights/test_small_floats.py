"""FP8 and MXFP4 checkpoints on the fused runner, against transformers on a float32 twin that has the same weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from openllm.models.reading import read_architecture
from openllm.runners.choose import choose_runner
from openllm.runners.fused import load_fused
from openllm.weights.folder import FolderCheckpoint
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.support.exactness import Harness, alone, chunked, reference_model
from tests.support.families import family_checkpoint


def compressed(strategy, **more):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy, **more}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


WHOLE = 10**6
FP8 = {
    "blocks": ({"quant_method": "fp8", "weight_block_size": [16, 32]}, "weight_scale_inv", (16, 32)),
    "one scale": ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", (WHOLE, WHOLE)),
    "channels": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, WHOLE)),
    "compressed channels": (compressed("channel"), "weight_scale", (1, WHOLE)),
    "compressed blocks": (compressed("block", block_structure=[32, 16]), "weight_scale", (32, 16)),
}
"""The config, the name of the scales, and the outputs and inputs that share one."""


def with_twin(source, tensors, twin_tensors, settings):
    path = shutil.copytree(source, source.with_name("quantized"))
    save_file(tensors, path / "model.safetensors")
    save_file(twin_tensors, source / "model.safetensors")
    config = json.loads((path / "config.json").read_text())
    (path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return path, source


def fp8_checkpoint(source, kind):
    settings, scales_name, (height, width) = FP8[kind]
    tensors, twin = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name, weight in list(tensors.items()):
        if weight.ndim == 2 and ".layers." in name and ".gate." not in name:
            rows, columns = torch.arange(weight.shape[0]) // height, torch.arange(weight.shape[1]) // width
            scales = (1 + 3 * torch.rand(int(rows[-1]) + 1, int(columns[-1]) + 1)) * weight.abs().max() / 448
            tensors[name] = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
            twin[name] = tensors[name].float() * scales[rows][:, columns]
            tensors[name.replace("weight", scales_name)] = scales.squeeze() if height == WHOLE else scales
            tensors[name.replace("weight", "activation_scale")] = torch.ones(())
    return with_twin(source, tensors, twin, settings)


@pytest.fixture
def mxfp4(tmp_path):
    """Every expert is chosen, so that rounding the activations cannot tip a choice."""
    source = family_checkpoint(
        tmp_path / "model", "gpt_oss", hidden_size=96, intermediate_size=32, num_experts_per_tok=5
    )
    tensors, twin = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        count, depth, width = tensors.pop(name).shape
        blocks = torch.randint(256, (count, width, depth // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        twin[name] = convert_moe_packed_tensors(blocks, scales).float()
    return with_twin(source, tensors, twin, {"quant_method": "mxfp4"})


def check(spec, twin, tolerance):
    chosen = choose_runner(spec, {})
    assert chosen.name == "fused"
    harness = Harness(chosen.runner, twin, tolerance=tolerance, references={None: reference_model(twin)})
    alone(harness)
    chunked(harness)


@pytest.mark.parametrize("kind", FP8)
@pytest.mark.parametrize("name", ["ministral3, multimodal", "qwen3_moe"])
def test_fp8_is_computed_exactly(name, kind, tmp_path, make_spec):
    path, twin = fp8_checkpoint(family_checkpoint(tmp_path / "model", name), kind)
    check(make_spec(path, kv_cache_dtype="float32"), twin, 1e-5)


def test_fp8_takes_a_byte_a_weight_and_can_be_quantised(tmp_path, make_spec):
    path, twin = fp8_checkpoint(
        family_checkpoint(tmp_path / "model", "llama", hidden_size=512, intermediate_size=1024), "channels"
    )
    check(make_spec(path), twin, 2e-3)
    (packed,) = tmp_path.glob("cache/*.packed")
    assert packed.stat().st_size < 1.1 * (path / "model.safetensors").stat().st_size
    check(make_spec(path, quantize="int8"), twin, 0.05)


def test_scales_for_an_fp8_cache_are_passed_over(tmp_path, make_spec):
    path, twin = fp8_checkpoint(family_checkpoint(tmp_path / "model", "llama"), "one scale")
    names = ("q_scale", "k_scale", "v_scale", "kv_scale", "k_proj.output_scale")
    scales = {f"model.layers.0.self_attn.{name}": torch.ones(()) for name in names}
    save_file(load_file(path / "model.safetensors") | scales, path / "model.safetensors")
    check(make_spec(path, kv_cache_dtype="float32"), twin, 1e-5)


def test_scales_that_do_not_fit_are_named(tmp_path, make_spec):
    path, _ = fp8_checkpoint(family_checkpoint(tmp_path / "model", "llama"), "blocks")
    tensors = load_file(path / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight_scale_inv"] = torch.ones(5, 2)
    save_file(tensors, path / "model.safetensors")
    with pytest.raises(ModelLoadError, match=r"scales of model\.layers\.1\.mlp\.up_proj"):
        choose_runner(make_spec(path), {})


def test_integer_compressed_tensors_are_left_to_another_runner(tmp_path, make_spec):
    path, _ = fp8_checkpoint(family_checkpoint(tmp_path / "model", "llama"), "compressed channels")
    (path / "config.json").write_text((path / "config.json").read_text().replace('"float"', '"int"'))
    spec = make_spec(path)
    with pytest.raises(UnsupportedError, match="quantization_config"):
        load_fused(spec.files, spec.engine, {})


def test_mxfp4_experts_keep_the_values_that_transformers_gives_them(mxfp4):
    naming = read_architecture(FolderCheckpoint(mxfp4[0]).config).naming
    ours, twin = (FolderCheckpoint(path, naming) for path in mxfp4)
    assert len(ours.quantized) == 2 * 5 * 3
    for module, matrix in ours.quantized.items():
        np.testing.assert_array_equal(*matrix.widened_slabs(range(matrix.shape[0])), twin.read(f"{module}.weight"))


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 0.01), ("int8", 0.05)])
def test_mxfp4_is_computed_at_four_bits(quantize, tolerance, mxfp4, make_spec, tmp_path):
    check(make_spec(mxfp4[0], quantize=quantize), mxfp4[1], tolerance)
    (packed,) = tmp_path.glob("cache/*.packed")
    assert packed.stat().st_size < 1.2 * (mxfp4[0] / "model.safetensors").stat().st_size
