"""Granite 4: Mamba-2 in most layers, and a shared feed-forward block, with or without experts beside it."""

from typing import Any

import attrs

from openllm.models.blocks import (
    EXPERT_FIELDS,
    EXPERTS_OR_NONE,
    FULL,
    KERNEL_SIZE,
    LAYER_TYPES,
    LINEAR,
    ROUTER_TRAINING,
    attention,
    dense,
    experts,
    head_size,
    layer_type,
    pre_norm_layer,
)
from openllm.models.config_values import SIZE, TEXT, Config, size_up_to
from openllm.models.description import Block, Body, Layer, Parallel
from openllm.models.gguf.configs import experts_config
from openllm.models.gguf.form import GgufForm, StoredName
from openllm.models.gguf.metadata import Metadata
from openllm.models.granite import GRANITE, granite_from_gguf, is_granite3
from openllm.models.granitemoe import GRANITEMOE
from openllm.models.mamba import STEP_LIMITS, inner_share, mamba, mamba_names
from openllm.models.rope import read_rope
from openllm.weights.naming import Naming


def _layer(config: Config, index: int) -> Layer:
    width = config["shared_intermediate_size"]
    feed_forward: Body = dense(config, index, width=width, prefix="shared_mlp.", joint="input_linear")
    if count := config["num_local_experts"]:
        mixture = experts(config, index, count, config["num_experts_per_tok"])
        feed_forward = Parallel((Block(None, mixture), Block(None, feed_forward)))
    return pre_norm_layer(config, index, _mixer(config, index), feed_forward, config["residual_multiplier"])


def _mixer(config: Config, index: int) -> Body:
    if layer_type(config, index, (LINEAR, FULL), LINEAR) == FULL:
        rope = read_rope(config, head_size(config)) if config.get("position_embedding_type") == "rope" else None
        return attention(config, index, rope)._replace(scale=config["attention_multiplier"])
    size, rest = divmod(config["mamba_expand"] * config["hidden_size"], config["mamba_n_heads"])
    if rest:
        raise config.error("mamba_n_heads does not divide mamba_expand times hidden_size")
    return mamba(
        config,
        index,
        "mamba.",
        num_heads=config["mamba_n_heads"],
        head_size=size,
        num_groups=config["mamba_n_groups"],
        state_size=config["mamba_d_state"],
        kernel_size=config["mamba_d_conv"],
        activation=config["hidden_act"],
    )


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config = granite_from_gguf(metadata)
    config |= experts_config(metadata) if metadata.get("expert_count", 0) else {"num_local_experts": 0}
    config["shared_intermediate_size"] = metadata.size("expert_shared_feed_forward_length", config["intermediate_size"])
    config["layer_types"] = [FULL if count else LINEAR for count in metadata.by_layer("attention.head_count_kv")]
    config["position_embedding_type"] = "rope" if metadata.get("rope.scaling.finetuned", True) else "nope"
    fields = {"mamba_n_heads": "time_step_rank", "mamba_n_groups": "group_count"}
    fields |= {"mamba_d_state": "state_size", "mamba_d_conv": "conv_kernel"}
    if LINEAR not in config["layer_types"]:
        metadata.ignore("ssm.inner_size", *(f"ssm.{key}" for key in fields.values()))
        return config
    config["mamba_expand"] = inner_share(metadata, "embedding_length")
    return config | {field: metadata.size(f"ssm.{key}") for field, key in fields.items()}


_GGUF_NAMES: dict[str, StoredName] = {
    **mamba_names("mamba."),
    "shared_mlp.input_linear": [("ffn_gate_shexp", "ffn_up_shexp"), ("ffn_gate", "ffn_up")],
    "shared_mlp.down_proj": [("ffn_down_shexp",), ("ffn_down",)],
}


GRANITEMOEHYBRID = attrs.evolve(
    GRANITE,
    layer=_layer,
    fields={
        **GRANITE.fields,
        **dict.fromkeys(EXPERT_FIELDS, EXPERTS_OR_NONE),
        **dict.fromkeys(("shared_intermediate_size", "mamba_n_heads", "mamba_n_groups", "mamba_expand"), SIZE),
        **dict.fromkeys(("layer_types", "layers_block_type"), LAYER_TYPES),
        "mamba_d_state": size_up_to(4096),
        "mamba_d_conv": KERNEL_SIZE,
        "position_embedding_type": TEXT,
        "time_step_limit": STEP_LIMITS,
    },
    defaults={
        **GRANITEMOE.defaults,
        "shared_intermediate_size": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
    },
    derived=lambda config: {"layer_types": config.get("layers_block_type") or config.get("layer_types") or []},
    inert=ROUTER_TRAINING | {"mamba_d_head", "mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias"},
    naming=Naming({**GRANITEMOE.naming.renames, "shared_mlp.output_linear": "shared_mlp.down_proj"}),
    gguf=GgufForm(
        architectures=("granitehybrid", "granite", "granitemoe"),
        applies=lambda metadata: metadata.architecture == "granitehybrid" or not is_granite3(metadata),
        config=_from_gguf,
        names=_GGUF_NAMES,
        pairs_neighbours=True,
    ),
)
