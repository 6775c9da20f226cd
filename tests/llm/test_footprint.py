"""The estimate of a model's memory, against what loading it makes."""

import shutil

import pytest

from openllm.engine.cache.needs import blocks_for, blocks_needed
from openllm.llm.footprint import estimate_footprint
from openllm.runners.fused import load_fused
from openllm.server.catalog.sizing import plan_share
from openllm_core import EngineConfig
from openllm_core.backend import ModelFiles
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
