"""What vLLM cannot do, as far as the settings and a `config.json` tell. Nothing here needs vLLM installed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.weights.quantized_config import AT_LOAD, METHODS, check_quantize, checkpoint_method
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError


def check_for_vllm(folder: Path, config: Mapping[str, Any], engine: EngineConfig) -> None:
    if config.get("is_encoder_decoder"):
        raise UnsupportedError("vLLM runs no encoder-decoder for text: use --backend pt.", param="backend")
    if engine.kv_cache_dtype not in ("auto", engine.dtype):
        message = f"vLLM caches keys and values in the weights' type: add --dtype {engine.kv_cache_dtype}."
        raise UnsupportedError(message, param="kv_cache_dtype")
    method = checkpoint_method(folder)
    # vLLM judges its own names, and the kinds of GPTQ and AWQ that it runs. What is left is wrong on any backend.
    if engine.quantize in (*AT_LOAD, *METHODS) and engine.quantize != method:
        check_quantize(folder, engine.quantize)
    if engine.quantize == "int8":
        message = (
            "vLLM cannot quantise to int8 at load: use fp8 or int4, a checkpoint stored in 8 bits, or --backend pt."
        )
        raise UnsupportedError(message, param="quantize")
