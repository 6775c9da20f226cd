"""Has keras-hub read a Hugging Face checkpoint."""

import json
import tempfile
from pathlib import Path
from typing import Any

import keras
import keras_hub

from openllm.backends.keras.architectures import Config, head_dim, loading


def load_backbone(folder: Path, config: Config, dtype: str) -> Any:
    """The converters need fields that a `config.json` may leave out, so they get a folder with the whole config."""
    sizes = {"intermediate_dim": config["n_inner"]} if config.get("n_inner") else {}
    with loading(folder), tempfile.TemporaryDirectory() as preset:
        Path(preset, "config.json").write_text(json.dumps(_for_converter(config)), encoding="utf-8")
        for file in folder.absolute().glob("*.safetensors*"):
            Path(preset, file.name).symlink_to(file)
        backbone = keras_hub.models.Backbone.from_preset(preset, dtype=dtype, **sizes)
    if "rms_norm_eps" in config:
        for layer in backbone.layers:
            _set_epsilon(layer, config["rms_norm_eps"])
    return backbone


def _for_converter(config: Config) -> Config:
    """With the fields that it knows only by their older names."""
    older: dict[str, Any] = {"head_dim": head_dim(config), "output_router_logits": False}
    if "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    if config.get("rope_parameters", {}).get("rope_type") == "llama3":
        older["rope_scaling"] = config["rope_parameters"]
    return {**config, **older}


def _set_epsilon(layer: Any, epsilon: float) -> None:
    """keras-hub leaves some or all norms of a Llama, a Gemma or a Qwen3 at its own default."""
    if hasattr(layer, "epsilon"):
        layer.epsilon = epsilon
    for member in vars(layer).values():
        if isinstance(member, keras.Layer):
            _set_epsilon(member, epsilon)
