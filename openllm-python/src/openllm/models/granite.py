"""Granite 3: a Llama with multipliers on its embeddings, its scores, its blocks and its logits."""

from typing import Any

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import POSITIVE, Config
from openllm.models.description import Body, Layer
from openllm.models.family import Family
from openllm.models.gguf.configs import llama_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope

_MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def granite_layer(config: Config, index: int, feed_forward: Body) -> Layer:
    mixer = attention(config, index, read_rope(config, head_size(config)))._replace(
        scale=config["attention_multiplier"]
    )
    return pre_norm_layer(config, index, mixer, feed_forward, config["residual_multiplier"])


def granite_from_gguf(metadata: Metadata) -> dict[str, Any]:
    """To llama.cpp a multiplier of 0 is none."""
    config = llama_config(metadata)
    return config | {
        "embedding_multiplier": metadata.get("embedding_scale", 0.0) or 1.0,
        "attention_multiplier": metadata.get("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "residual_multiplier": metadata.get("residual_scale", 0.0) or 1.0,
        "logits_scaling": metadata.get("logit_scale", 0.0) or 1.0,
    }


def is_granite3(metadata: Metadata) -> bool:
    """A Granite 4 with no Mamba layer is converted under the same names. This key is its switch for RoPE."""
    return "expert_shared_feed_forward_length" not in metadata and metadata.get("rope.scaling.finetuned", True)


GRANITE = Family(
    layer=lambda config, index: granite_layer(config, index, dense(config, index)),
    fields=dict.fromkeys(_MULTIPLIERS, POSITIVE),
    defaults=dict.fromkeys(_MULTIPLIERS, 1.0),
    around_layers=lambda config: {
        "embedding_scale": config["embedding_multiplier"],
        "logit_scale": 1 / config["logits_scaling"],
    },
    gguf=GgufForm(architectures=("granite",), applies=is_granite3, config=granite_from_gguf, pairs_neighbours=True),
)
