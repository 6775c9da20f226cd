"""The checkpoints that CTranslate2 computes faithfully. Nothing here needs it installed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from openllm.weights.quantized_config import checkpoint_method
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

_USUAL_ROPE = {"rope_theta": 10000, "rope_type": "default"}
_ROPE_TYPES = ("default", "linear", "llama3")
"""It has LongRoPE too, but picks its factors by the longest sequence so far, and not by the one at hand."""
_USUAL_SCALES = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "layer_norm_epsilon": 1e-5}
_SILU: Mapping[str, Any] = {"hidden_act": "silu"}
ARCHITECTURES: Mapping[str, Mapping[str, Any]] = {
    "bart": {},
    "bloom": {"apply_residual_connection_post_layernorm": False},
    "codegen": {},
    "falcon": _USUAL_ROPE | {"new_decoder_architecture": False},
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


def check_for_ctranslate(folder: Path) -> None:
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        _refuse(f"The ctranslate backend does not run the architecture {model_type!r}: use --backend pt.")
    if method := checkpoint_method(folder):
        _refuse(f"The ctranslate backend cannot read a {method} checkpoint: give the unquantised model.")
    settings = _settings_that_matter(config)
    if (rope_type := settings.get("rope_type") or settings.get("type")) not in (None, *_ROPE_TYPES):
        _refuse(f"CTranslate2 cannot honour this {model_type} model's rope_type {rope_type}: use --backend pt.")
    for key, assumed in ARCHITECTURES[model_type].items():
        if settings.get(key, assumed) != assumed:
            _refuse(f"CTranslate2 cannot honour this {model_type} model's {key}: use --backend pt.")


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


def _refuse(message: str) -> NoReturn:
    raise UnsupportedError(message, param="backend")
