"""Where each layer's keys, values and recurrent state lie, and in which format.

All blocks have one size, so that one pool serves all layers. Layers with the same window share a block table, or
several if they need more room than the other kind. The engine frees a table's blocks as its window leaves them.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.memory import FLOAT16, FLOAT32
from openllm.kernels.mixers import convolution, recurrence
from openllm.kernels.mixers.attention import page_bytes
from openllm.kernels.mixers.indexer import index_bytes
from openllm.kernels.tiles import LANES
from openllm.models.description import Architecture, Attention, Block, Convolution, LayerNorm, Recurrence, Vector
from openllm.runners.fused.packing import input_gain, lengths_name
from openllm.runners.fused.products import biases_of, columns_of
from openllm.runners.step import CacheNeeds
from openllm.weights.adapters import Adapter, LoraPair
from openllm.weights.cache_precision import AttentionWeights, Projection, product_row_lengths
from openllm.weights.packed_file import PackedFile
from openllm_core.engine_config import EngineConfig

logger = logging.getLogger("openllm")

_CACHE_LINE = 64
_USUAL_MOST_TABLES = 8
"""Each table costs the scheduler a little, so a block is not made much smaller than this share of all layers."""


class LayerCache(NamedTuple):
    """The kernels' CACHE."""

    table: int
    offset: int
    page_bytes: int
    format: int
    num_heads: int
    head_size: int


class CachePlan(NamedTuple):
    layers: list[LayerCache]
    windows: tuple[int | None, ...]
    """By table, the widest first."""
    block_bytes: int


class StateLayout:
    """Lays the pieces of a recurrent state into blocks, one after the other."""

    def __init__(self, block_bytes: int) -> None:
        self._block_bytes = block_bytes
        self._end = 0

    @property
    def num_blocks(self) -> int:
        return -(-self._end // self._block_bytes)

    def place(self, num_bytes: int, count: int) -> NDArray[np.int64]:
        """The places of `count` more pieces, as the kernels take them."""
        places = np.empty(count, np.int64)
        for index in range(count):
            if self._end + num_bytes > self.num_blocks * self._block_bytes:
                self._end = self.num_blocks * self._block_bytes
            places[index], self._end = self._end, self._end + num_bytes
        return places


def plan_cache(
    architecture: Architecture, file: PackedFile, adapters: Iterable[Adapter], config: EngineConfig
) -> CachePlan:
    return _lay_out(architecture, _formats(architecture, file, adapters, config), config)


def foresee_cache(architecture: Architecture, config: EngineConfig) -> tuple[int, CacheNeeds]:
    """A block's bytes and a sequence's needs, without the weights, which may yet ask for float32 in some layers."""
    format = FLOAT32 if asks_for_float32(config) else FLOAT16
    plan = _lay_out(architecture, dict.fromkeys(_sources(architecture.find(Attention)), format), config)
    runs: list[tuple[tuple[int, int], int, int]] = []
    for core in architecture.find(Recurrence):
        sizes = recurrence.piece_bytes(core.key_size, core.value_size)
        runs.append((sizes, core.num_heads * -(-core.value_size // LANES), core.num_heads))
    for each in architecture.find(Convolution):
        num_strips = -(-each.num_channels // convolution.STRIP)
        runs.append((convolution.piece_bytes(each.size, each.dilation), num_strips, num_strips))
    # At most: here each run of pieces begins a block, while the program lets it fill up the last one.
    state_blocks = sum(-(-count // (plan.block_bytes // size)) for (size, _), count, _ in runs)
    recent_blocks = sum(-(-count // (plan.block_bytes // size)) for (_, size), _, count in runs)
    return plan.block_bytes, CacheNeeds(plan.windows, None, state_blocks, recent_blocks)


def asks_for_float32(config: EngineConfig) -> bool:
    return config.kv_cache_dtype == "float32" or (config.kv_cache_dtype, config.dtype) == ("auto", "float32")


def _lay_out(architecture: Architecture, formats: Mapping[int, int], config: EngineConfig) -> CachePlan:
    mixers = architecture.find(Attention)
    pages = {layer: page_bytes(mixers[layer].head_size, format) for layer, format in formats.items()}
    sizes = {layer: mixers[layer].num_kv_heads * page + _index_bytes(mixers[layer]) for layer, page in pages.items()}
    longest = min(architecture.context_length, config.max_model_len or architecture.context_length)
    by_window = defaultdict(list)
    for layer in sizes:
        by_window[min(mixers[layer].window or longest, longest)].append(layer)
    totals = [sum(sizes[layer] for layer in layers) for layers in by_window.values()]
    piece = _largest_piece(architecture)
    room = max(min(totals, default=0), *sizes.values(), sum(totals) // _USUAL_MOST_TABLES, piece)

    windows: list[int | None] = []
    places = {}
    for window, layers in sorted(by_window.items(), reverse=True):
        offset = room
        for layer in layers:
            if offset + sizes[layer] > room:
                windows.append(window if window < longest else None)
                offset = 0
            places[layer] = len(windows) - 1, offset
            offset += sizes[layer]
    block_bytes = max([piece, *(offset + sizes[layer] for layer, (_, offset) in places.items())])
    caches = [
        LayerCache(*places[own], pages[own], formats[own], mixer.num_kv_heads, mixer.head_size)
        for mixer, own in zip(mixers, _sources(mixers), strict=True)
    ]
    return CachePlan(caches, tuple(windows) or (None,), block_bytes)


def _index_bytes(mixer: Attention) -> int:
    return index_bytes(mixer.indexer.key_norm.size, mixer.indexer.pooling.size) if mixer.indexer else 0


def _largest_piece(architecture: Architecture) -> int:
    sizes = [convolution.piece_bytes(each.size, each.dilation) for each in architecture.find(Convolution)]
    sizes += [recurrence.piece_bytes(each.key_size, each.value_size) for each in architecture.find(Recurrence)]
    return max([_CACHE_LINE, *map(max, sizes)])


def _sources(mixers: list[Attention]) -> list[int]:
    return [layer if mixer.source is None else mixer.source for layer, mixer in enumerate(mixers)]


def _formats(
    architecture: Architecture, file: PackedFile, adapters: Iterable[Adapter], config: EngineConfig
) -> dict[int, int]:
    """For each layer that has a cache: float16, unless its weights, or an adapter's, make that too coarse."""
    sources = _sources(architecture.find(Attention))
    if asks_for_float32(config):
        return dict.fromkeys(sources, FLOAT32)
    blocks = [
        (block.norm, block.body)
        for block in architecture.find(Block)
        if isinstance(block.body, Attention) and not isinstance(block.norm, LayerNorm)  # No decoder has one.
    ]
    loras = [{}, *(adapter.lora or {} for adapter in adapters)]
    coarse = {
        source
        for reader, source in zip(blocks, sources, strict=True)
        if not all(_weights(reader, blocks[source], file, lora).suit_float16() for lora in loras)
    }
    if coarse:
        finding = f"The keys or values of {len(coarse)} of {len(set(sources))} layers need more than float16"
        if config.kv_cache_dtype == "float16":
            logger.warning("%s, so replies may be inexact or fail. Omit --kv-cache-dtype.", finding)
        else:
            logger.info("%s, and are cached in float32.", finding)
    return {layer: FLOAT32 if layer in coarse and config.kv_cache_dtype != "float16" else FLOAT16 for layer in sources}


def _weights(
    reader: tuple[Vector | None, Attention],
    source: tuple[Vector | None, Attention],
    file: PackedFile,
    lora: Mapping[str, LoraPair],
) -> AttentionWeights:
    """Each layer comes with the norm before it. A LoRA lengthens a row by at most the length of what it adds."""

    def array(vector: Vector | None) -> NDArray[Any] | None:
        return file.arrays[vector.tensor] if vector else None

    def projection(norm: Vector | None, mixer: Attention, index: int, gain: NDArray[Any] | None) -> Projection:
        part, column = mixer.qkv.parts[index], columns_of(mixer.qkv)[index]
        lengths, bias = file.arrays[lengths_name(part)], biases_of(mixer.qkv, file)
        if pair := lora.get(part.module):
            read = pair.a.astype(np.float64) * (input_gain(file.arrays[norm.tensor], mixer) if norm else 1)
            lengths = lengths + product_row_lengths(pair.b[part.rows.start : part.rows.stop], read)
        biases = bias[column : column + len(part.rows)]
        if mixer.has_query_gates and index == 0:
            lengths, biases = (each.reshape(mixer.num_heads, 2, -1)[:, 0].ravel() for each in (lengths, biases))
        return Projection(lengths, biases, gain)

    (_, mixer), (_, writer) = reader, source
    output_lengths = file.arrays[lengths_name(mixer.out.parts[0])]
    if pair := lora.get(mixer.out.parts[0].module):
        output_lengths = output_lengths + product_row_lengths(pair.a.T, pair.b.T)
    value_gain = np.ones(writer.head_size) if writer.normalizes_values else None
    return AttentionWeights(
        hidden_size=mixer.qkv.depth,
        head_size=mixer.head_size,
        num_rotary_pairs=len(mixer.rope.frequencies) if mixer.rope else 0,
        rope_amplitude=mixer.rope.amplitude if mixer.rope else 1.0,
        scale=mixer.scale,
        query=projection(*reader, 0, array(mixer.query_norm)),
        key=projection(*source, 1, array(writer.key_norm)),
        value=projection(*source, len(writer.qkv.parts) - 1, value_gain),
        output_lengths=output_lengths,
    )
