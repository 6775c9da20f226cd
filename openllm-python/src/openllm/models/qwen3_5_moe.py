"""Qwen3.5 with experts, and a gated shared one beside them."""

from typing import Any

import attrs

from openllm.models.blocks import NUM_EXPERTS, ROUTER_TRAINING, dense, experts, product
from openllm.models.config_values import SIZE, Config
from openllm.models.description import Block, Parallel
from openllm.models.gguf.configs import experts_config
from openllm.models.gguf.metadata import Metadata
from openllm.models.qwen3_5 import QWEN3_5, QWEN3_5_GGUF, hybrid_from_gguf, qwen3_5_layer
from openllm.weights.naming import Naming


def routed_and_shared(config: Config, index: int, *, renormalizes: bool = True) -> Parallel:
    routed = experts(config, index, config["num_experts"], config["num_experts_per_tok"])
    shared = dense(config, index, width=config["shared_expert_intermediate_size"], prefix="mlp.shared_expert.")
    gate = product(index, "mlp.", config["hidden_size"], shared_expert_gate=1)._replace(may_quantize=False)
    return Parallel((Block(None, shared, gate=gate), Block(None, routed._replace(renormalizes=renormalizes))))


def mixture_from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.ignore("feed_forward_length")
    return (
        hybrid_from_gguf(metadata)
        | experts_config(metadata, "num_experts")
        | {
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
            "shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
        }
    )


QWEN3_5_MOE_GGUF = attrs.evolve(
    QWEN3_5_GGUF,
    architectures=("qwen35moe",),
    config=mixture_from_gguf,
    names={
        **QWEN3_5_GGUF.names,
        **{f"mlp.shared_expert.{name}_proj": f"ffn_{name}_shexp" for name in ("gate", "up", "down")},
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    },
)


QWEN3_5_MOE = attrs.evolve(
    QWEN3_5,
    layer=lambda config, index: qwen3_5_layer(config, index, routed_and_shared(config, index)),
    fields={
        **QWEN3_5.fields,
        **dict.fromkeys(("num_experts", "num_experts_per_tok"), NUM_EXPERTS),
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), SIZE),
    },
    defaults={
        **QWEN3_5.defaults,
        **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 512),
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
    derived=lambda config: {"intermediate_size": config["moe_intermediate_size"]},
    inert=ROUTER_TRAINING,
    naming=Naming({"mlp.gate": "mlp.router"}),
    gguf=QWEN3_5_MOE_GGUF,
)
