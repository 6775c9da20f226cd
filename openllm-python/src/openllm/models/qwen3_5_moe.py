"""Qwen3.5 with experts, and a gated shared one beside them."""

import attrs

from openllm.models.blocks import NUM_EXPERTS, ROUTER_TRAINING, dense, experts, product
from openllm.models.config_values import SIZE, Config
from openllm.models.description import Block, Parallel
from openllm.models.qwen3_5 import QWEN3_5, qwen3_5_layer
from openllm.weights.naming import Naming


def routed_and_shared(config: Config, index: int, *, renormalizes: bool = True) -> Parallel:
    routed = experts(config, index, config["num_experts"], config["num_experts_per_tok"])
    shared = dense(config, index, width=config["shared_expert_intermediate_size"], prefix="mlp.shared_expert.")
    gate = product(index, "mlp.", config["hidden_size"], shared_expert_gate=1)._replace(may_quantize=False)
    return Parallel((Block(None, shared, gate=gate), Block(None, routed._replace(renormalizes=renormalizes))))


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
)
