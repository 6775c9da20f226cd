"""Chooses each layer's cache format: float16, unless its weights, or an adapter's, make that too coarse."""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from openllm.kernels.decoder import OUT, QKV
from openllm.kernels.memory import FLOAT16, FLOAT32
from openllm.models.description import Architecture, layer_name
from openllm.runners.fused.packing import LAYER_GAINS, lengths_name, product_name
from openllm.weights.adapters import Adapter, LoraPair
from openllm.weights.cache_precision import AttentionWeights, Projection, product_row_lengths
from openllm.weights.packed_file import PackedFile
from openllm_core.engine_config import EngineConfig

logger = logging.getLogger("openllm")


def cache_formats(
    architecture: Architecture, file: PackedFile, adapters: Iterable[Adapter], config: EngineConfig
) -> list[int]:
    layers = range(architecture.num_layers)
    if config.kv_cache_dtype == "float32" or (config.kv_cache_dtype, config.dtype) == ("auto", "float32"):
        return [FLOAT32 for _ in layers]
    loras = [{}, *(adapter.lora or {} for adapter in adapters)]
    suits = [all(_attention(architecture, file, layer, lora).suit_float16() for lora in loras) for layer in layers]
    if not all(suits):
        finding = f"The keys or values of {suits.count(False)} of {len(layers)} layers need more than float16"
        if config.kv_cache_dtype == "float16":
            logger.warning("%s, so replies may be inexact or fail. Omit --kv-cache-dtype.", finding)
        else:
            logger.info("%s, and are cached in float32.", finding)
    return [FLOAT16 if suit or config.kv_cache_dtype == "float16" else FLOAT32 for suit in suits]


def _attention(
    architecture: Architecture, file: PackedFile, layer: int, lora: Mapping[str, LoraPair]
) -> AttentionWeights:
    """A LoRA lengthens a row by at most the length of what it adds."""
    gains = {field: file.arrays.get(layer_name(layer, module)) for field, module in LAYER_GAINS.items()}
    product, bias = architecture.products[QKV], file.matrix(product_name(layer, QKV)).bias
    projections = []
    for index, gain in enumerate((gains["query_gain"], gains["key_gain"], None)):
        (module, rows), column = product.parts[index], product.columns[index]
        lengths = file.arrays[lengths_name(layer, QKV, index)]
        if pair := lora.get(layer_name(layer, module)):
            read = pair.a.astype(np.float64) * file.arrays[layer_name(layer, LAYER_GAINS["attention_gain"])]
            lengths = lengths + product_row_lengths(pair.b[rows.start : rows.stop], read)
        projections.append(Projection(lengths, 0.0 if bias is None else bias[column : column + len(rows)], gain))
    output_lengths = file.arrays[lengths_name(layer, OUT, 0)]
    if pair := lora.get(layer_name(layer, architecture.products[OUT].parts[0].module)):
        output_lengths = output_lengths + product_row_lengths(pair.a.T, pair.b.T)
    return AttentionWeights(
        hidden_size=architecture.hidden_size,
        head_size=architecture.head_size,
        num_rotary_pairs=architecture.num_rotary_pairs(layer),
        rope_amplitude=architecture.rope.amplitude,
        query=projections[0],
        key=projections[1],
        value=projections[2],
        output_lengths=output_lengths,
    )
