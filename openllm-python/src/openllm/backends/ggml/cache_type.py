"""Whether a GGUF model's keys and values may be cached in float16. llama.cpp has one type for all layers."""

import logging
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from openllm.weights.cache_precision import AttentionWeights, Projection, row_lengths
from openllm.weights.gguf.file import GgufFile, read_bytes
from openllm.weights.gguf.header import Tensor
from openllm.weights.packed_file import Entry, PackedFile, slabs_of
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig

logger = logging.getLogger("openllm")

Layer = Mapping[str, Tensor]
"""A layer's tensors, by their names within it."""


def with_cache_type(config: EngineConfig, files: ModelFiles) -> EngineConfig:
    if config.kv_cache_dtype != "auto" or not _needs_float32(files):
        return config
    logger.info("The model's keys or values need more than float16, and are cached in float32.")
    return config.updated(kv_cache_dtype="float32")


def _needs_float32(files: ModelFiles) -> bool:
    """The answer is kept, since it takes all of the attention's weights."""

    def entries() -> Iterator[Entry]:
        yield "needs_float32", np.array([not all(each.suit_float16() for each in _attentions(files.path))], np.uint8)

    return bool(PackedFile(files.cache_dir, "cache-type", entries, files.reading).arrays["needs_float32"][0])


def _attentions(path: Path) -> Iterator[AttentionWeights]:
    try:
        file = GgufFile(path)
        layers: dict[str, dict[str, Tensor]] = {}
        for tensor in file.tensors.values():
            if name := re.fullmatch(r"blk\.(\d+)\.(attn_.*)", tensor.name):
                layers.setdefault(name[1], {})[name[2]] = tensor
        for layer in layers.values():
            has_inputs = "attn_qkv.weight" in layer or all(f"attn_{letter}.weight" in layer for letter in "qkv")
            if has_inputs and {"attn_norm.weight", "attn_output.weight"} <= layer.keys():
                yield from _attention(layer, _head_size(file, layer))
    except Exception as error:  # llama.cpp knows more types and layouts, and has the better word for damage.
        logger.warning("Cannot tell whether float16 holds %s's keys and values (%r).", path.name, error)


def _head_size(file: GgufFile, layer: Layer) -> int:
    def setting(name: str) -> Any:
        return file.metadata[f"{file.get('general.architecture', str)}.{name}"]

    if "attn_k_norm.weight" in layer:
        return int(layer["attn_k_norm.weight"].shape[-1])
    try:
        return int(setting("attention.key_length"))
    except KeyError:
        return int(setting("embedding_length") // np.max(setting("attention.head_count")))


def _attention(layer: Layer, head_size: int) -> Iterator[AttentionWeights]:
    """Once for each way in which an architecture may pair a head's channels: by halves, or as neighbours."""
    output_lengths = row_lengths(np.transpose([row_lengths(slab.T) for slab in _slabs(layer["attn_output.weight"])]))
    if "attn_qkv.weight" in layer:
        stacked = _lengths_and_bias(layer, "attn_qkv")
        made = np.split(stacked, [len(output_lengths), (len(output_lengths) + stacked.shape[1]) // 2], axis=1)
    else:
        made = [_lengths_and_bias(layer, f"attn_{letter}") for letter in "qkv"]
    gains = [_vector(layer, f"attn_{letter}_norm.weight") for letter in "qk"]
    channels = np.arange(head_size)
    for order in (channels, channels.reshape(-1, 2).T.ravel()):
        yield AttentionWeights(
            hidden_size=math.prod(layer["attn_norm.weight"].shape),
            head_size=head_size,
            num_rotary_pairs=head_size // 2,
            query=_reordered(made[0], gains[0], order),
            key=_reordered(made[1], gains[1], order),
            value=Projection(*made[2]),
            output_lengths=output_lengths,
        )


def _reordered(rows: NDArray[Any], gain: NDArray[Any] | None, order: NDArray[Any]) -> Projection:
    lengths, bias = rows.reshape(2, -1, len(order))[..., order].reshape(2, -1)
    return Projection(lengths, bias, None if gain is None else gain[order])


def _lengths_and_bias(layer: Layer, module: str) -> NDArray[Any]:
    """As two rows. A LayerNorm's shift is a bias too, once it has passed the weights."""
    gain, shift, bias = (_vector(layer, name) for name in ("attn_norm.weight", "attn_norm.bias", f"{module}.bias"))
    assert gain is not None
    shift = np.zeros_like(gain) if shift is None else shift
    rows = np.hstack([[row_lengths(slab, gain), slab @ shift] for slab in _slabs(layer[f"{module}.weight"])])
    if bias is not None:
        rows[1] += bias
    return rows


def _slabs(tensor: Tensor) -> Iterator[NDArray[np.float32]]:
    return (_widened(tensor, rows) for rows in slabs_of(range(math.prod(tensor.shape[:-1])), tensor.shape[-1]))


def _vector(layer: Layer, name: str) -> NDArray[np.float32] | None:
    return np.concatenate(list(_slabs(layer[name]))).ravel() if name in layer else None


def _widened(tensor: Tensor, rows: range) -> NDArray[np.float32]:
    """By the `gguf` package, which knows types that our kernels do not."""
    kind, row_bytes = gguf.GGMLQuantizationType(tensor.type_id), (tensor.num_bytes or 0) // math.prod(tensor.shape[:-1])
    raw = read_bytes(tensor, rows.start * row_bytes, rows.stop * row_bytes)
    return np.asarray(gguf.dequantize(raw.reshape(len(rows), -1), kind), np.float32)
