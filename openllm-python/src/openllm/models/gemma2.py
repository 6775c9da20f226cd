"""Gemma 2: norms on both sides of each block, a window in every other layer, and soft caps on scores and logits."""

import math
from typing import Any

from openllm.models.blocks import (
    WINDOW_FIELDS,
    activation,
    attention,
    dense,
    head_size,
    norm,
    slides,
)
from openllm.models.config_values import (
    POSITIVE,
    TEXT,
    Config,
    Kind,
)
from openllm.models.description import (
    Block,
    Body,
    Layer,
    Vector,
)
from openllm.models.family import Family
from openllm.models.gguf.configs import llama_config, window_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope
from openllm_core.exceptions import UnsupportedError

GEMMA_FIELDS = {
    **WINDOW_FIELDS,
    "hidden_activation": TEXT,
    "final_logit_softcapping": POSITIVE,
    "use_bidirectional_attention": Kind(Any, "anything"),
}
GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
GEMMA_GGUF_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_SOFT_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
GAIN_OFFSET = 1.0
"""Before Gemma 4, a gain is stored less one."""


def gemma_layer(config: Config, index: int, mixer: Body, feed_forward: Body, offset: float) -> Layer:
    names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    norms = [norm(config, index, f"{name}_layernorm", offset=offset) for name in names]
    return Layer((Block(norms[0], mixer, norms[1]), Block(norms[2], feed_forward, norms[3])))


def around_gemma(config: Config, offset: float = GAIN_OFFSET) -> dict[str, Any]:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise UnsupportedError("its attention is bidirectional")
    return {
        "embedding_scale": math.sqrt(config["hidden_size"]),
        "final_norm": Vector("model.norm.weight", config["hidden_size"], offset),
        "logit_cap": config.get("final_logit_softcapping") or 0.0,
    }


def _layer(config: Config, index: int) -> Layer:
    rope = read_rope(config, head_size(config))
    mixer = attention(config, index, rope, has_window=slides(config, index, index % 2 == 0))._replace(
        scale=config["query_pre_attn_scalar"] ** -0.5, score_cap=config["attn_logit_softcapping"] or 0.0
    )
    return gemma_layer(config, index, mixer, dense(config, index, activation(config["hidden_activation"])), GAIN_OFFSET)


def gemma_from_gguf(metadata: Metadata, period: int, largest_depth: int) -> dict[str, Any]:
    """No key has the scale of the scores. It differs only in the largest size, which its number of layers tells."""
    config = llama_config(metadata) | window_config(metadata, period)
    is_largest = metadata.num_layers == largest_depth
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config = gemma_from_gguf(metadata, period=2, largest_depth=46)
    if "attention.sliding_window" not in metadata:  # The first files have none.
        config |= {"sliding_window": 4096, "layer_types": None}
    metadata.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return config | {name: metadata.get(name, usual) or None for name, usual in _SOFT_CAPS.items()}


GEMMA2 = Family(
    layer=_layer,
    fields={**GEMMA_FIELDS, "query_pre_attn_scalar": POSITIVE, "attn_logit_softcapping": POSITIVE},
    defaults={
        **GEMMA_DEFAULTS,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        **_SOFT_CAPS,
    },
    around_layers=around_gemma,
    gguf=GgufForm(architectures=("gemma2",), config=_from_gguf, names=GEMMA_GGUF_NAMES),
)
