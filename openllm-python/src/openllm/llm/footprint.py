"""How much memory a model takes once it is loaded, worked out without loading it. It errs on the high side."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from openllm.embedding import kind_of
from openllm.embedding.choose import find_fusable
from openllm.embedding.recipe import Recipe, read_recipe
from openllm.engine.cache.needs import blocks_for, blocks_needed
from openllm.kernels.formats import SPAN
from openllm.kernels.quantize import BITS, bytes_per_weight
from openllm.models.description import (
    Architecture,
    Attention,
    Encoder,
    Experts,
    Product,
    Stack,
)
from openllm.models.encoders.family import TextEncoder
from openllm.models.gguf.mmproj import open_mmproj
from openllm.models.gguf.reading import read_gguf
from openllm.models.reading import read_architecture
from openllm.models.vision.families import folder_vision
from openllm.runners.fused.builder import MOST_ROWS
from openllm.runners.fused.cache import asks_for_float32, foresee_cache
from openllm.runners.fused.sizes import WeightBytes, encoder_weight_bytes, folder_weight_bytes, gguf_weight_bytes
from openllm.runners.fused.tower import tower_config
from openllm.runners.step import BLOCK_SIZE, CacheNeeds
from openllm.store.folders import is_gguf
from openllm.store.selection import gguf_parts
from openllm.text.tokenizers.files import read_settings
from openllm.weights import tensor_files
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.gguf.file import GgufFile
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import OpenLLMException, UnsupportedError
from openllm_core.json_files import read_json

_BYTES_PER_WORD, _BASE_BYTES = 2300, 48 * 2**20
"""For each entry of the vocabulary, and in any case. Two thirds go to the process that enforces structured output."""
_BYTES_PER_INPUT_WORD = 1200
"""The same, for a model that only reads text."""
_TORCH_ROWS, _TORCH_ROW_WIDTH = 2048, 16
"""The rows of a step in another library, and the hidden states' worth that each of them holds at the peak."""
_USUAL_CONTEXT = 2048
_USUAL_PATCHES = 4096
"""That attend to each other. Only a tower that takes an image at its own size, as Qwen's does, may have more."""


@attrs.frozen(kw_only=True)
class Footprint:
    """In bytes."""

    weights: int
    working: int
    """The tokenizer, structured output, and the buffers of a step."""
    context_length: int
    """The longest that the model takes."""
    is_fused: bool = False
    block_bytes: int = 0
    needs: CacheNeeds = attrs.Factory(CacheNeeds)

    def cache_bytes(self, num_tokens: int) -> int:
        """What the KV cache needs for one sequence of this length."""
        return blocks_needed(self.needs, blocks_for(num_tokens)) * self.block_bytes

    def total(self, num_tokens: int) -> int:
        return self.weights + self.working + self.cache_bytes(num_tokens)


def estimate_footprint(
    path: Path,
    engine: EngineConfig,
    stored_bytes: int | None = None,
    *,
    backend: str | None = None,
    trust_remote_code: bool = False,
    projector: Path | None = None,
) -> Footprint:
    """`path` is a GGUF file, or a folder. If that has only `config.json`, `stored_bytes` is its weights' size."""
    may_fuse = backend in (None, "pt") and engine.runner in ("auto", "fused")
    if is_gguf(path):
        file, file_bytes = GgufFile(path), sum((path.parent / name).stat().st_size for name in gguf_parts(path.name))
        return with_tower(gguf_footprint(file, file_bytes, engine, may_fuse=may_fuse), path, engine, projector)
    if stored_bytes is None:
        stored_bytes = _stored_bytes(path)
    if kind_of(path) != "generates":
        if fusable := find_fusable(path, engine, trust_remote_code=trust_remote_code):
            return embedder_footprint(read_recipe(path), fusable.backbone, engine, stored_bytes)
    elif may_fuse:
        with contextlib.suppress(UnsupportedError):
            architecture = read_architecture(FolderCheckpoint(path).config, path / "config.json")
            sizes = folder_weight_bytes(path, architecture, engine, stored_bytes)
            return with_tower(fused_footprint(architecture, sizes.total, engine), path, engine)
    return _of_transformers(path, engine, stored_bytes)


def fused_footprint(architecture: Architecture, weight_bytes: int, engine: EngineConfig) -> Footprint:
    block_bytes, needs = foresee_cache(architecture, engine)
    logit_bytes = 2 * engine.max_num_seqs * architecture.vocab_size * 4
    return Footprint(
        weights=weight_bytes,
        working=_text_bytes(architecture.vocab_size) + MOST_ROWS * _row_bytes(architecture) + logit_bytes,
        context_length=architecture.context_length,
        is_fused=True,
        block_bytes=block_bytes,
        needs=needs,
    )


def with_tower(footprint: Footprint, path: Path, engine: EngineConfig, projector: Path | None = None) -> Footprint:
    """Add the image tower, if the fused runner would load one. `projector` is a GGUF file's `mmproj`."""
    if not footprint.is_fused or not (found := _find_tower(path, engine, projector)):
        return footprint
    encoder, num_bytes = found
    working = footprint.working + _input_bytes(encoder, _USUAL_PATCHES)
    return attrs.evolve(footprint, weights=footprint.weights + num_bytes, working=working)


def _find_tower(path: Path, engine: EngineConfig, projector: Path | None) -> tuple[Encoder, int] | None:
    with contextlib.suppress(OpenLLMException):  # The model then serves only text.
        if is_gguf(path):
            tower = open_mmproj(path, projector)
            return (tower.vision.encoder, tower.num_bytes) if tower else None
        if vision := folder_vision(path):
            width = _declared_width(read_json(path / "config.json"))
            return vision.encoder, encoder_weight_bytes(vision.encoder, tower_config(engine), width).total
    return None


def embedder_weight_bytes(
    folder: Path, backbone: Architecture | TextEncoder, engine: EngineConfig, stored_bytes: int
) -> WeightBytes:
    if isinstance(backbone, Architecture):
        return folder_weight_bytes(folder, backbone, engine, stored_bytes)
    # Older configs name no type, so the files' size tells it.
    is_narrow = 0 < stored_bytes < encoder_weight_bytes(backbone, EngineConfig(), 4).total
    return encoder_weight_bytes(backbone, engine, 2 if is_narrow else 4)


def embedder_footprint(
    recipe: Recipe, backbone: Architecture | TextEncoder, engine: EngineConfig, stored_bytes: int
) -> Footprint:
    """Of a model that embeds or ranks text on the fused kernels."""
    folder = recipe.transformer_path
    length = recipe.length_within(backbone.context_length, read_settings(folder).get("model_max_length"))
    footprint = Footprint(
        weights=embedder_weight_bytes(folder, backbone, engine, stored_bytes).total,
        working=_BASE_BYTES + _BYTES_PER_INPUT_WORD * backbone.vocab_size + _input_bytes(backbone, length),
        context_length=length,
        is_fused=True,
    )
    if isinstance(backbone, TextEncoder):
        return footprint
    block_bytes, needs = foresee_cache(backbone, engine)
    return attrs.evolve(footprint, block_bytes=block_bytes, needs=needs)


def _input_bytes(stack: Stack, length: int) -> int:
    """The buffers of a step, and an input's states. An encoder also keeps two layers' queries, keys and values."""
    widest = max((each.qkv.num_weights // each.qkv.depth for each in stack.find(Attention)), default=0)
    width = 2 * stack.hidden_size + (2 * widest if isinstance(stack, Encoder) else 0)
    return MOST_ROWS * _row_bytes(stack) + 4 * width * max(length, MOST_ROWS)


def _row_bytes(architecture: Stack) -> int:
    """Products of one shape share their buffers. Each token takes a row for each expert that it is sent to."""
    top_k = max((each.top_k for each in architecture.find(Experts)), default=1)
    shapes = {
        (each.depth, each.num_weights // each.depth, bool(each.num_experts)) for each in architecture.find(Product)
    }
    widths = sum((depth + width) * (top_k if is_routed else 1) for depth, width, is_routed in shapes)
    num_streams = architecture.num_streams if isinstance(architecture, Architecture) else 1
    return 4 * (widths + 2 * max(depth for depth, _, _ in shapes) + architecture.hidden_size * num_streams)


def gguf_footprint(file: GgufFile, file_bytes: int, engine: EngineConfig, *, may_fuse: bool) -> Footprint:
    if may_fuse:
        with contextlib.suppress(UnsupportedError):
            checkpoint, architecture, _ = read_gguf(file)
            return fused_footprint(architecture, gguf_weight_bytes(checkpoint, architecture).total, engine)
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
    return _of_config(config, file_bytes, 4 if asks_for_float32(engine) else 2)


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
        weight_bytes = num_weights * bytes_per_weight(bits, SPAN) + 2 * table * width if bits else num_weights * width
    if kind_of(folder) == "generates":
        return _of_config(config, int(weight_bytes), width)
    footprint = _of_config(config, int(weight_bytes), 0)
    length = _number(read_json(folder / "sentence_bert_config.json"), "max_seq_length") or footprint.context_length
    return attrs.evolve(footprint, context_length=length)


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
        block_bytes=BLOCK_SIZE * token_bytes * num_layers,
        # An encoder-decoder's prompt and its output may each fill the context.
        needs=CacheNeeds((None, None) if config.get("is_encoder_decoder") else (None,)),
    )


def _stored_bytes(folder: Path) -> int:
    try:
        return tensor_files.stored_bytes(folder)
    except OpenLLMException:
        return sum(file.stat().st_size for file in folder.glob("*/*") if file.suffix in (".safetensors", ".bin"))


def _declared_width(config: Mapping[str, Any]) -> int:
    dtype = config.get("dtype") or config.get("torch_dtype")
    return 4 if dtype == "float32" else 2


def _text_bytes(vocab_size: int) -> int:
    return _BASE_BYTES + _BYTES_PER_WORD * vocab_size


def _number(config: Mapping[str, Any], *names: str) -> int:
    """The first of these fields that is set, or 0."""
    return next((value for name in names if isinstance(value := config.get(name), int) and value > 0), 0)
