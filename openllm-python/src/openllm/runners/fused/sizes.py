"""How much memory a model's packed weights take, told from its config before any of them is read."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from openllm.kernels.formats import LAYOUTS, SPAN, WITH_ZERO_POINTS
from openllm.kernels.memory import MXFP4
from openllm.kernels.quantize import BITS, bytes_per_weight
from openllm.models.description import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    Architecture,
    Array,
    Encoder,
    Experts,
    NgramEmbedding,
    Part,
    Product,
)
from openllm.models.families import text_config
from openllm.runners.fused.widths import head_bits, widths_of
from openllm.weights.gguf.checkpoint import GgufCheckpoint
from openllm.weights.quantized_config import read_quantization, read_small_floats
from openllm_core.engine_config import EngineConfig
from openllm_core.json_files import read_json


class WeightBytes(NamedTuple):
    matrices: int
    active: int
    """Those of the matrices that one token reads. Of a mixture's experts, that is only the chosen ones."""
    tables: int = 0
    """Embeddings. They are mapped and only the rows in use are read, so they need not fit."""

    @property
    def total(self) -> int:
        return self.matrices + self.tables


def folder_weight_bytes(folder: Path, architecture: Architecture, config: EngineConfig, file_bytes: int) -> WeightBytes:
    """The folder need hold only its configs. `file_bytes` is the size of its weights, or 0 if that is unknown."""
    quantization, floats, bits = read_quantization(folder), read_small_floats(folder), BITS.get(config.quantize or "")
    widths = widths_of(attrs.evolve(architecture, layers=_first_experts(architecture.layers)), bits) if bits else {}
    is_rounded = config.dtype in ("float16", "bfloat16")
    float_bytes = 4 if not is_rounded and _is_float32(folder, architecture, file_bytes) else 2

    def bytes_of_one(product: Product, part: Part) -> float:
        if floats and floats.format == "mxfp4" and product.num_experts:
            return LAYOUTS[MXFP4].bytes_per_weight(SPAN)
        if part in widths:
            return bytes_per_weight(widths[part], product.depth)
        if quantization and product.may_quantize:
            group_size = quantization.group_size if quantization.group_size > 0 else product.depth
            return LAYOUTS[WITH_ZERO_POINTS[quantization.bits]].bytes_per_weight(group_size)
        return 1 + 4 / floats.block[1] if floats and floats.format == "fp8" and product.may_quantize else float_bytes

    def bytes_of(product: Product) -> float:
        return sum(product.depth * len(part.rows) * bytes_of_one(product, part) for part in _first_copy(product).parts)

    of_head = bytes_per_weight(head_bits(bits), architecture.hidden_size) if bits else float_bytes
    head = architecture.vocab_size * architecture.hidden_size
    is_the_head = architecture.has_head and architecture.is_tied and bits == 4
    tables = _num_in_layer_tables(architecture) + (0 if is_the_head else head)
    return _summed(architecture, bytes_of, head * of_head * architecture.has_head, tables * float_bytes)


def encoder_weight_bytes(encoder: Encoder, config: EngineConfig, float_bytes: int) -> WeightBytes:
    """`float_bytes` is the size of one weight as it is stored."""
    bits = BITS.get(config.quantize or "")
    widths = widths_of(encoder, bits) if bits else {}
    float_bytes = 2 if config.dtype in ("float16", "bfloat16") else float_bytes
    matrices = sum(
        each.depth * len(part.rows) * (bytes_per_weight(widths[part], each.depth) if part in widths else float_bytes)
        for each in set(encoder.find(Product))
        for part in each.parts
    )
    tables = sum(math.prod(array.shape) for array in set(encoder.find(Array)))
    return WeightBytes(int(matrices), int(matrices), tables * float_bytes)


def gguf_weight_bytes(checkpoint: GgufCheckpoint, architecture: Architecture) -> WeightBytes:
    def bytes_of(product: Product) -> float:
        views = [(part, checkpoint.views[f"{part.module}.weight"]) for part in _first_copy(product).parts]
        return sum(view.num_bytes * len(part.rows) / view.shape[0] for part, view in views)

    head = checkpoint.views[f"{EMBEDDING if architecture.is_tied else HEAD}.weight"].num_bytes
    is_the_head = architecture.is_tied and EMBEDDING in checkpoint.quantized
    names = [LAYER_EMBEDDING] if is_the_head else [LAYER_EMBEDDING, EMBEDDING]
    names += [each.table for each in architecture.find(NgramEmbedding)]
    tables = sum(view.num_bytes for name in names if (view := checkpoint.views.get(f"{name}.weight")))
    return _summed(architecture, bytes_of, head, tables)


def num_weights(architecture: Architecture) -> WeightBytes:
    """As if each took a byte, and none were held twice."""
    head = architecture.vocab_size * architecture.hidden_size
    tables = _num_in_layer_tables(architecture) + (0 if architecture.is_tied and architecture.has_head else head)
    return _summed(architecture, lambda product: product.num_weights, head * architecture.has_head, tables)


def _summed(architecture: Architecture, bytes_of: Callable[[Product], float], head: float, tables: int) -> WeightBytes:
    """`bytes_of` gives one expert's."""
    products, mixtures = architecture.find(Product), architecture.find(Experts)
    dense = head + sum(bytes_of(product) for product in products if not product.num_experts)
    experts = sum(bytes_of(product) * product.num_experts for product in products if product.num_experts)
    chosen = sum(mix.top_k * (bytes_of(mix.each.gate_up) + bytes_of(mix.each.down)) for mix in mixtures)
    return WeightBytes(int(dense + experts), int(dense + chosen), tables)


def _num_in_layer_tables(architecture: Architecture) -> int:
    return architecture.vocab_size * len(architecture.layers) * architecture.layer_embedding_size


def _first_experts(node: Any) -> Any:
    """The description with one expert in each mixture. They are all alike, and a config may ask for millions."""
    if isinstance(node, Product):
        return node._replace(num_experts=min(node.num_experts, 1))
    return getattr(node, "_make", tuple)(map(_first_experts, node)) if isinstance(node, tuple) else node


def _first_copy(product: Product) -> Product:
    return next(product.copies())


def _is_float32(folder: Path, architecture: Architecture, file_bytes: int) -> bool:
    """Many a config says so of 16-bit weights, so the files must be large enough too."""
    stored = read_json(folder / "config.json")
    named = {str(each.get(key)) for each in (stored, text_config(stored)) for key in ("dtype", "torch_dtype")}
    if not file_bytes:
        return "float32" in named
    return not named & {"float16", "bfloat16"} and file_bytes >= 4 * num_weights(architecture).total
