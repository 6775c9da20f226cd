"""Mixtral: a Mistral with experts in every layer."""

from openllm.models.blocks import (
    EXPERT_FIELDS,
    NUM_EXPERTS,
    ROUTER_TRAINING,
    attention,
    experts,
    head_size,
    pre_norm_layer,
)
from openllm.models.config_values import COUNT, Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gguf.configs import experts_config
from openllm.models.gguf.form import GgufForm
from openllm.models.mistral import mistral_from_gguf
from openllm.models.rope import read_rope
from openllm.weights.naming import Naming


def _layer(config: Config, index: int) -> Layer:
    mixer = attention(config, index, read_rope(config, head_size(config)), has_window=True)
    mixture = experts(
        config, index, config.get("num_experts") or config["num_local_experts"], config["num_experts_per_tok"]
    )
    return pre_norm_layer(config, index, mixer, mixture)


_MODULES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj", "block_sparse_moe": "mlp", "mlp.gate": "mlp.router"}

MIXTRAL = Family(
    layer=_layer,
    fields={"sliding_window": COUNT, "num_experts": NUM_EXPERTS, **EXPERT_FIELDS},
    defaults={
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    inert=ROUTER_TRAINING,
    naming=Naming(_MODULES),
    gguf=GgufForm(
        architectures=("llama",),
        applies=lambda metadata: metadata.get("expert_count", 0) != 0,
        config=lambda metadata: mistral_from_gguf(metadata) | experts_config(metadata),
        pairs_neighbours=True,
    ),
)
