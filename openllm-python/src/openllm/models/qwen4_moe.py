"""Qwen4 with Qwen3.5's experts, and with embeddings of n-grams before some layers."""

from typing import Any

import attrs

from openllm.models.blocks import KERNEL_SIZE, LAYER_NUMBERS, LINEAR, ROUTER_TRAINING, in_layer, product
from openllm.models.config_values import SIZE, SWITCH, Config, Kind, size_up_to
from openllm.models.description import Block, Convolution, Integers, Layer, NgramEmbedding
from openllm.models.gguf.metadata import Metadata
from openllm.models.qwen3_5_moe import QWEN3_5_MOE, QWEN3_5_MOE_GGUF, mixture_from_gguf, routed_and_shared
from openllm.models.qwen4 import QWEN4, qwen4_blocks, streams_norm
from openllm_core.exceptions import UnsupportedError


def _layer(config: Config, index: int) -> Layer:
    blocks = qwen4_blocks(config, index, routed_and_shared(config, index, renormalizes=config["norm_topk_prob"]))
    return Layer((_ngrams(config, index), *blocks) if index + 1 in config.get("ple_layer_ids", ()) else blocks)


def _ngrams(config: Config, index: int) -> Block:
    hidden, length, end_id = config["hidden_size"], config["ngram_size"], config.get("eos_token_id")
    size, width = config.get("ple_embed_dim") or hidden, config["hc_count"] * hidden
    num_heads, end_id = (
        (length - 1) * config["heads_per_ngram"],
        end_id[0] if end_id and isinstance(end_id, list) else end_id,
    )
    if not num_heads or size % num_heads or not isinstance(end_id, int) or not 0 <= end_id < 2**31:
        raise config.error("n-gram embeddings need an eos_token_id, and heads that divide ple_embed_dim")
    prefix = in_layer(index, "ple")
    body = NgramEmbedding(
        table=f"{prefix}.ple_embedding.ngram_embedding",
        multipliers=Integers(f"{prefix}.ple_embedding.layer_multipliers", length),
        sizes=Integers(f"{prefix}.ple_embedding.ngram_heads_vocab_sizes", num_heads),
        offsets=Integers(f"{prefix}.ple_embedding.ngram_heads_offsets", num_heads),
        end_id=end_id,
        projection=product(index, "ple.", size, key_proj=width, value_proj=hidden),
        key_norm=streams_norm(config, f"{prefix}.norm_key"),
        convolution_norm=streams_norm(config, f"{prefix}.norm_conv"),
        convolution=Convolution(f"{prefix}.conv1d", width, config["ple_conv_kernel_size"], dilation=length),
    )
    return Block(streams_norm(config, f"{prefix}.norm_query"), body)


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config, ratios = mixture_from_gguf(metadata), metadata.by_layer("attention.compress_ratios")
    by_interval = [LINEAR if (index + 1) % config["full_attention_interval"] else "" for index in range(len(ratios))]
    if any(
        kind != LINEAR and not ratio for kind, ratio in zip(config["layer_types"] or by_interval, ratios, strict=True)
    ):
        raise UnsupportedError("it has attention without an indexer")
    return (
        config
        | _ngrams_from_gguf(metadata)
        | {
            "output_gate_type": "sigmoid",
            "hc_count": metadata.size("hyper_connection.count"),
            "hc_lowrank": metadata.size("hyper_connection.low_rank"),
            "indexer_n_heads": metadata.size("attention.indexer.head_count"),
            "indexer_head_dim": metadata.size("attention.indexer.key_length"),
            "indexer_budget": metadata.size("attention.indexer.top_k"),
            "indexer_compress_ratio": metadata.size("attention.compress_ratios"),
        }
    )


def _ngrams_from_gguf(metadata: Metadata) -> dict[str, Any]:
    if "ple.layers" not in metadata:
        return {}
    if len(layers := metadata.integers("ple.layers")) != 1:  # The file has room for one table.
        raise metadata.file.damaged(f"it claims n-grams in {len(layers)} layers")
    length, num_heads = metadata.size("ple.ngram_size"), metadata.size("ple.heads_per_ngram")
    metadata.ignore("ple.image_token_id")
    return {
        "ple_layer_ids": [int(layers[0]) + 1],
        "ngram_size": length,
        "heads_per_ngram": num_heads,
        "ple_embed_dim": (length - 1) * num_heads * metadata.size("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": metadata.size("ple.conv_kernel"),
        "eos_token_id": metadata.need("ple.eos_token_id", int),
    }


_STREAMS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "model.hyper_connection_mixer": "output_hc",
}
_STREAM_PARTS = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_GGUF = attrs.evolve(
    QWEN3_5_MOE_GGUF,
    architectures=("qwen4exp",),
    config=_from_gguf,
    names={
        **QWEN3_5_MOE_GGUF.names,
        **{
            f"{module}.{part}": f"{stem}_{end}"
            for module, stem in _STREAMS.items()
            for part, end in _STREAM_PARTS.items()
        },
        **{f"self_attn.indexer.{letter}_layernorm": f"indexer.{letter}_norm" for letter in "qk"},
        "self_attn.indexer.index_qk_proj": [("indexer.q_proj", "indexer.k_proj")],
        **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
        **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
        "ple.ple_embedding.ngram_embedding": "/per_layer_token_embd",
        "ple.ple_embedding.layer_multipliers": "ple.layer_multipliers",
        "ple.ple_embedding.ngram_heads_offsets": "ple.head_offsets",
        "ple.ple_embedding.ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    },
    merges={
        **QWEN3_5_MOE_GGUF.merges,
        **{f"{stem}_down_inject": (f"{stem}_down", f"{stem}_inject") for stem in ("hc_attn", "hc_ffn")},
    },
)


QWEN4_MOE = attrs.evolve(
    QWEN4,
    layer=_layer,
    fields={
        **QWEN3_5_MOE.fields,
        **QWEN4.fields,
        **dict.fromkeys(("ple_embed_dim", "heads_per_ngram"), SIZE),
        "ple_layer_ids": LAYER_NUMBERS,
        "ple_conv_kernel_size": KERNEL_SIZE,
        "ngram_size": size_up_to(16),
        "norm_topk_prob": SWITCH,
        "eos_token_id": Kind(Any, "anything"),
    },
    defaults={
        **QWEN3_5_MOE.defaults,
        **QWEN4.defaults,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "norm_topk_prob": True,
        "indexer_n_heads": 4,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
    },
    derived=QWEN3_5_MOE.derived,
    # The hashes that these make are among the tensors.
    inert=ROUTER_TRAINING
    | {"seed", "ngram_vocab_size_base", "make_ngram_vocab_size_divisible_by", "split_ngram_parts"}
    | {"num_mtp_layers", "mtp_layer_types"},
    naming=QWEN3_5_MOE.naming,
    gguf=_GGUF,
)
