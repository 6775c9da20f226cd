"""How a model is loaded and run. None of this changes from one request to the next."""

from typing import Literal

import attrs

from openllm_core.conversion import ByteSize
from openllm_core.fields import setting
from openllm_core.settings import Settings

_DTYPE_SYNONYMS = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}


def _dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return _DTYPE_SYNONYMS.get(name, name)


def _device_names(devices: object) -> list[str]:
    given = devices if isinstance(devices, list | tuple) else [devices]
    return [name.strip() for item in given for name in str(item).split(",") if name.strip()]


@attrs.frozen(init=False)
class EngineConfig(Settings):
    """The settings of a backend."""

    dtype: str = setting(
        "auto",
        "The weights' type: auto, float32, float16, bfloat16, or one of the backend's own.",
        aliases=("torch_dtype",),
        prepare=_dtype_name,
    )
    quantize: str | None = setting(
        None,
        "int8 or int4 quantises the weights at load. gptq, awq or squeezellm insists on such a checkpoint.",
        aliases=("quantise",),
        flags=("--quantize", "--quantise"),
    )
    runner: Literal["auto", "fused", "paged", "plain"] = setting(
        "auto", "How the pt backend computes a step. auto takes the fastest that fits the model."
    )
    threads: int | None = setting(None, "CPU threads for each worker. Unset, all the cores it may use.", minimum=1)
    device: tuple[str, ...] = setting(
        (), "The GPUs to use, by index or UUID, or all, or cpu. Unset, those that are visible.", prepare=_device_names
    )
    max_model_len: int | None = setting(
        None, "The most tokens in a request, prompt and output together. Unset, the model's context.", minimum=2
    )
    kv_cache_size: ByteSize | None = setting(
        None, "The most memory for the KV cache, such as 2GiB. Unset, it follows the free memory.", above=0
    )
    kv_cache_dtype: Literal["auto", "float16", "float32"] = setting("auto", "The type of cached keys and values.")
    disk_cache_size: ByteSize | None = setting(
        None, "Keep up to this much of past prompts on disk, such as 10GiB, to outlast a restart. Unset, none.", above=0
    )
    max_num_seqs: int = setting(64, "The most sequences that run at once.", minimum=1)
    max_queue: int = setting(512, "The most sequences that wait. Further requests are refused.", minimum=0)
    prompt_lookup: bool | None = setting(
        None, "Guess tokens from the prompt and check them. The output stays the same. Unset, on, but off with vllm."
    )
    gpu_memory_utilization: float = setting(0.9, "The share of each GPU's memory to use.", above=0, maximum=1)
    tensor_parallel_size: int | None = setting(
        None, "Split each layer over this many GPUs, with vllm. Unset, all of a worker's.", minimum=1
    )
    pipeline_parallel_size: int = setting(1, "Split the layers into this many stages.", minimum=1)
    ray_address: str | None = setting(
        None, "A running Ray cluster, for --replicas or for vllm over several machines.", metavar="HOST:PORT"
    )
