"""A `ModelSpec` as vLLM's engine arguments."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any, NoReturn, get_args

from vllm.config import CompilationMode, StructuredOutputsConfig, VllmConfig
from vllm.config.lora import MaxLoRARanks
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins

from openllm.backends.vllm.adapters import Adapters
from openllm.backends.vllm.messages import Load
from openllm.backends.vllm.parallel import split_model
from openllm.machine.memory import available_memory
from openllm.models.config_values import asked_length
from openllm.runners.seeing.checkpoints import loads_to_see
from openllm.weights.quantized_config import checkpoint_method
from openllm_core.backend import ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError, MissingDependencyError, UnsupportedError, ValidationError
from openllm_core.imports import pip_install
from openllm_core.json_files import read_json
from openllm_core.suggestions import did_you_mean

_MAX_LOGPROBS = 100
_NUM_GUESSES = 4
_MAX_CPU_CACHE_BYTES = 4 * 2**30
_LONGEST_THAT_FITS = -1


def engine_arguments(command: Load, adapters: Adapters) -> AsyncEngineArgs:
    spec, engine = command.spec, command.spec.engine
    config = _read_config(spec)
    on_cpu = _is_on_cpu(command)
    tensor_size, pipeline_size = split_model(engine, command.num_gpus, config)
    takes_images = command.has_tokenizer and loads_to_see(spec)
    arguments = AsyncEngineArgs(
        model=str(spec.files.path),
        runner="generate",
        trust_remote_code=spec.trust_remote_code,
        tokenizer_mode="hf",
        skip_tokenizer_init=not command.has_tokenizer,
        language_model_only=not takes_images,
        limit_mm_per_prompt={"video": 0, "audio": 0},
        # Its two halves take 4 GiB each, and would disagree after a request that we refuse once it is prepared.
        mm_processor_cache_gb=0,
        generation_config="vllm",  # The checkpoint's defaults are in each request already.
        seed=secrets.randbits(31),  # With vLLM's 0, every worker and every start would sample alike.
        dtype=_dtype(spec, on_cpu),
        quantization=_quantization(spec, config, on_cpu),
        max_model_len=_max_model_len(engine, config),
        max_num_seqs=engine.max_num_seqs,
        max_logprobs=_MAX_LOGPROBS,
        gpu_memory_utilization=engine.gpu_memory_utilization,
        kv_cache_memory_bytes=_kv_cache_bytes(engine, on_cpu),
        tensor_parallel_size=tensor_size,
        pipeline_parallel_size=pipeline_size,
        distributed_executor_backend="ray" if engine.ray_address else None,
        speculative_config=_speculation(spec),
        structured_outputs_config=StructuredOutputsConfig(backend="guidance"),  # llguidance, as on our own engine
        use_tqdm_on_load=False,
        disable_log_stats=True,  # Its periodic log. Our own recorder still hears of every step.
    )
    if adapters.ranks:
        arguments.enable_lora = True
        arguments.lora_target_modules = adapters.targets
        arguments.max_lora_rank = _lora_rank(max(adapters.ranks))
        # On a CPU, vLLM 0.32 applies the last slot's adapter to the rows that asked for none, so that slot stays empty.
        num_slots = len(adapters.ranks) + 1
        arguments.max_loras = num_slots if on_cpu else min(len(adapters.ranks), engine.max_num_seqs)
        arguments.max_cpu_loras = num_slots
    return _overridden(arguments, spec.loader_kwargs)


def check_stages(config: VllmConfig) -> None:
    """Uncompiled on a CPU, vLLM skips the warm-up that gives a stage its buffer, and dies at the first request."""
    is_eager = config.compilation_config.mode == CompilationMode.NONE
    is_staged = config.parallel_config.pipeline_parallel_size > 1
    if current_platform.is_cpu() and is_staged and is_eager:
        message = "On a CPU, vLLM runs no pipeline with adapters or without compiling: use --tensor-parallel-size."
        _refuse("pipeline_parallel_size", message)


def warnings_about(spec: ModelSpec, dtype: str, context_length: int) -> list[str]:
    """What vLLM chose that the user may not expect."""
    config, warnings = _read_config(spec), []
    if spec.engine.dtype == "auto" and dtype != "float32" and (stored := _stored_dtype(config)) not in (None, dtype):
        warnings.append(f"vLLM runs this {stored} checkpoint as {dtype}, which is less exact. --dtype sets another.")
    if spec.engine.max_model_len is None and context_length < (limit := config.get("max_position_embeddings", 0)):
        warnings.append(f"The context is {context_length} tokens and not {limit}. For more, raise kv_cache_size.")
    return warnings


def _read_config(spec: ModelSpec) -> Mapping[str, Any]:
    config = read_json(spec.files.path / "config.json")
    return {**config, **(config.get("text_config") or {})}


def _is_on_cpu(command: Load) -> bool:
    wants_cpu = command.spec.engine.device == ("cpu",)
    if current_platform.is_cpu():
        if command.spec.engine.device and not wants_cpu:
            _refuse("device", "This build of vLLM runs only on a CPU: leave out --device, or install PyPI's vllm.")
    elif wants_cpu:
        _refuse("device", "This build of vLLM does not run on a CPU: use --backend pt.")
    elif not current_platform.device_type:
        raise GpuNotAvailableError("vLLM finds no GPU, and this build of it needs one: use --backend pt.")
    return bool(current_platform.is_cpu())


def _stored_dtype(config: Mapping[str, Any]) -> str | None:
    return config.get("dtype") or config.get("torch_dtype")


def _dtype(spec: ModelSpec, on_cpu: bool) -> Any:
    """On a CPU vLLM would add up in 16 bits, where our other backends use 32. Its quantised kernels need 16."""
    engine = spec.engine
    is_quantized = engine.quantize or checkpoint_method(spec.files.path)
    return "float32" if engine.dtype == "auto" and on_cpu and not is_quantized else engine.dtype


def _quantization(spec: ModelSpec, config: Mapping[str, Any], on_cpu: bool) -> str | None:
    load_general_plugins()  # They add methods.
    asked = spec.engine.quantize
    method = "bitsandbytes" if asked == "int4" else asked or checkpoint_method(spec.files.path)
    if method == "bitsandbytes":
        if on_cpu:
            _refuse("quantize", "vLLM runs bitsandbytes only on a GPU: use --backend pt.")
        if method not in QUANTIZATION_METHODS:
            raise MissingDependencyError(
                f"vLLM needs a plug-in for bitsandbytes: run `{pip_install('vllm-bnb-plugin')}`."
            )
    if method == (config.get("quantization_config") or {}).get("quant_method"):
        return None  # vLLM then picks the fastest kernels for what the checkpoint holds.
    if method not in QUANTIZATION_METHODS:
        hint = did_you_mean(str(method), QUANTIZATION_METHODS) or f" Choose from {', '.join(QUANTIZATION_METHODS)}."
        _refuse("quantize", f"vLLM has no quantisation method {method!r}.{hint}")
    return method


def _max_model_len(engine: EngineConfig, config: Mapping[str, Any]) -> int:
    if engine.max_model_len is None:
        return _LONGEST_THAT_FITS
    is_stretched = config.get("rope_scaling") or (config.get("rope_parameters") or {}).get("factor")
    limit = None if is_stretched else config.get("max_position_embeddings")
    return asked_length(engine.max_model_len, limit or engine.max_model_len)


def _kv_cache_bytes(engine: EngineConfig, on_cpu: bool) -> int | None:
    if engine.kv_cache_size is not None:
        return int(engine.kv_cache_size)
    # vLLM would fill `gpu_memory_utilization` of the machine's own memory at the start.
    return min(available_memory() // 4, _MAX_CPU_CACHE_BYTES) if on_cpu else None


def _speculation(spec: ModelSpec) -> dict[str, Any] | None:
    guesses = {"num_speculative_tokens": _NUM_GUESSES}
    if spec.draft is not None:
        return {"method": "draft_model", "model": str(spec.draft.path), **guesses}
    if spec.engine.prompt_lookup:
        return {"method": "ngram", "prompt_lookup_min": 3, "prompt_lookup_max": 5, **guesses}
    return None


def _lora_rank(needed: int) -> Any:
    ranks = get_args(MaxLoRARanks)
    if needed > max(ranks):
        _refuse("adapter_map", f"An adapter has rank {needed}, and vLLM takes {max(ranks)} at most: use --backend pt.")
    return min(rank for rank in ranks if rank >= needed)


def _overridden(arguments: AsyncEngineArgs, keywords: Mapping[str, Any]) -> AsyncEngineArgs:
    known = {field.name for field in dataclasses.fields(arguments)}
    for name in sorted(keywords.keys() - known):
        message = f"import_kwargs holds {name!r}, which is none of vLLM's engine arguments.{did_you_mean(name, known)}"
        raise ValidationError(message, param="import_kwargs")
    return dataclasses.replace(arguments, **keywords)


def _refuse(param: str, message: str) -> NoReturn:
    raise UnsupportedError(message, param=param)
