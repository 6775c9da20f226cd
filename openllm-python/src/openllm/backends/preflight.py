"""What a backend cannot do, as far as that is known before any weights are downloaded."""

from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from openllm.backends.ctranslate.architectures import check_for_ctranslate
from openllm.backends.gguf_choice import why_not_on_pt
from openllm.backends.keras import architectures as keras_architectures
from openllm.machine.gpus import is_named
from openllm.store.folders import is_gguf
from openllm.weights.quantized_config import AT_LOAD, METHODS, check_quantize, checkpoint_method
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

_TORCH_ONLY = {"draft_model", "adapter_map", "load_model", "device_map", "import_kwargs", "runner", "disk_cache_size"}
_ONE_DEVICE = {"tensor_parallel_size", "pipeline_parallel_size", "ray_address"}
_KERAS = ("flax", "tf")
_LACKS = {
    "pt": {"ray_address"},
    **dict.fromkeys(_KERAS, _TORCH_ONLY | _ONE_DEVICE | {"quantize", "kv_cache_dtype"}),
    "vllm": {"load_model", "device_map", "runner", "disk_cache_size"},
    "ggml": _TORCH_ONLY | _ONE_DEVICE,
    "ctranslate": _TORCH_ONLY | _ONE_DEVICE | {"kv_cache_size", "kv_cache_dtype"},
}
_DTYPES = {
    **dict.fromkeys(_KERAS, keras_architectures.DTYPES),
    "vllm": ("float32", "float16", "bfloat16"),
    "pt": ("float32", "float16", "bfloat16"),
    "ctranslate": (
        *("float32", "float16", "bfloat16", "int16"),
        *("int8", "int8_float32", "int8_float16", "int8_bfloat16"),
    ),
}


def preflight(
    backend: str,
    engine: EngineConfig,
    path: Path | None = None,
    others: Collection[str] = (),
    *,
    trust_remote_code: bool = False,
) -> None:
    """`path` is a GGUF file, which need not be there yet, or a folder that may hold only its `config.json`.

    `others` names what else the user has set, such as `draft_model` or `load_model`.
    """
    _check_options(backend, engine, others)
    if path is None:
        return
    _check_checkpoint(backend, path, engine)
    if is_gguf(path):
        _check_gguf(backend, path, engine, others)
    elif backend == "pt" and "load_model" not in others:
        from openllm.backends.pt.preflight import check_for_pt, fuses_small_floats  # They bring NumPy.

        has_keywords = bool({"device_map", "import_kwargs"}.intersection(others))
        if engine.quantize not in AT_LOAD or has_keywords or not fuses_small_floats(path, engine):
            check_quantize(path, engine.quantize, on_gpu=is_named(engine.device) and engine.device != ("cpu",))
        if not has_keywords:  # A loader's keywords may override the config.
            check_for_pt(path, engine, trust_remote_code=trust_remote_code)


def _check_options(backend: str, engine: EngineConfig, others: Collection[str]) -> None:
    given = {*others, *engine.changed_fields()} - (
        {"tensor_parallel_size"} if engine.tensor_parallel_size == 1 else set()
    )
    for name in sorted(given & _LACKS.get(backend, set())):
        cure = "--replicas or --backend vllm" if name == "ray_address" else "--backend pt"
        _refuse(name, f"The {backend} backend does not support {name}: leave it out, or use {cure}.")
    if engine.runner == "plain" and "disk_cache_size" in given:
        _refuse("disk_cache_size", "Only the fused runner keeps prompts on disk: leave out --disk-cache-size.")
    if backend == "ggml":
        _refuse_other_types(given)
    if backend in _DTYPES and engine.dtype not in ("auto", *_DTYPES[backend]):
        _refuse("dtype", f"The {backend} backend has no dtype {engine.dtype!r}: use {', '.join(_DTYPES[backend])}.")
    if backend == "ctranslate" and engine.quantize not in (None, "int8"):
        _refuse("quantize", f"The ctranslate backend cannot quantize to {engine.quantize}: use int8, or --backend pt.")


def _check_checkpoint(backend: str, path: Path, engine: EngineConfig) -> None:
    if is_gguf(path):
        if backend in (*_KERAS, "vllm", "ctranslate"):
            _refuse("backend", f"The {backend} backend cannot read a GGUF file: leave out --backend.")
    elif backend == "ggml":
        _refuse("backend", "The ggml backend reads only GGUF: give a .gguf file or repo:quant, or use --backend pt.")
    elif backend in _KERAS:
        keras_architectures.check_checkpoint(path, read_json(path / "config.json"), engine.dtype)
    elif backend == "ctranslate":
        check_for_ctranslate(path)
    elif backend == "vllm":
        _check_for_vllm(path, engine)


def _check_gguf(backend: str, path: Path, engine: EngineConfig, others: Collection[str]) -> None:
    if backend != "pt":
        return
    _refuse_other_types(engine.changed_fields())
    splits = {name for name in _ONE_DEVICE - {"ray_address"} if getattr(engine, name) not in (None, 1)}
    for name in sorted({*others, *splits} - {"draft_model", "adapter_map"}):
        _refuse(name, f"A GGUF file runs on the fused runner, which does not support {name}: leave it out.")
    if engine.runner not in ("auto", "fused"):
        _refuse("runner", "Of pt's runners only the fused one reads a GGUF file: leave runner at auto.")
    if is_named(engine.device) and engine.device != ("cpu",):
        _refuse("device", "The pt backend runs a GGUF file on the CPU only: leave out --device, or use --backend ggml.")
    if reason := why_not_on_pt(path):
        _refuse("backend", f"The pt backend cannot run {path}, since {reason}: use --backend ggml.")


def _refuse_other_types(given: Collection[str]) -> None:
    for name in sorted({"dtype", "quantize"}.intersection(given)):
        _refuse(name, f"A GGUF file's weights have their type already: leave out {name}, and choose the file.")


def _check_for_vllm(folder: Path, engine: EngineConfig) -> None:
    if read_json(folder / "config.json").get("is_encoder_decoder"):
        _refuse("backend", "vLLM runs no encoder-decoder for text: use --backend pt.")
    if (cached := engine.kv_cache_dtype) not in ("auto", engine.dtype):
        _refuse("kv_cache_dtype", f"vLLM caches keys and values in the weights' type: add --dtype {cached}.")
    if "squeezellm" in (engine.quantize, checkpoint_method(folder)):
        _refuse("quantize", "vLLM no longer runs SqueezeLLM checkpoints: use --backend pt.")
    # vLLM judges its own names, and the kinds of GPTQ and AWQ that it runs. What is left is wrong on any backend.
    if engine.quantize in (*AT_LOAD, *METHODS) and engine.quantize != checkpoint_method(folder):
        check_quantize(folder, engine.quantize)
    if engine.quantize == "int8":
        cure = "use fp8 or int4, a checkpoint stored in 8 bits, or --backend pt"
        _refuse("quantize", f"vLLM cannot quantise to int8 at load: {cure}.")


def _refuse(param: str, message: str) -> NoReturn:
    raise UnsupportedError(message, param=param)
