"""LFM2: a short, gated convolution in most layers, and attention in the others."""

from typing import Any

from openllm.models.blocks import (
    FULL,
    KERNEL_SIZE,
    LAYER_NUMBERS,
    LAYER_TYPES,
    attention,
    dense,
    head_size,
    in_layer,
    layer_type,
    pre_norm_layer,
    product,
    with_head_norms,
)
from openllm.models.config_values import NOT_NEGATIVE, SIZE, SWITCH, Config, Kind
from openllm.models.description import Body, Convolution, Layer, ShortConvolution
from openllm.models.family import Family
from openllm.models.gguf.configs import llama_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope
from openllm.weights.naming import Naming

CONVOLUTION = "conv"
LFM_FIELDS = {"norm_eps": NOT_NEGATIVE, "conv_L_cache": KERNEL_SIZE, "layer_types": LAYER_TYPES}
LFM_DEFAULTS = {"num_key_value_heads": 8, "norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": True}
LFM_MODULES = {
    "feed_forward": "mlp",
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "embedding_norm": "norm",
    "operator_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "self_attn.out_proj": "self_attn.o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
}
LFM_GGUF_NAMES = {f"conv.{name}": f"shortconv.{name}" for name in ("in_proj", "conv", "out_proj")}
LFM2_GGUF_NAMES = {**LFM_GGUF_NAMES, "model.norm": "token_embd_norm"}


def short_convolution(config: Config, index: int) -> ShortConvolution:
    size = config["hidden_size"]
    return ShortConvolution(
        product(index, "conv.", size, "in_proj", before=size, after=size, values=size),
        Convolution(in_layer(index, "conv.conv"), size, config["conv_L_cache"], is_activated=False),
        product(index, "conv.", size, out_proj=size),
    )


def lfm2_layer(config: Config, index: int, feed_forward: Body) -> Layer:
    otherwise = FULL if index in config.get("full_attn_idxs", (index,)) else CONVOLUTION
    if layer_type(config, index, (FULL, CONVOLUTION), otherwise) == CONVOLUTION:
        return pre_norm_layer(config, index, short_convolution(config, index), feed_forward)
    mixer = with_head_norms(config, index, attention(config, index, read_rope(config, head_size(config))))
    return pre_norm_layer(config, index, mixer, feed_forward)


def derived_for_lfm(config: Config) -> dict[str, Any]:
    is_tied = config.get("tie_embedding", config["tie_word_embeddings"])
    return {"hidden_act": "silu", "rms_norm_eps": config["norm_eps"], "tie_word_embeddings": is_tied}


def _derived(config: Config) -> dict[str, Any]:
    width = config.get("block_ff_dim", config["intermediate_size"])
    if config["block_auto_adjust_ff_dim"]:
        multiple = config["block_multiple_of"]
        width = -(-int(config["block_ffn_dim_multiplier"] * int(2 * width / 3)) // multiple) * multiple
    if not width:
        raise config.error("its feed-forward blocks have no width")
    return derived_for_lfm(config) | {"intermediate_size": width}


def lfm_from_gguf(metadata: Metadata) -> dict[str, Any]:
    config = llama_config(metadata)
    return config | {
        "layer_types": [FULL if count else CONVOLUTION for count in metadata.by_layer("attention.head_count_kv")],
        "conv_L_cache": metadata.size("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
    }


LFM2 = Family(
    layer=lambda config, index: lfm2_layer(config, index, dense(config, index)),
    fields={
        **LFM_FIELDS,
        **dict.fromkeys(("block_ff_dim", "block_multiple_of"), SIZE),
        **dict.fromkeys(("block_auto_adjust_ff_dim", "tie_embedding"), SWITCH),
        "block_ffn_dim_multiplier": Kind(float, "a number above 0, up to 1024", lambda value: 0 < value <= 1024),
        "full_attn_idxs": LAYER_NUMBERS,
    },
    defaults={
        **LFM_DEFAULTS,
        "intermediate_size": 12288,
        "conv_L_cache": 3,
        "block_multiple_of": 256,
        "block_ffn_dim_multiplier": 1.0,
        "block_auto_adjust_ff_dim": True,
    },
    derived=_derived,
    inert=frozenset({"conv_bias"}),
    naming=Naming(LFM_MODULES),
    gguf=GgufForm(
        architectures=("lfm2",),
        config=lambda metadata: lfm_from_gguf(metadata) | {"block_auto_adjust_ff_dim": False},
        names=LFM2_GGUF_NAMES,
    ),
)
