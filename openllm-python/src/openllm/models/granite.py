"""Granite 3: a Llama with multipliers on its embeddings, its scores, its blocks and its logits."""

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import POSITIVE, Config
from openllm.models.description import Body, Layer
from openllm.models.family import Family
from openllm.models.rope import read_rope

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def granite_layer(config: Config, index: int, feed_forward: Body) -> Layer:
    mixer = attention(config, index, read_rope(config, head_size(config)))._replace(
        scale=config["attention_multiplier"]
    )
    return pre_norm_layer(config, index, mixer, feed_forward, config["residual_multiplier"])


GRANITE = Family(
    layer=lambda config, index: granite_layer(config, index, dense(config, index)),
    fields=dict.fromkeys(_MULTIPLIERS, POSITIVE),
    defaults=dict.fromkeys(_MULTIPLIERS, 1.0),
    around_layers=lambda config: {
        "embedding_scale": config["embedding_multiplier"],
        "logit_scale": 1 / config["logits_scaling"],
    },
)
