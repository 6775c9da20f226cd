"""LFM2 with experts after its first few layers, routed by sigmoids."""

from typing import Any

from openllm.models.blocks import NUM_EXPERTS, ROUTER_TRAINING, dense, experts, in_layer
from openllm.models.config_values import COUNT, POSITIVE, SIZE, SWITCH, Config
from openllm.models.description import Layer, SigmoidRouting, Vector
from openllm.models.family import Family
from openllm.models.gguf.configs import SIGMOID_ROUTING, experts_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.lfm2 import (
    LFM2,
    LFM2_GGUF_NAMES,
    LFM_DEFAULTS,
    LFM_FIELDS,
    LFM_MODULES,
    derived_for_lfm,
    lfm2_layer,
    lfm_from_gguf,
)
from openllm.weights.naming import Naming


def _layer(config: Config, index: int) -> Layer:
    if index < config["num_dense_layers"]:
        return lfm2_layer(config, index, dense(config, index))
    count = config["num_experts"]
    biases = Vector(in_layer(index, "mlp.expert_bias"), count) if config["use_expert_bias"] else None
    routing = SigmoidRouting(biases, scale=config["routed_scaling_factor"], epsilon=1e-6)
    mixture = experts(config, index, count, config["num_experts_per_tok"], width=config["moe_intermediate_size"])
    return lfm2_layer(config, index, mixture._replace(sigmoid=routing, renormalizes=config["norm_topk_prob"]))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.expect("expert_gating_func", SIGMOID_ROUTING)
    return (
        lfm_from_gguf(metadata)
        | experts_config(metadata, "num_experts")
        | {
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
            "num_dense_layers": metadata.get("leading_dense_block_count", 0),
            "use_expert_bias": metadata.has_tensor("exp_probs_b.bias"),
        }
    )


LFM2_MOE = Family(
    layer=_layer,
    fields={
        **LFM_FIELDS,
        **dict.fromkeys(("num_experts", "num_experts_per_tok"), NUM_EXPERTS),
        **dict.fromkeys(("use_expert_bias", "norm_topk_prob", "tie_embedding"), SWITCH),
        "moe_intermediate_size": SIZE,
        "num_dense_layers": COUNT,
        "routed_scaling_factor": POSITIVE,
    },
    defaults={
        **LFM_DEFAULTS,
        **dict.fromkeys(("use_expert_bias", "norm_topk_prob"), True),
        "conv_L_cache": 3,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.0,
    },
    derived=derived_for_lfm,
    inert=LFM2.inert | ROUTER_TRAINING,
    naming=Naming({**LFM_MODULES, "mlp.gate": "mlp.router"}),
    gguf=GgufForm(
        architectures=("lfm2moe",), config=_from_gguf, names={**LFM2_GGUF_NAMES, "mlp.expert_bias": "exp_probs_b.bias"}
    ),
)
