"""How much memory a model's packed matrices take, told from its config before any weights are read.

Tables of embeddings do not count: they are mapped, and only the rows in use are ever read.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from openllm.kernels.formats import LAYOUTS, SPAN, WITH_ZERO_POINTS
from openllm.kernels.memory import MXFP4
from openllm.kernels.quantize import BITS, bytes_per_weight
from openllm.kernels.tiles import LANES
from openllm.models.description import EMBEDDING, HEAD, Architecture, Experts, Part, Product
from openllm.models.families import text_config
from openllm.runners.fused.widths import head_bits, widths_of
from openllm.weights.gguf.checkpoint import GgufCheckpoint
from openllm.weights.quantized_config import read_quantization, read_small_floats
from openllm_core.engine_config import EngineConfig
from openllm_core.json_files import read_json


class WeightBytes(NamedTuple):
    total: int
    active: int
    """What one token reads. Of a mixture's experts, that is only the chosen ones."""


def folder_weight_bytes(folder: Path, architecture: Architecture, config: EngineConfig, file_bytes: int) -> WeightBytes:
    """The folder need hold only its configs. `file_bytes` is the size of its files of weights."""
    quantization, floats, bits = read_quantization(folder), read_small_floats(folder), BITS.get(config.quantize or "")
    widths = widths_of(architecture, bits) if bits else {}
    is_rounded = config.dtype in ("float16", "bfloat16")
    float_bytes = 4 if not is_rounded and _is_float32(folder, architecture, file_bytes) else 2

    def bytes_of_one(product: Product, part: Part) -> float:
        if floats and floats.format == "mxfp4" and product.num_experts:
            return _in_groups(MXFP4, SPAN)
        if part in widths:
            return bytes_per_weight(widths[part], product.depth)
        if quantization and product.may_quantize:
            group_size = quantization.group_size if quantization.group_size > 0 else product.depth
            return _in_groups(WITH_ZERO_POINTS[quantization.bits], group_size)
        return 1 + 4 / floats.block[1] if floats and floats.format == "fp8" and product.may_quantize else float_bytes

    def bytes_of(product: Product) -> float:
        return sum(product.depth * len(part.rows) * bytes_of_one(product, part) for part in _first_copy(product).parts)

    of_head = bytes_per_weight(head_bits(bits), architecture.hidden_size) if bits else float_bytes
    return _summed(architecture, bytes_of, architecture.vocab_size * architecture.hidden_size * of_head)


def gguf_weight_bytes(checkpoint: GgufCheckpoint, architecture: Architecture) -> WeightBytes:
    def bytes_of(product: Product) -> float:
        views = [(part, checkpoint.views[f"{part.module}.weight"]) for part in _first_copy(product).parts]
        return sum(view.num_bytes * len(part.rows) / view.shape[0] for part, view in views)

    head = checkpoint.views[f"{EMBEDDING if architecture.is_tied else HEAD}.weight"]
    return _summed(architecture, bytes_of, head.num_bytes)


def num_weights(architecture: Architecture) -> WeightBytes:
    """As if each took a byte."""
    return _summed(architecture, lambda each: each.num_weights, architecture.vocab_size * architecture.hidden_size)


def _summed(architecture: Architecture, bytes_of: Callable[[Product], float], head_bytes: float) -> WeightBytes:
    """`bytes_of` gives one expert's."""
    products = architecture.find(Product)
    dense = head_bytes + sum(bytes_of(product) for product in products if not product.num_experts)
    experts = sum(bytes_of(product) * product.num_experts for product in products if product.num_experts)
    chosen = sum(mix.top_k * (bytes_of(mix.each.gate_up) + bytes_of(mix.each.down)) for mix in architecture.find(Experts))
    return WeightBytes(int(dense + experts), int(dense + chosen))


def _first_copy(product: Product) -> Product:
    return next(product.copies())


def _in_groups(format: int, group_size: int) -> float:
    return LAYOUTS[format].bits / 8 + LAYOUTS[format].header_bytes / LANES / group_size


def _is_float32(folder: Path, architecture: Architecture, file_bytes: int) -> bool:
    """Many a config says so of 16-bit weights, so the files must be large enough too."""
    stored = read_json(folder / "config.json")
    named = {str(each.get(key)) for each in (stored, text_config(stored)) for key in ("dtype", "torch_dtype")}
    return not named & {"float16", "bfloat16"} and file_bytes >= 4 * num_weights(architecture).total
