"""What a backend cannot do, as far as that is known before any weights are downloaded."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from openllm.backends.keras import architectures as keras_architectures
from openllm.backends.vllm.preflight import check_for_vllm
from openllm.engine.quantized_config import check_quantize, checkpoint_method
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

_TORCH_ONLY = {"draft_model", "adapter_map", "load_model", "device_map", "import_kwargs", "runner"}
_ONE_DEVICE = {"tensor_parallel_size", "pipeline_parallel_size"}
_KERAS = ("flax", "tf")
_LACKS = {
    **dict.fromkeys(_KERAS, _TORCH_ONLY | _ONE_DEVICE | {"quantize", "kv_cache_dtype"}),
    "vllm": {"load_model", "device_map", "runner"},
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
_WITHOUT_TORCH = ("llama", "mistral", "phi3", "qwen2", "qwen3", "smollm3")
"""The fused runner's architectures, for which transformers is not imported only to hear that it knows them."""
_USE_INT4 = "use --quantize int4 on the unquantised model, or a GGUF file"

_USUAL_ROPE = {"rope_theta": 10000, "rope_type": "default"}
_USUAL_SCALES = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "layer_norm_epsilon": 1e-5}
_SILU: Mapping[str, Any] = {"hidden_act": "silu"}
CTRANSLATE_ARCHITECTURES: Mapping[str, Mapping[str, Any]] = {
    "bart": {},
    "bloom": {"apply_residual_connection_post_layernorm": False},
    "codegen": {},
    "falcon": _USUAL_ROPE,
    "gemma": _USUAL_ROPE | {"attention_bias": False},
    "gemma2": _USUAL_ROPE | {"attention_bias": False},
    "gemma3_text": {"attention_bias": False},
    "gpt2": _USUAL_SCALES,
    "gpt_bigcode": {"scale_attn_weights": True, "multi_query": True},
    "gpt_neox": _USUAL_ROPE | {"rotary_emb_base": 10000},
    "gptj": {},
    "llama": {**_SILU, "head_dim": None, "attention_bias": False, "mlp_bias": False},
    "mistral": {**_SILU, "sliding_window": None},
    "mt5": {},
    "opt": {},
    "pegasus": {},
    "phi3": {**_SILU, "head_dim": None, "sliding_window": None},
    "qwen2": {**_SILU, "head_dim": None, "use_sliding_window": False},
    "qwen3": {**_SILU, "use_sliding_window": False, "attention_bias": False},
    "t5": {},
    "umt5": {},
}
"""Those that are tested against transformers, each with the values that CTranslate2 assumes whatever a config says."""


def check_options(backend: str, engine: EngineConfig, others: Collection[str] = ()) -> None:
    """`others` names what else the user has set, such as `draft_model`."""
    if engine.quantize == "squeezellm":
        _refuse("quantize", f"SqueezeLLM has no maintained runtime, so its models cannot run: {_USE_INT4}.")
    given = {*others, *engine.changed_fields()} - (
        {"tensor_parallel_size"} if engine.tensor_parallel_size == 1 else set()
    )
    for name in sorted(given & _LACKS.get(backend, set())):
        _refuse(name, f"The {backend} backend does not support {name}: leave it out, or use --backend pt.")
    if backend == "ggml":
        for name in sorted(given & {"dtype", "quantize"}):
            _refuse(name, f"A GGUF file's weights have their type already: leave out {name}, and choose the file.")
    if backend in _DTYPES and engine.dtype not in ("auto", *_DTYPES[backend]):
        _refuse("dtype", f"The {backend} backend has no dtype {engine.dtype!r}: use {', '.join(_DTYPES[backend])}.")
    if backend == "ctranslate" and engine.quantize not in (None, "int8"):
        _refuse("quantize", f"The ctranslate backend cannot quantize to {engine.quantize}: use int8, or --backend pt.")


def check_checkpoint(backend: str, path: Path, engine: EngineConfig, *, has_own_loader: bool = False) -> None:
    """`path` is a `.gguf` file, which need not be there yet, or a folder that may hold only its `config.json`."""
    if is_gguf(path):
        if backend in (*_KERAS, "pt", "vllm", "ctranslate"):
            _refuse("backend", f"The {backend} backend cannot read a GGUF file: leave out --backend, or use ggml.")
    elif backend == "ggml":
        _refuse("backend", "The ggml backend reads only GGUF: give a .gguf file or repo:quant, or use --backend pt.")
    elif backend in _KERAS:
        keras_architectures.check_checkpoint(path, _read_config(path), engine.dtype)
    elif backend == "ctranslate":
        _check_for_ctranslate(path)
    elif backend == "vllm":
        check_for_vllm(path, _read_config(path), engine)
    elif backend == "pt" and not has_own_loader:
        _check_for_pt(path, engine)


def is_gguf(path: Path) -> bool:
    return path.suffix == ".gguf" and not path.is_dir()


def _check_for_pt(folder: Path, engine: EngineConfig) -> None:
    config = _read_config(folder)
    check_quantize(folder, engine.quantize, on_gpu=engine.device not in ((), ("cpu",)))
    is_downloaded = any(file.suffix in (".safetensors", ".bin") for file in folder.glob("*"))
    if not is_downloaded and "auto_map" not in config and config.get("model_type") not in (None, *_WITHOUT_TORCH):
        from openllm.engine.runners.torch_model import loading, read_config

        with loading(folder):
            read_config(folder, trust_remote_code=False)


def _check_for_ctranslate(folder: Path) -> None:
    config = _read_config(folder)
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CTRANSLATE_ARCHITECTURES:
        _refuse("backend", f"The ctranslate backend does not run the architecture {model_type!r}: use --backend pt.")
    if method := checkpoint_method(folder):
        _refuse("backend", f"The ctranslate backend cannot read a {method} checkpoint: give the unquantised model.")
    settings = _settings_that_matter(config)
    for key, assumed in CTRANSLATE_ARCHITECTURES[model_type].items():
        if settings.get(key, assumed) != assumed:
            _refuse("backend", f"CTranslate2 cannot honour this {model_type} model's {key}: use --backend pt.")


def _settings_that_matter(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """With RoPE's among them, and without those that only spell out what would hold anyway."""
    rope = config.get("rope_parameters") or config.get("rope_scaling")
    settings = {**config, **(rope if isinstance(rope, dict) else {})}
    sizes = {key: value for key, value in config.items() if isinstance(value, int)}
    if sizes.get("head_dim", 0) * sizes.get("num_attention_heads", 0) == sizes.get("hidden_size"):
        settings["head_dim"] = None
    if sizes.get("sliding_window", 0) >= sizes.get("max_position_embeddings", 1):
        settings["sliding_window"] = None
    return settings


def _read_config(folder: Path) -> Mapping[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, TypeError, ValueError):  # The loader says what is wrong with it.
        return {}


def _refuse(param: str, message: str) -> NoReturn:
    raise UnsupportedError(message, param=param)
