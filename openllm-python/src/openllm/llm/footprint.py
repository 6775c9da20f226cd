"""How much memory a model takes once it is loaded, worked out without loading it. It errs on the high side."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np

from openllm.embedding import kind_of
from openllm.kernels.memory import FLOAT16, FLOAT32
from openllm.kernels.mixers import convolution, recurrence
from openllm.kernels.mixers.attention import page_bytes
from openllm.kernels.quantize import BITS, HEAD_BITS, bytes_per_weight
from openllm.kernels.tiles import LANES
from openllm.models.description import (
    EMBEDDING,
    Architecture,
    Attention,
    Convolution,
    Experts,
    Product,
    Recurrence,
)
from openllm.models.gguf.reading import read_gguf
from openllm.models.reading import read_architecture
from openllm.runners.fused.builder import MOST_ROWS
from openllm.runners.step import BLOCK_SIZE
from openllm.store.folders import is_gguf
from openllm.store.selection import gguf_parts
from openllm.weights import tensor_files
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.gguf.file import GgufFile
from openllm.weights.quantized_config import read_quantization, read_small_floats
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import OpenLLMException, UnsupportedError
from openllm_core.json_files import read_json

_BYTES_PER_WORD, _BASE_BYTES = 2300, 48 * 2**20
"""For each entry of the vocabulary, and in any case. Two thirds go to the process that enforces structured output."""
_TORCH_ROWS, _TORCH_ROW_WIDTH = 2048, 16
"""The rows of a step in another library, and the hidden states' worth that each of them holds at the peak."""
_USUAL_CONTEXT = 2048


class LayerPages(NamedTuple):
    block_bytes: int
    window: int | None = None


@attrs.frozen(kw_only=True)
class Footprint:
    """In bytes."""

    weights: int
    working: int
    """The tokenizer, structured output, and the buffers of a step."""
    context_length: int
    """The longest that the model takes."""
    is_fused: bool = False
    layers: tuple[LayerPages, ...] = ()
    state: int = 0
    """What a sequence's recurrent state holds, with a snapshot of it."""

    def cache_bytes(self, num_tokens: int) -> int:
        """What the KV cache needs for one sequence of this length."""
        lengths = [min(num_tokens, window + BLOCK_SIZE) if window else num_tokens for _, window in self.layers]
        pages = (
            -(-length // BLOCK_SIZE) * layer.block_bytes for length, layer in zip(lengths, self.layers, strict=True)
        )
        return self.state + sum(pages)

    def total(self, num_tokens: int) -> int:
        return self.weights + self.working + self.cache_bytes(num_tokens)


def estimate_footprint(
    path: Path, engine: EngineConfig, stored_bytes: int | None = None, *, backend: str | None = None
) -> Footprint:
    """`path` is a GGUF file, or a folder. If that has only `config.json`, `stored_bytes` is its weights' size."""
    may_fuse = backend in (None, "pt") and engine.runner in ("auto", "fused")
    if is_gguf(path):
        return _of_gguf(GgufFile(path), engine, may_fuse=may_fuse)
    if stored_bytes is None:
        stored_bytes = _stored_bytes(path)
    if may_fuse and kind_of(path) == "generates":
        with contextlib.suppress(UnsupportedError):
            architecture = read_architecture(FolderCheckpoint(path).config, path / "config.json")
            return fused_footprint(architecture, _packed_bytes(architecture, path, engine, stored_bytes), engine)
    return _of_transformers(path, engine, stored_bytes)


def fused_footprint(architecture: Architecture, weight_bytes: int, engine: EngineConfig) -> Footprint:
    format = FLOAT32 if _caches_float32(engine) else FLOAT16
    mixers = [mixer for mixer in architecture.find(Attention) if mixer.source is None]
    logit_bytes = 2 * engine.max_num_seqs * architecture.vocab_size * 4
    return Footprint(
        weights=weight_bytes,
        working=_text_bytes(architecture.vocab_size) + MOST_ROWS * _row_bytes(architecture) + logit_bytes,
        context_length=architecture.context_length,
        is_fused=True,
        layers=tuple(
            LayerPages(each.num_kv_heads * page_bytes(each.head_size, format), each.window) for each in mixers
        ),
        state=_state_bytes(architecture),
    )


def _packed_bytes(architecture: Architecture, folder: Path, engine: EngineConfig, stored_bytes: int) -> int:
    products, table = architecture.find(Product), architecture.vocab_size * architecture.hidden_size
    counts = {product: product.num_weights * max(product.num_experts, 1) for product in products}
    quantization, floats = read_quantization(folder), read_small_floats(folder)
    if quantization or floats or not stored_bytes:
        stored_width = 2 if quantization or floats else _declared_width(read_json(folder / "config.json"))
    else:  # A config may name another type than its weights have.
        stored_width = 4 if stored_bytes >= 4 * (sum(counts.values()) + table) else 2
    width = 2 if engine.dtype in ("float16", "bfloat16") else stored_width
    bits = BITS.get(engine.quantize or "")

    def size_of(product: Product) -> float:
        if floats and floats.format == "mxfp4" and product.num_experts:
            return bytes_per_weight(4)
        own_bits = quantization.bits if quantization else bits or (8 if floats and floats.format == "fp8" else None)
        return bytes_per_weight(own_bits) if own_bits and product.may_quantize else width

    head_size = bytes_per_weight(HEAD_BITS) if bits else width
    return int(sum(count * size_of(product) for product, count in counts.items()) + table * (width + head_size))


def _row_bytes(architecture: Architecture) -> int:
    """Products of one shape share their buffers. Each token takes a row for each expert that it is sent to."""
    top_k = max((each.top_k for each in architecture.find(Experts)), default=1)
    shapes = {
        (each.depth, each.num_weights // each.depth, bool(each.num_experts)) for each in architecture.find(Product)
    }
    widths = sum((depth + width) * (top_k if is_routed else 1) for depth, width, is_routed in shapes)
    return 4 * (widths + 2 * max(depth for depth, _, _ in shapes) + architecture.hidden_size * architecture.num_streams)


def _state_bytes(architecture: Architecture) -> int:
    total = 0
    for core in architecture.find(Recurrence):
        state, recent = recurrence.piece_bytes(core.key_size, core.value_size)
        total += core.num_heads * (2 * state * -(-core.value_size // LANES) + recent)
    for each in architecture.find(Convolution):
        state, recent = convolution.piece_bytes(each.size, each.dilation)
        total += -(-each.num_channels // convolution.STRIP) * (2 * state + recent)
    return total


def _of_gguf(file: GgufFile, engine: EngineConfig, *, may_fuse: bool) -> Footprint:
    file_bytes = sum((file.path.parent / name).stat().st_size for name in gguf_parts(file.path.name))
    if may_fuse:
        with contextlib.suppress(UnsupportedError):
            checkpoint, architecture, _ = read_gguf(file)
            is_held_twice = architecture.is_tied and EMBEDDING not in checkpoint.quantized
            table_bytes = checkpoint.views[f"{EMBEDDING}.weight"].num_bytes if is_held_twice else 0
            return fused_footprint(architecture, file_bytes + table_bytes, engine)
    name = file.get("general.architecture", str)
    keys = {
        "num_hidden_layers": "block_count",
        "hidden_size": "embedding_length",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "max_position_embeddings": "context_length",
    }
    # A key may have a value for each layer.
    config = {ours: int(np.max(np.asarray(file.metadata.get(f"{name}.{theirs}", 0)))) for ours, theirs in keys.items()}
    config["vocab_size"] = len(file.metadata.get("tokenizer.ggml.tokens", ()))  # type: ignore[arg-type]
    return _of_config(config, file_bytes, 4 if _caches_float32(engine) else 2)


def _of_transformers(folder: Path, engine: EngineConfig, stored_bytes: int) -> Footprint:
    """On a CPU, torch computes in float32 unless it is told otherwise."""
    stored = read_json(folder / "config.json")
    config = {**stored, **(stored.get("text_config") or {})}
    width = 2 if engine.dtype in ("float16", "bfloat16") else 4
    # Quantising leaves the embeddings and the head wide, and they are much of a small model.
    table = _number(config, "vocab_size") * _number(config, "hidden_size", "d_model", "n_embd")
    num_weights, bits = stored_bytes / _declared_width(config), BITS.get(engine.quantize or "")
    if stored.get("quantization_config"):
        weight_bytes: float = stored_bytes + table * width
    else:
        weight_bytes = num_weights * bytes_per_weight(bits) + 2 * table * width if bits else num_weights * width
    if kind_of(folder) == "generates":
        return _of_config(config, int(weight_bytes), width)
    footprint = _of_config(config, int(weight_bytes), 0)
    length = _number(read_json(folder / "sentence_bert_config.json"), "max_seq_length") or footprint.context_length
    return attrs.evolve(footprint, context_length=length, layers=())


def _of_config(config: Mapping[str, Any], weight_bytes: int, cache_width: int) -> Footprint:
    hidden_size = _number(config, "hidden_size", "d_model", "n_embd")
    num_heads = _number(config, "num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    head_size = _number(config, "head_dim", "d_kv") or hidden_size // num_heads
    token_bytes = 2 * (_number(config, "num_key_value_heads") or num_heads) * head_size * cache_width
    num_layers = _number(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    length = _number(config, "max_position_embeddings", "max_seq_len", "seq_length", "n_positions")
    return Footprint(
        weights=weight_bytes,
        working=_text_bytes(_number(config, "vocab_size")) + _TORCH_ROWS * _TORCH_ROW_WIDTH * hidden_size * 4,
        context_length=length or _USUAL_CONTEXT,
        # An encoder-decoder's prompt and its output may each fill the context.
        layers=(LayerPages(BLOCK_SIZE * token_bytes * num_layers),) * (2 if config.get("is_encoder_decoder") else 1),
    )


def _stored_bytes(folder: Path) -> int:
    try:
        return tensor_files.stored_bytes(folder)
    except OpenLLMException:
        return sum(file.stat().st_size for file in folder.glob("*/*") if file.suffix in (".safetensors", ".bin"))


def _declared_width(config: Mapping[str, Any]) -> int:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return 4 if dtype == "float32" else 2


def _caches_float32(engine: EngineConfig) -> bool:
    return engine.kv_cache_dtype == "float32" or (engine.kv_cache_dtype, engine.dtype) == ("auto", "float32")


def _text_bytes(vocab_size: int) -> int:
    return _BASE_BYTES + _BYTES_PER_WORD * vocab_size


def _number(config: Mapping[str, Any], *names: str) -> int:
    """The first of these fields that is set, or 0."""
    return next((value for name in names if isinstance(value := config.get(name), int) and value > 0), 0)
