"""Granite 3 with experts in every layer."""

import attrs

from openllm.models.blocks import EXPERT_FIELDS, ROUTER_TRAINING, experts
from openllm.models.config_values import Config
from openllm.models.description import Layer
from openllm.models.gguf.configs import experts_config
from openllm.models.gguf.form import GgufForm
from openllm.models.granite import GRANITE, granite_from_gguf, granite_layer, is_granite3
from openllm.weights.naming import Naming

_MODULES = {
    "block_sparse_moe": "mlp",
    "mlp.input_linear.weight": "mlp.experts.gate_up_proj",
    "mlp.output_linear.weight": "mlp.experts.down_proj",
    "router.layer": "router",
}


def _layer(config: Config, index: int) -> Layer:
    mixture = experts(config, index, config["num_local_experts"], config["num_experts_per_tok"])
    return granite_layer(config, index, mixture)


GRANITEMOE = attrs.evolve(
    GRANITE,
    layer=_layer,
    fields={**GRANITE.fields, **EXPERT_FIELDS},
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    inert=ROUTER_TRAINING,
    naming=Naming(_MODULES),
    gguf=GgufForm(
        architectures=("granitemoe",),
        applies=is_granite3,
        config=lambda metadata: granite_from_gguf(metadata) | experts_config(metadata),
        pairs_neighbours=True,
    ),
)
