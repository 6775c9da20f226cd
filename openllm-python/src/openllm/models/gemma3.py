"""Gemma 3: a Gemma 2 with norms on queries and keys, and a window and a RoPE of its own in five layers of six."""

from typing import Any

from openllm.models.blocks import FULL, SLIDING, activation, attention, dense, head_size, slides, with_head_norms
from openllm.models.config_values import POSITIVE, ROPE_PARAMETERS, SIZE, Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gemma2 import (
    GAIN_OFFSET,
    GEMMA_DEFAULTS,
    GEMMA_FIELDS,
    GEMMA_GGUF_NAMES,
    around_gemma,
    gemma_from_gguf,
    gemma_layer,
)
from openllm.models.gguf.configs import ropes_by_layer_type
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import parameters_for, read_rope


def _layer(config: Config, index: int) -> Layer:
    has_window = slides(config, index, bool((index + 1) % config["sliding_window_pattern"]))
    # Older configs have no parameters by layer type, and their `rope_scaling` is for the full layers alone.
    if has_window:
        parameters = {"rope_theta": config["rope_local_base_freq"]} | parameters_for(config, SLIDING)
    else:
        parameters = parameters_for(config, FULL) | config.get("rope_scaling", {})
    mixer = attention(config, index, read_rope(config, head_size(config), parameters), has_window=has_window)
    mixer = with_head_norms(config, index, mixer._replace(scale=config["query_pre_attn_scalar"] ** -0.5), GAIN_OFFSET)
    return gemma_layer(config, index, mixer, dense(config, index, activation(config["hidden_activation"])), GAIN_OFFSET)


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    return gemma_from_gguf(metadata, period=6, largest_depth=62) | {
        "rope_parameters": ropes_by_layer_type(metadata),
        "final_logit_softcapping": metadata.get("final_logit_softcapping", 0.0) or None,
    }


GEMMA3 = Family(
    layer=_layer,
    fields={
        **GEMMA_FIELDS,
        "query_pre_attn_scalar": POSITIVE,
        "sliding_window_pattern": SIZE,
        "rope_local_base_freq": ROPE_PARAMETERS["rope_theta"],
    },
    defaults={
        **GEMMA_DEFAULTS,
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 256,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    inert=frozenset({"attn_logit_softcapping"}),
    around_layers=around_gemma,
    gguf=GgufForm(architectures=("gemma3",), config=_from_gguf, names=GEMMA_GGUF_NAMES, may_be_multimodal=True),
)
