"""The parts of a config that many families read from a GGUF file in the same way."""

import math
from typing import Any

import numpy as np

from openllm.models.blocks import FULL, SLIDING
from openllm.models.gguf.metadata import Metadata
from openllm.weights.gguf.file import read_bytes
from openllm_core.exceptions import UnsupportedError

ORIGINAL_LENGTH = "rope.scaling.original_context_length"
SIGMOID_ROUTING = 2
"""As `expert_gating_func` has it."""
_F32 = 0
_MOST_FACTORS = 2048


def sizes_config(metadata: Metadata) -> dict[str, Any]:
    """What every family has."""
    if (embedding := metadata.file.tensors.get("token_embd.weight")) is None:
        raise metadata.file.damaged("it lacks the tensor token_embd.weight")
    metadata.expect("attention.causal", True)
    metadata.expect("pooling_type", 0)
    metadata.ignore("vocab_size", "rope.scaling.finetuned")
    if not metadata.get("expert_count", 0):  # Converters write these for a dense model too.
        metadata.ignore("expert_used_count", "expert_group_count", "expert_group_used_count")
    size = head_size(metadata)
    metadata.expect("attention.value_length", size)
    metadata.expect("attention.head_dim", size)  # Ollama's converter says it once more.
    return {
        "vocab_size": embedding.shape[0],
        "hidden_size": metadata.size("embedding_length"),
        "num_hidden_layers": metadata.num_layers,
        "num_attention_heads": metadata.size("attention.head_count"),
        "head_dim": size,
        "max_position_embeddings": metadata.size("context_length"),
        "tie_word_embeddings": "output.weight" not in metadata.file.tensors,
    }


def llama_config(metadata: Metadata) -> dict[str, Any]:
    return attention_config(metadata) | {"intermediate_size": metadata.size("feed_forward_length")}


def attention_config(metadata: Metadata) -> dict[str, Any]:
    return {
        **sizes_config(metadata),
        "num_key_value_heads": num_kv_heads(metadata),
        "rms_norm_eps": epsilon(metadata),
        "rope_parameters": rope_config(metadata),
    }


def head_size(metadata: Metadata) -> int:
    usual = metadata.size("embedding_length") // metadata.size("attention.head_count")
    return metadata.size("attention.key_length", usual or None)


def num_kv_heads(metadata: Metadata) -> int:
    return metadata.size("attention.head_count_kv", metadata.size("attention.head_count"))


def epsilon(metadata: Metadata) -> float:
    return metadata.need("attention.layer_norm_rms_epsilon", float)


def experts_config(metadata: Metadata, count_field: str = "num_local_experts") -> dict[str, Any]:
    return {count_field: metadata.size("expert_count"), "num_experts_per_tok": metadata.size("expert_used_count")}


def window_config(metadata: Metadata, period: int) -> dict[str, Any]:
    """Unless the file lists the layers, the last of each period sees the whole context."""
    key = "attention.sliding_window_pattern"
    if metadata.is_list(key):
        slides = metadata.by_layer(key)
    else:
        period = metadata.get(key, period)
        slides = [not period or (index + 1) % period for index in range(metadata.num_layers)]
    window = metadata.get("attention.sliding_window", 0)
    return {"sliding_window": window, "layer_types": [SLIDING if window and each else FULL for each in slides]}


def ropes_by_layer_type(metadata: Metadata) -> dict[str, Any]:
    """Layers with a window have a base of their own, and no scaling."""
    return {FULL: rope_config(metadata), SLIDING: {"rope_theta": metadata.get("rope.freq_base_swa", 1e4)}}


def rope_config(metadata: Metadata) -> dict[str, Any]:
    size = head_size(metadata)
    share = metadata.size("rope.dimension_count", size) / size
    rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 1e4)}
    # A product with the head's size must not fall just short of the count.
    rope["partial_rotary_factor"] = math.nextafter(share, 1) if share < 1 else share
    rope["original_max_position_embeddings"] = metadata.get(ORIGINAL_LENGTH, 0) or metadata.size("context_length")
    return rope | _scaling(metadata)


def _scaling(metadata: Metadata) -> dict[str, Any]:
    kind = metadata.get("rope.scaling.type", "linear")
    factor = metadata.get("rope.scaling.factor", metadata.get("rope.scale_linear", 0.0))
    factor = factor if factor and kind != "none" else 1.0
    if kind == "yarn":
        return _yarn(metadata, factor)
    if kind not in ("none", "linear", "longrope"):
        raise UnsupportedError(f"its RoPE is scaled by {kind!a:.80}")
    if short := _factors(metadata, "rope_factors_short.weight", factor):
        long = _factors(metadata, "rope_factors_long.weight", factor)
        amplitude = metadata.get("rope.scaling.attn_factor", 1.0)
        return {"rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": amplitude}
    metadata.expect("rope.scaling.attn_factor", 1.0)
    if divisors := _factors(metadata, "rope_freqs.weight", factor):
        return {"rope_type": "divided", "short_factor": divisors}
    return {} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _yarn(metadata: Metadata, factor: float) -> dict[str, Any]:
    rope = {
        "rope_type": "yarn",
        "factor": factor,
        "beta_fast": metadata.get("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": metadata.get("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": metadata.get("rope.scaling.yarn_truncate", True),
        "mscale": 1.0,
        "mscale_all_dim": metadata.get("rope.scaling.yarn_log_multiplier", 0.0),
    }
    metadata.expect("rope.scaling.attn_factor", 1.0)
    # The converter fills the first from either of two fields, whose meanings differ.
    for key in ("rope.scaling.yarn_attn_factor", "rope.scaling.yarn_ext_factor"):
        if metadata.get(key, 1.0) != 1:
            metadata.warnings.append(f"{metadata.architecture}.{key} is not applied, as it is not in llama.cpp")
    return rope


def _factors(metadata: Metadata, name: str, factor: float) -> list[float]:
    """A tensor that has a divisor for each frequency, or nothing."""
    tensor = metadata.file.tensors.get(name)
    if tensor is None or tensor.type_id != _F32 or not 0 < math.prod(tensor.shape) <= _MOST_FACTORS:
        return []
    metadata.used_tensors.add(name)
    return [factor * each for each in read_bytes(tensor, 0, tensor.num_bytes or 0).view(np.float32).tolist()]
