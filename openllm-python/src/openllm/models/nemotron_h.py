"""Nemotron-H: each layer is one block, of Mamba-2, of attention without RoPE, or of squared ReLUs, dense or routed."""

from typing import Any

from openllm.models.blocks import (
    EXPERTS_OR_NONE,
    FULL,
    KERNEL_SIZE,
    LAYER_TYPES,
    LINEAR,
    NUM_EXPERTS,
    ROUTER_TRAINING,
    attention,
    in_layer,
    layer_type,
    norm,
    product,
    routed,
)
from openllm.models.config_values import (
    MOST_LAYERS,
    NOT_NEGATIVE,
    POSITIVE,
    SIZE,
    SWITCH,
    TEXT,
    Config,
    size_up_to,
)
from openllm.models.description import Activation, Block, Body, Dense, Layer, Parallel, SigmoidRouting, Vector
from openllm.models.family import Family
from openllm.models.gguf.configs import SIGMOID_ROUTING, experts_config, num_kv_heads, sizes_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.mamba import STEP_LIMITS, inner_share, mamba, mamba_names
from openllm.weights.naming import Naming
from openllm_core.exceptions import UnsupportedError

_LAYER_TYPES = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_OLDER_NAMES = {"n_groups": "mamba_n_groups", "conv_kernel": "mamba_d_conv", "time_step_limit": "mamba_dt_limit"}
_OLDER_NAMES |= {"n_routed_experts": "num_local_experts"}
_FIELDS = {
    **dict.fromkeys(("mamba_num_heads", "n_groups", "moe_latent_size"), SIZE),
    **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), SIZE),
    **dict.fromkeys(("mamba_head_dim", "ssm_state_size"), size_up_to(4096)),
    **dict.fromkeys(("num_experts_per_tok", "n_group", "topk_group"), NUM_EXPERTS),
    "n_routed_experts": EXPERTS_OR_NONE,
    **dict.fromkeys(("hybrid_override_pattern", "mlp_hidden_act", "mamba_hidden_act"), TEXT),
    **dict.fromkeys(("layers_block_type", "layer_types"), LAYER_TYPES),
    "conv_kernel": KERNEL_SIZE,
    "time_step_limit": STEP_LIMITS,
    "layer_norm_epsilon": NOT_NEGATIVE,
    "routed_scaling_factor": POSITIVE,
    "norm_topk_prob": SWITCH,
}


def _body(config: Config, index: int) -> Body:
    kind = layer_type(config, index, tuple(_LAYER_TYPES.values()), LINEAR)
    if kind == FULL:
        return attention(config, index, None)
    if kind == "mlp":
        return _dense(config, index, "mixer.", config["hidden_size"], config["intermediate_size"])
    if kind == "moe":
        return _experts(config, index)
    return mamba(
        config,
        index,
        "mixer.",
        num_heads=config["mamba_num_heads"],
        head_size=config["mamba_head_dim"],
        num_groups=config["n_groups"],
        state_size=config["ssm_state_size"],
        kernel_size=config["conv_kernel"],
        activation=config["mamba_hidden_act"],
    )


def _dense(config: Config, index: int, prefix: str, size: int, width: int) -> Dense:
    if config["mlp_hidden_act"] != "relu2":
        raise UnsupportedError(f"it does not know the activation {config['mlp_hidden_act']} without a gate")
    up, down = product(index, prefix, size, up_proj=width), product(index, prefix, width, down_proj=size)
    return Dense(up, down, Activation(is_relu=True))


def _experts(config: Config, index: int) -> Parallel:
    hidden, count, top_k = config["hidden_size"], config["n_routed_experts"], config["num_experts_per_tok"]
    num_groups, top_groups, size = config["n_group"], config["topk_group"], config.get("moe_latent_size", hidden)
    if count % num_groups or top_groups > num_groups or top_k > top_groups * (count // num_groups):
        raise config.error(
            f"each token cannot take {top_k} of {count} experts from {top_groups} of {num_groups} groups"
        )
    each = _dense(config, index, "mlp.experts.{}.", size, config["moe_intermediate_size"])
    biases = Vector(in_layer(index, "mlp.router.e_score_correction_bias"), count)
    mixture = routed(config, index, each, count, top_k)._replace(
        sigmoid=SigmoidRouting(biases, config["routed_scaling_factor"], 1e-20, num_groups, top_groups),
        renormalizes=config["norm_topk_prob"],
    )
    if "moe_latent_size" in config:
        down = product(index, "mixer.", hidden, fc1_latent_proj=size)
        mixture = mixture._replace(latent=(down, product(index, "mixer.", size, fc2_latent_proj=hidden)))
    shared = _dense(config, index, "mixer.shared_experts.", hidden, config["moe_shared_expert_intermediate_size"])
    return Parallel((Block(None, mixture), Block(None, shared)))


def _derived(config: Config) -> dict[str, Any]:
    lettered = [_LAYER_TYPES.get(letter, letter) for letter in config["hybrid_override_pattern"][: MOST_LAYERS + 1]]
    kinds = config.get("layer_types") or config.get("layers_block_type") or lettered
    if not 0 < len(kinds) <= MOST_LAYERS:
        raise config.error(f"it should have 1 to {MOST_LAYERS} layers")
    older = {name: config[other] for name, other in _OLDER_NAMES.items() if other in config}
    return older | {"layer_types": kinds, "num_hidden_layers": len(kinds), "rms_norm_eps": config["layer_norm_epsilon"]}


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    has_experts = metadata.architecture == "nemotron_h_moe"
    by_layer = zip(metadata.by_layer("attention.head_count_kv"), metadata.by_layer("feed_forward_length"), strict=True)
    kinds = [FULL if heads else LINEAR if not width else "moe" if has_experts else "mlp" for heads, width in by_layer]
    epsilon = metadata.get("attention.layer_norm_epsilon", 1e-5)
    metadata.ignore("rope.freq_base", "rope.dimension_count", "expert_shared_count")
    return {
        **sizes_config(metadata),
        **(_experts_from_gguf(metadata) if has_experts else {}),
        "layer_types": kinds,
        "num_key_value_heads": num_kv_heads(metadata),
        "intermediate_size": metadata.size("feed_forward_length", 1),
        "layer_norm_epsilon": metadata.get("attention.layer_norm_rms_epsilon", epsilon),
        "mamba_num_heads": metadata.size("ssm.time_step_rank"),
        "mamba_head_dim": inner_share(metadata, "ssm.time_step_rank"),
        "n_groups": metadata.size("ssm.group_count"),
        "ssm_state_size": metadata.size("ssm.state_size"),
        "conv_kernel": metadata.size("ssm.conv_kernel"),
    }


def _experts_from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.expect("expert_gating_func", SIGMOID_ROUTING)
    return experts_config(metadata, "n_routed_experts") | {
        "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": metadata.size("expert_shared_feed_forward_length"),
        "moe_latent_size": metadata.get("moe_latent_size", 0) or None,
        "n_group": metadata.size("expert_group_count", 1),
        "topk_group": metadata.size("expert_group_used_count", 1),
        "norm_topk_prob": metadata.get("expert_weights_norm", False),
        "routed_scaling_factor": metadata.get("expert_weights_scale", 0.0) or 1.0,
    }


_GGUF_NAMES = {
    **mamba_names("mixer."),
    **{f"mixer.{name}_proj": f"ffn_{name}" for name in ("up", "down")},
    **{f"mixer.shared_experts.{name}_proj": f"ffn_{name}_shexp" for name in ("up", "down")},
    "norm": "attn_norm",
    "mixer.fc1_latent_proj": "ffn_latent_down",
    "mixer.fc2_latent_proj": "ffn_latent_up",
    "mlp.router.e_score_correction_bias": "exp_probs_b.bias",
}


NEMOTRON_H = Family(
    layer=lambda config, index: Layer((Block(norm(config, index, "norm"), _body(config, index)),)),
    fields=_FIELDS | {other: _FIELDS[name] for name, other in _OLDER_NAMES.items()},
    defaults={
        **dict.fromkeys(("head_dim", "mamba_num_heads", "ssm_state_size"), 128),
        **dict.fromkeys(("num_key_value_heads", "n_groups", "n_routed_experts"), 8),
        **dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), 7688),
        **dict.fromkeys(("n_group", "topk_group"), 1),
        "hybrid_override_pattern": "ME*-",
        "mamba_head_dim": 64,
        "conv_kernel": 4,
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "layer_norm_epsilon": 1e-5,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    derived=_derived,
    inert=ROUTER_TRAINING
    | {"use_bias", "use_conv_bias", "mamba_proj_bias", "expand", "chunk_size", "use_mamba_kernels", "sliding_window"}
    | {"time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "hidden_dropout"}
    | {"residual_in_fp32", "mamba_ssm_cache_dtype", "n_shared_experts", "moe_shared_expert_overlap"}
    | {"num_logits_to_keep", "num_nextn_predict_layers", "mtp_layers_block_type"},
    around_layers=lambda config: {"unused": ("mtp",)},
    naming=Naming(
        {"backbone": "model", "embeddings": "embed_tokens", "norm_f": "norm"}
        | {f"mixer.{name}_proj": f"self_attn.{name}_proj" for name in "qkvo"}
        | {"mixer.gate": "mlp.router", "mixer.experts": "mlp.experts"}
    ),
    gguf=GgufForm(
        architectures=("nemotron_h", "nemotron_h_moe"), config=_from_gguf, names=_GGUF_NAMES, pairs_neighbours=True
    ),
)
