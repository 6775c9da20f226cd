"""What loading on the pt backend would refuse, as far as `config.json` tells before the weights are downloaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.backends.gpu_support import usable_machine
from openllm.machine.devices import detect_machine
from openllm.machine.gpus import is_named
from openllm.models.config_values import asked_length
from openllm.models.encoders.reading import ENCODER_FAMILIES
from openllm.models.families import FAMILIES, text_config
from openllm.weights.quantized_config import METHODS, check_quantize, checkpoint_method, read_small_floats
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json
from openllm_core.model_configs import is_encoder

_MAY_EMBED = ("Model", "MaskedLM", "SequenceClassification", "PreTraining")


def check_for_pt(folder: Path, engine: EngineConfig, *, trust_remote_code: bool) -> None:
    if any(file.suffix in (".safetensors", ".bin") for file in folder.glob("*")):
        return  # There is no download to spare, and the loader knows best.
    config, method = read_json(folder / "config.json"), checkpoint_method(folder)
    model_type = config.get("model_type")
    if model_type is None or (trust_remote_code and "auto_map" in config):  # Its code is yet to come.
        return
    must_generate = not _may_embed(config)
    if must_generate:
        _check_hardware(folder, engine, method)
    # transformers is not imported only to hear that it knows a family of the fused runner.
    if not must_generate and model_type in ENCODER_FAMILIES:
        return
    text = text_config(config)
    is_fused = str(text["model_type"]) in FAMILIES
    if is_fused and (method in (None, *METHODS) or fuses_small_floats(folder, engine)):
        limit = text.get("max_position_embeddings")
        is_scaled = text.get("rope_scaling") or "factor" in str(text.get("rope_parameters"))
        if isinstance(limit, int) and not is_scaled:
            asked_length(engine.max_model_len, limit)
        return
    if must_generate and engine.runner == "fused":
        found = f"its weights are quantised by {method}" if is_fused else f"it is a {model_type}"
        raise UnsupportedError(
            f"The fused runner cannot run this model: {found}. Leave runner at auto.", param="runner"
        )

    from openllm.runners.pytorch.model import check_config

    check_config(folder, engine, trust_remote_code, must_generate=must_generate)


def fuses_small_floats(folder: Path, engine: EngineConfig) -> bool:
    """Whether the weights are FP8 or MXFP4 and go to the fused runner, which alone can quantise them further."""
    if engine.runner not in ("auto", "fused") or not read_small_floats(folder):
        return False
    if str(text_config(read_json(folder / "config.json")).get("model_type")) not in FAMILIES:
        return False
    if engine.runner == "fused" or engine.device == ("cpu",):
        return True
    return not is_named(engine.device) and not usable_machine("pt", detect_machine(), ()).select(engine.device)


def _may_embed(config: Mapping[str, Any]) -> bool:
    """Only files that are yet to come tell whether a model with no head for generation embeds or ranks text."""
    names = config.get("architectures") or ()
    return is_encoder(config) or any(name.endswith(_MAY_EMBED) and not name.endswith("LMHeadModel") for name in names)


def _check_hardware(folder: Path, engine: EngineConfig, method: str | None) -> None:
    if engine.tensor_parallel_size not in (None, 1):
        message = "The pt backend splits a model over GPUs by layers only. Omit --tensor-parallel-size."
        raise UnsupportedError(message, param="tensor_parallel_size")
    if method in METHODS and engine.runner != "fused":
        gpus = usable_machine("pt", detect_machine(), engine.device).select(engine.device)
        check_quantize(folder, engine.quantize, on_gpu=bool(gpus))
