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


GEMMA2 = Family(
    layer=_layer,
    fields={**GEMMA_FIELDS, "query_pre_attn_scalar": POSITIVE, "attn_logit_softcapping": POSITIVE},
    defaults={
        **GEMMA_DEFAULTS,
        "sliding_window": 4096,
        "query_pre_attn_scalar": 256,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    around_layers=around_gemma,
)
