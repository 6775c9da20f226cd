"""Qwen3.5: a gated delta net in three layers of four, and attention with gates and partial RoPE in the fourth."""

from typing import Any

from openllm.models.blocks import (
    FULL,
    KERNEL_SIZE,
    LAYER_TYPES,
    LINEAR,
    attention,
    dense,
    head_size,
    in_layer,
    layer_type,
    norm,
    product,
    with_head_norms,
)
from openllm.models.config_values import SIZE, Config, size_up_to
from openllm.models.description import (
    Attention,
    Block,
    Body,
    Convolution,
    DeltaNet,
    Layer,
    Recurrence,
    Vector,
)
from openllm.models.family import Family
from openllm.models.gguf.configs import attention_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.mamba import inner_share, mamba_names
from openllm.models.rope import read_rope
from openllm_core.exceptions import UnsupportedError

GAIN_OFFSET = 1.0
"""A gain is stored less one, but for the delta net's."""
UNUSED = ("mtp", "model.visual")


def is_linear(config: Config, index: int, attention_types: tuple[str, ...] = (FULL,)) -> bool:
    otherwise = LINEAR if (index + 1) % config["full_attention_interval"] else FULL
    return layer_type(config, index, (LINEAR, *attention_types), otherwise) == LINEAR


def gated_attention(config: Config, index: int) -> Attention:
    rope = read_rope(config, head_size(config), may_be_partial=True)
    mixer = with_head_norms(config, index, attention(config, index, rope), GAIN_OFFSET)
    queries, *others = mixer.qkv.parts
    qkv = mixer.qkv._replace(parts=(queries._replace(rows=range(2 * len(queries.rows))), *others))
    return mixer._replace(qkv=qkv, has_query_gates=True)


def delta_net(config: Config, index: int) -> DeltaNet:
    hidden, prefix = config["hidden_size"], "linear_attn."
    num_heads, num_key_heads = config["linear_num_value_heads"], config["linear_num_key_heads"]
    key_size, value_size = config["linear_key_head_dim"], config["linear_value_head_dim"]
    if num_heads % num_key_heads or config["hidden_act"] != "silu":
        raise UnsupportedError("its delta net needs SiLU, and value heads that share the key heads evenly")
    width, num_channels = num_heads * value_size, num_heads * value_size + 2 * num_key_heads * key_size
    recurrence = Recurrence(
        num_heads,
        num_key_heads,
        key_size,
        value_size,
        projection=product(index, prefix, hidden, in_proj_z=width, in_proj_qkv=num_channels),
        convolution=Convolution(in_layer(index, f"{prefix}conv1d"), num_channels, config["linear_conv_kernel_dim"]),
        steps=product(index, prefix, hidden, in_proj_a=num_heads, in_proj_b=num_heads)._replace(may_quantize=False),
        step_biases=Vector(in_layer(index, f"{prefix}dt_bias"), num_heads),
        log_rates=Vector(in_layer(index, f"{prefix}A_log"), num_heads),
        norm=norm(config, index, f"{prefix}norm", value_size),
        out=product(index, prefix, width, out_proj=hidden),
    )
    return DeltaNet(recurrence)


def qwen3_5_layer(config: Config, index: int, feed_forward: Body) -> Layer:
    mixer = delta_net(config, index) if is_linear(config, index) else gated_attention(config, index)
    first, second = (
        norm(config, index, f"{name}_layernorm", offset=GAIN_OFFSET) for name in ("input", "post_attention")
    )
    return Layer((Block(first, mixer), Block(second, feed_forward)))


def _around_layers(config: Config) -> dict[str, Any]:
    return {"final_norm": Vector("model.norm.weight", config["hidden_size"], GAIN_OFFSET), "unused": UNUSED}


def hybrid_from_gguf(metadata: Metadata) -> dict[str, Any]:
    metadata.ignore("rope.dimension_sections")  # A text has the same position in all of them.
    key = "attention.recurrent_layers"
    return attention_config(metadata) | {
        "layer_types": [LINEAR if each else FULL for each in metadata.by_layer(key)] if key in metadata else None,
        "full_attention_interval": metadata.size("full_attention_interval", 4),
        "linear_num_key_heads": metadata.size("ssm.group_count"),
        "linear_num_value_heads": metadata.size("ssm.time_step_rank"),
        "linear_key_head_dim": metadata.size("ssm.state_size"),
        "linear_value_head_dim": inner_share(metadata, "ssm.time_step_rank"),
        "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
    }


QWEN3_5_GGUF = GgufForm(
    architectures=("qwen35",),
    config=lambda metadata: hybrid_from_gguf(metadata) | {"intermediate_size": metadata.size("feed_forward_length")},
    names={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        **mamba_names("linear_attn."),
    },
    merges={"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")},
    tiles_value_heads=True,
    may_be_multimodal=True,
)


QWEN3_5 = Family(
    layer=lambda config, index: qwen3_5_layer(config, index, dense(config, index)),
    fields={
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), size_up_to(4096)),
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "full_attention_interval"), SIZE),
        "linear_conv_kernel_dim": KERNEL_SIZE,
        "layer_types": LAYER_TYPES,
    },
    defaults={
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    around_layers=_around_layers,
    gguf=QWEN3_5_GGUF,
)
