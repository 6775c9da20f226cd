"""Qwen4 with Qwen3.5's experts, and with embeddings of n-grams before some layers."""

from typing import Any

import attrs

from openllm.models.blocks import KERNEL_SIZE, LAYER_NUMBERS, ROUTER_TRAINING, in_layer, product
from openllm.models.config_values import SIZE, SWITCH, Config, Kind, size_up_to
from openllm.models.description import Block, Convolution, Integers, Layer, NgramEmbedding
from openllm.models.qwen3_5_moe import QWEN3_5_MOE, routed_and_shared
from openllm.models.qwen4 import QWEN4, qwen4_blocks, streams_norm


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
)
