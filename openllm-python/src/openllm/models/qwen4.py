"""Qwen4: a Qwen3.5 with several residual streams, whose attention sees only what an indexer chooses."""

from typing import Any

import attrs

from openllm.models.blocks import FULL, KERNEL_SIZE, dense, in_layer, norm, product
from openllm.models.config_values import SIZE, TEXT, Config, size_up_to
from openllm.models.description import (
    Attention,
    Block,
    Body,
    Convolution,
    Indexer,
    Layer,
    Part,
    Product,
    Streams,
    Vector,
)
from openllm.models.qwen3_5 import GAIN_OFFSET, QWEN3_5, UNUSED, delta_net, gated_attention, is_linear
from openllm_core.exceptions import UnsupportedError

_LONGEST_CONTEXT = 2**22
"""A step has a mask of the whole context for each of its rows."""


def qwen4_blocks(config: Config, index: int, feed_forward: Body) -> tuple[Block, ...]:
    gate = config.get("output_gate_type") or config["hidden_act"]
    if gate not in ("sigmoid", "silu"):
        raise UnsupportedError(f"it does not know the output gate {gate}")
    if is_linear(config, index, (FULL, "indexed_attention")):
        mixer: Body = delta_net(config, index)._replace(has_sigmoid_gate=gate == "sigmoid")
    else:
        mixer = _indexed_attention(config, index)
    modules = (in_layer(index, f"{name}_hyper_connection") for name in ("attn", "mlp"))
    return tuple(
        Block(streams_norm(config, f"{module}.hc_norm"), body, streams=_streams(config, module))
        for module, body in zip(modules, (mixer, feed_forward), strict=True)
    )


def streams_norm(config: Config, module: str) -> Vector:
    return Vector(f"{module}.weight", config["hc_count"] * config["hidden_size"], GAIN_OFFSET)


def _streams(config: Config, module: str) -> Streams:
    count, width, rank = config["hc_count"], config["hc_count"] * config["hidden_size"], config["hc_lowrank"]
    return Streams(
        down=Product(width, (Part(f"{module}.input_mix_weight_down", range(rank)),)),
        up=Product(rank, (Part(f"{module}.input_mix_weight_up", range(width)),)),
        feed=Product(width, (Part(f"{module}.block_inject_weight", range(count)),), may_quantize=False),
    )


def _indexed_attention(config: Config, index: int) -> Attention:
    mixer, prefix = gated_attention(config, index), "self_attn.indexer."
    num_heads, size = config["indexer_n_heads"], config["indexer_head_dim"]
    if config["indexer_kv_heads"] != 1 or not mixer.rope or 2 * len(mixer.rope.frequencies) > size:
        raise config.error("the indexer needs one key head, which has room for the attention's RoPE")
    if max(config["max_position_embeddings"], mixer.rope.stretched_length) > _LONGEST_CONTEXT:
        raise UnsupportedError(f"its indexer takes a context of up to {_LONGEST_CONTEXT} tokens")
    projection = product(index, prefix, config["hidden_size"], "index_qk_proj", queries=num_heads * size, key=size)
    indexer = Indexer(
        num_heads,
        config["indexer_budget"],
        projection._replace(may_quantize=False),  # As with a router, rounding would change what is chosen.
        Convolution(None, size, config["indexer_compress_ratio"], is_activated=False),
        *(norm(config, index, f"{prefix}{name}_layernorm", size, GAIN_OFFSET) for name in "qk"),
    )
    return mixer._replace(indexer=indexer)


def _around_layers(config: Config) -> dict[str, Any]:
    module = "model.hyper_connection_mixer"
    return {
        "num_streams": config["hc_count"],
        "final_norm": streams_norm(config, f"{module}.hc_norm"),
        "final_streams": _streams(config, module)._replace(feed=None),
        "unused": UNUSED,
    }


QWEN4 = attrs.evolve(
    QWEN3_5,
    layer=lambda config, index: Layer(qwen4_blocks(config, index, dense(config, index))),
    fields={
        **QWEN3_5.fields,
        **dict.fromkeys(("hc_lowrank", "indexer_n_heads", "indexer_kv_heads", "indexer_budget"), SIZE),
        **dict.fromkeys(("hc_count", "indexer_head_dim"), size_up_to(4096)),
        "indexer_compress_ratio": KERNEL_SIZE,
        "output_gate_type": TEXT,
    },
    defaults={
        **QWEN3_5.defaults,
        "num_key_value_heads": 2,
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    around_layers=_around_layers,
    gguf=None,
)
