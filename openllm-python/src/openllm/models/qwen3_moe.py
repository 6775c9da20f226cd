"""Qwen3 with experts, in all of its layers or in some."""

from typing import Any

from openllm.models.blocks import (
    EXPERT_FIELDS,
    LAYER_NUMBERS,
    NUM_EXPERTS,
    ROUTER_TRAINING,
    attention,
    dense,
    experts,
    head_size,
    pre_norm_layer,
    with_head_norms,
)
from openllm.models.config_values import COUNT, SIZE, SWITCH, Config
from openllm.models.description import Body, Layer
from openllm.models.family import Family
from openllm.models.gguf.configs import experts_config, llama_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope
from openllm.weights.naming import Naming


def _layer(config: Config, index: int) -> Layer:
    rope = read_rope(config, head_size(config))
    mixer = attention(config, index, rope, has_window=bool(config.get("use_sliding_window")))
    return pre_norm_layer(config, index, with_head_norms(config, index, mixer), _feed_forward(config, index))


def _feed_forward(config: Config, index: int) -> Body:
    if index in config.get("mlp_only_layers", ()) or (index + 1) % config["decoder_sparse_step"]:
        return dense(config, index)
    count = config.get("num_local_experts") or config["num_experts"]
    mixture = experts(config, index, count, config["num_experts_per_tok"], width=config["moe_intermediate_size"])
    return mixture._replace(renormalizes=bool(config.get("norm_topk_prob")))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    width = metadata.size("expert_feed_forward_length")
    return llama_config(metadata) | experts_config(metadata) | {"moe_intermediate_size": width, "norm_topk_prob": True}


QWEN3_MOE = Family(
    layer=_layer,
    fields={
        **EXPERT_FIELDS,
        **dict.fromkeys(("decoder_sparse_step", "moe_intermediate_size"), SIZE),
        **dict.fromkeys(("use_sliding_window", "norm_topk_prob"), SWITCH),
        "num_experts": NUM_EXPERTS,
        "sliding_window": COUNT,
        "mlp_only_layers": LAYER_NUMBERS,
    },
    defaults={
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    },
    inert=ROUTER_TRAINING,
    naming=Naming({"mlp.gate": "mlp.router"}),
    gguf=GgufForm(architectures=("qwen3moe",), config=_from_gguf),
)
