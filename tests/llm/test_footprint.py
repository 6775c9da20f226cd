"""The estimate of a model's memory, against what loading it makes."""

import math
import shutil

import pytest
from safetensors import safe_open
from transformers import AutoModel

from openllm.embedding import Embedder
from openllm.engine.cache.needs import blocks_for, blocks_needed
from openllm.llm.footprint import estimate_footprint
from openllm.runners.fused import load_fused
from openllm.server.catalog.sizing import plan_share
from openllm_core import EngineConfig
from openllm_core.backend import ModelFiles
from tests.support.embedders import add_byte_tokenizer, add_pooling, load
from tests.support.families import QWEN3_5
from tests.support.models import SMOLLM, checkpoint
from tests.support.tiny import tiny_checkpoint

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 2048}


@pytest.mark.parametrize(
    ("architecture", "dtype", "quantize"),
    [("llama", "float32", None), ("llama", "bfloat16", "int4"), ("mixtral", "bfloat16", "int8")],
)
def test_it_is_close_to_the_packed_weights_and_the_cache(tmp_path, architecture, dtype, quantize):
    folder = tiny_checkpoint(tmp_path / "model", architecture, dtype=dtype, **SIZES)
    engine = EngineConfig(quantize=quantize, kv_cache_dtype="float16")
    footprint, runner = estimate_footprint(folder, engine), load_fused(ModelFiles(folder, tmp_path), engine, {})
    assert footprint.weights == pytest.approx(sum(array.nbytes for array in runner.weights.arrays.values()), rel=0.02)
    assert footprint.cache_bytes(500) == blocks_needed(runner.cache_needs, blocks_for(500)) * runner.block_bytes
    (bare := tmp_path / "bare").mkdir()
    shutil.copy(folder / "config.json", bare)
    assert estimate_footprint(bare, engine) == footprint


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("architecture", ["bert", "qwen3"])
def test_an_embedders_is_close_to_its_packed_weights(tmp_path, architecture, quantize):
    folder = tiny_checkpoint(tmp_path / "model", architecture, auto_class=AutoModel, dtype="bfloat16", **SIZES)
    load(Embedder, add_pooling(add_byte_tokenizer(folder), "mean"), tmp_path, quantize=quantize)
    footprint, (packed,) = estimate_footprint(folder, EngineConfig(quantize=quantize)), tmp_path.glob("*.packed")
    assert footprint.weights == pytest.approx(packed.stat().st_size, rel=0.02)
    assert (footprint.is_fused, footprint.context_length) == (True, 512)
    assert bool(footprint.cache_bytes(512)) == (architecture == "qwen3")


def test_an_image_tower_is_counted(tmp_path):
    real = checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct")
    folder = shutil.copytree(real, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    seeing = estimate_footprint(folder, EngineConfig())
    (folder / "preprocessor_config.json").unlink()
    blind = estimate_footprint(folder, EngineConfig())
    with safe_open(real / "model.safetensors", "numpy") as file:
        shapes = [
            file.get_slice(name).get_shape() for name in list(file.keys()) if "vision" in name or "connector" in name
        ]
    assert seeing.weights - blind.weights == pytest.approx(2 * sum(map(math.prod, shapes)), rel=0.01)
    assert seeing.working > blind.working


def test_a_hybrids_cache_gets_the_room_for_its_state(tmp_path):
    folder, engine = (
        tiny_checkpoint(tmp_path / "model", "qwen3_5_text", **QWEN3_5),
        EngineConfig(kv_cache_dtype="float32"),
    )
    runner = load_fused(ModelFiles(folder, tmp_path), engine, {})
    needed = blocks_needed(runner.cache_needs, blocks_for(500)) * runner.block_bytes
    assert needed <= estimate_footprint(folder, engine).cache_bytes(500) <= 1.2 * needed


def test_another_runner_widens_the_weights(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gpt2", dtype="bfloat16")
    footprint = estimate_footprint(folder, EngineConfig())
    assert (footprint.is_fused, footprint.weights) == (False, 2 * (folder / "model.safetensors").stat().st_size)
    assert (footprint.context_length, footprint.cache_bytes(16)) == (512, 16 * 2 * 2 * 64 * 4)


def test_a_small_budget_shortens_the_context_unless_that_was_asked_for():
    footprint = estimate_footprint(checkpoint(SMOLLM), EngineConfig())
    assert plan_share(footprint, EngineConfig(), 2**34).context_length == 8192
    budget = footprint.total(4096)
    assert plan_share(footprint, EngineConfig(), budget) == (budget, footprint.cache_bytes(4096), 4096)
    assert plan_share(footprint, EngineConfig(max_model_len=8192), budget).memory > budget
    assert plan_share(footprint, EngineConfig(), footprint.total(1024)).memory == footprint.total(2048)
