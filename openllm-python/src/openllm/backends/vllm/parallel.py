"""How a model is split over GPUs."""

from collections.abc import Mapping
from typing import Any

from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError, ValidationError


def split_model(engine: EngineConfig, num_gpus: int, config: Mapping[str, Any]) -> tuple[int, int]:
    """The tensor and the pipeline parallel size. `num_gpus` are on this machine, and `config` is the checkpoint's."""
    tensor_size, num_stages = engine.tensor_parallel_size, engine.pipeline_parallel_size
    if tensor_size is None:
        # Over several machines, the stages are the machines.
        room = max(num_gpus if engine.ray_address else num_gpus // num_stages, 1)
        tensor_size = max(size for size in range(1, room + 1) if room % size == 0 and _divides_heads(size, config))
        num_stages *= room // tensor_size  # Stages can use the GPUs that the heads cannot.
    elif not _divides_heads(tensor_size, config):
        raise ValidationError(
            f"The model's attention heads cannot be split {tensor_size} ways: choose another --tensor-parallel-size, "
            "or use --pipeline-parallel-size.",
            param="tensor_parallel_size",
        )
    if 0 < num_gpus < tensor_size * num_stages and not engine.ray_address:
        raise GpuNotAvailableError(
            f"The split needs {tensor_size * num_stages} GPUs and this worker has {num_gpus}: lower the parallel "
            "sizes, give it more with --workers-per-resource conserved, or add machines with --ray-address."
        )
    return tensor_size, num_stages


def _divides_heads(size: int, config: Mapping[str, Any]) -> bool:
    num_heads = config.get("num_attention_heads") or config.get("n_head") or size
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    return bool(num_heads % size == 0 and (num_kv_heads % size == 0 or size % num_kv_heads == 0))
