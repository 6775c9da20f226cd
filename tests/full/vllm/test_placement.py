"""What is decided before vLLM is imported: the split over GPUs, the host's environment, and early refusals."""

import json

import pytest

from openllm.backends.preflight import preflight
from openllm.backends.vllm.parallel import split_model
from openllm.backends.vllm.process import host_environment
from openllm.machine.devices import Machine
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError, UnsupportedError, ValidationError

LLAMA = {"num_attention_heads": 32, "num_key_value_heads": 8}
ODD = {"num_attention_heads": 9, "num_key_value_heads": 3}
MACHINE = Machine(cores=tuple(range(8)), num_cpus=8, gpus=("4", "5", "6"))


@pytest.mark.parametrize(
    ("settings", "num_gpus", "config", "sizes"),
    [
        ({}, 0, LLAMA, (1, 1)),
        ({}, 4, LLAMA, (4, 1)),
        ({}, 16, LLAMA, (16, 1)),
        ({}, 6, LLAMA, (2, 3)),
        ({}, 2, ODD, (1, 2)),
        ({"pipeline_parallel_size": 2}, 4, LLAMA, (2, 2)),
        ({"tensor_parallel_size": 1}, 4, LLAMA, (1, 1)),
        ({"pipeline_parallel_size": 2, "ray_address": "auto"}, 4, LLAMA, (4, 2)),
    ],
    ids=str,
)
def test_the_split(settings, num_gpus, config, sizes):
    assert split_model(EngineConfig(**settings), num_gpus, config) == sizes


def test_a_split_that_cannot_be():
    with pytest.raises(ValidationError, match="cannot be split 2 ways"):
        split_model(EngineConfig(tensor_parallel_size=2), 2, ODD)
    with pytest.raises(GpuNotAvailableError, match="needs 4 GPUs"):
        split_model(EngineConfig(tensor_parallel_size=2, pipeline_parallel_size=2), 2, LLAMA)


def test_only_several_machines_leave_loopback(monkeypatch):
    monkeypatch.setenv("VLLM_NO_USAGE_STATS", "0")
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    alone = host_environment(EngineConfig(device="0,2"), MACHINE, ["4", "6"])
    assert (alone["VLLM_HOST_IP"], alone["CUDA_VISIBLE_DEVICES"]) == ("127.0.0.1", "4,6")
    several = host_environment(EngineConfig(ray_address="head:6379"), MACHINE, MACHINE.gpus)
    assert (several.get("VLLM_HOST_IP"), several["RAY_ADDRESS"]) == (None, "head:6379")
    assert alone["VLLM_NO_USAGE_STATS"] == several["VLLM_NO_USAGE_STATS"] == "1"
    assert several["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


def test_threads_are_shared_among_the_workers(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert host_environment(EngineConfig(threads=6, tensor_parallel_size=2), MACHINE, [])["OMP_NUM_THREADS"] == "3"


@pytest.mark.parametrize(
    ("config", "settings", "words"),
    [
        ({"is_encoder_decoder": True}, {}, "no encoder-decoder"),
        ({}, {"runner": "fused"}, "does not support runner"),
        ({}, {"dtype": "int8"}, "no dtype"),
        ({}, {"kv_cache_dtype": "float16"}, "add --dtype float16"),
        ({}, {"quantize": "int8"}, "use fp8 or int4"),
        ({}, {"quantize": "awq"}, "needs a checkpoint"),
        ({"quantization_config": {"quant_method": "awq"}}, {"quantize": "int4"}, "already quantised"),
    ],
    ids=str,
)
def test_refusals_that_need_no_weights(tmp_path, config, settings, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=words):
        preflight("vllm", EngineConfig(**settings), tmp_path)
