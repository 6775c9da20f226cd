"""Turns a model's description and its packed weights into the instructions of a step."""

import itertools
import math
from typing import NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.products import project, record_of
from openllm.kernels.streams import feed_streams, mix_streams
from openllm.models.description import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    Activation,
    Architecture,
    Attention,
    Block,
    DeltaNet,
    Dense,
    Experts,
    LayerEmbedding,
    Mamba,
    NgramEmbedding,
    Norm,
    Parallel,
    Product,
    ShortConvolution,
    Streams,
)
from openllm.models.vision.description import Vision
from openllm.runners.fused import feed_forward, mixers
from openllm.runners.fused.builder import DecoderBuilder, Floats
from openllm.runners.fused.cache import CachePlan
from openllm.runners.fused.images import coordinates_of, image_rows, runs_around
from openllm.runners.fused.ngrams import add_ngrams, look_up_ngrams
from openllm.runners.layout import Layout
from openllm.weights.adapters import Adapter
from openllm.weights.packed_file import PackedFile


class Stage(NamedTuple):
    """A run of the code that ends where a layer has cached its keys and values, and has yet to attend to them."""

    words: slice
    inputs: list[Floats]
    outputs: list[Floats]
    """The buffers that the next stage reads."""


class Program:
    """Up to `cut` it fills the cache. The rest serves only the logits, so it runs on just the rows that want them."""

    def __init__(
        self,
        architecture: Architecture,
        file: PackedFile,
        adapters: list[Adapter],
        cache: CachePlan,
        vision: Vision | None = None,
    ) -> None:
        self._architecture, self._file, self._vision = architecture, file, vision
        self._code = code = DecoderBuilder(architecture, file, adapters, cache, vision.both_ways if vision else None)
        self._ngrams = architecture.find(NgramEmbedding)
        self._size, self._width = architecture.hidden_size, architecture.hidden_size * architecture.num_streams
        self._hidden = code.buffer("hidden", self._width)
        for index, layer in enumerate(architecture.layers):
            for block in layer.blocks:
                self._block(index, block, self._hidden, self._hidden)
            if layer.scalar:
                code.add(self._hidden, 0.0, self._hidden, self._width, float(code.array(layer.scalar)[0]))
        self.last = self._read(self._hidden, architecture.final_norm, architecture.final_streams)
        self.code = np.concatenate([instruction.words for instruction in code.instructions])
        self.cut = sum(len(instruction.words) for instruction in code.instructions[: code.num_caching])
        self.buffers = code.row_buffers()
        """Any of them may be written before the cut and read after it."""
        self.scratch_size = code.scratch_size
        self.num_state_blocks, self.num_recent_blocks = code.state.num_blocks, code.recent.num_blocks

    def stages(self) -> list[Stage]:
        """The last has no end, so that it takes in the head."""
        offsets = [*itertools.accumulate((len(each.words) for each in self._code.instructions), initial=0)]
        always = [self._hidden, *(self._embeddings() if self._architecture.layer_embedding_size else ())]
        pauses = [(offsets[count], [*always, *buffers]) for count, buffers in self._code.pauses]
        bounds = itertools.pairwise([(0, []), *pauses, (None, [])])
        return [Stage(slice(start, end), inputs, outputs) for (start, inputs), (end, outputs) in bounds]

    def embed(self, layout: Layout) -> None:
        architecture, token_ids, count = self._architecture, layout.token_ids, len(layout.token_ids)
        filled = [*image_rows(layout)] if layout.has_images else []
        if filled and self._vision:
            looked_up = np.array(token_ids)
            looked_up[np.concatenate([rows for rows, _ in filled])] = self._vision.lookup_id
            token_ids = looked_up.tolist()
        self._hidden[:count, self._width :] = 0  # A NaN of an earlier step may have reached the padding.
        embeddings = self._code.table(EMBEDDING).rows(token_ids)[:, : self._size]
        for start in range(0, self._width, self._size):
            self._hidden[:count, start : start + self._size] = embeddings
        if architecture.embedding_scale != 1:
            self._hidden[:count, : self._width] *= architecture.embedding_scale
        for own, encoded in filled:
            self._hidden[own, : self._width] = np.tile(encoded, architecture.num_streams)
        if architecture.layer_embedding_size:
            (first, by_layer), rows = self._embeddings(), self._code.table(LAYER_EMBEDDING).rows(token_ids)
            first[:count], by_layer[:count, : rows.shape[1]] = self._hidden[:count], rows
        for ngrams in self._ngrams:
            look_up_ngrams(self._code, ngrams, (chunk for _, chunk in layout.placed))

    def position(self, layout: Layout, is_long: list[bool]) -> None:
        code, vision, positions = self._code, self._vision, np.array(layout.positions, np.float32)
        for rope, table in code.rope_tables.items():
            if rope and layout.has_images and vision and vision.rope_sections:
                coordinates = np.concatenate([coordinates_of(chunk, rope.shift) for _, chunk in layout.placed])
                by_axes = attrs.evolve(rope, shift=0, axes=vision.rope_axes(len(rope.frequencies)))
                by_axes.fill(table[: len(positions)], coordinates.astype(np.float32), is_long)
            elif rope:
                rope.fill(table[: len(positions)], positions, is_long)
        if vision and vision.attends_both_ways:
            code.behind[:] = code.ahead[:] = 0
            for rows, behind, ahead in runs_around(layout):
                code.behind[rows], code.ahead[rows] = behind, ahead

    def head(self, logits: Floats) -> NDArray[np.int64]:
        """The code that follows the program, to write each row's logits."""
        matrix = record_of(self._file.matrix(HEAD))
        return project(matrix=matrix, x=self.last, out=logits, accumulate=False, spans=self._code.spans).words

    def _block(self, index: int, block: Block, source: Floats, target: Floats, *, is_first: bool = False) -> None:
        """Add a block's output to `target`, or replace that if it `is_first`."""
        code, body, size = self._code, block.body, self._size
        x = self._read(source, block.norm, block.streams) if block.norm else source
        if isinstance(body, NgramEmbedding):
            add_ngrams(code, body, x, target)
            return
        out = target if is_first else code.buffer("branch" if target is self._hidden else "twig", size)
        if isinstance(body, Experts):
            routed = code.normalize(source, body.router_norm, code.buffer("routed", size)) if body.router_norm else x
            feed_forward.experts(code, body, x, routed, out)
        elif isinstance(body, Parallel):
            for place, inner in enumerate(body.blocks):
                self._block(index, inner, x, out, is_first=place == 0)
        elif is_first or block.post_norm or block.gate or block.streams or block.scale != 1:
            code.project(*self._up_to_last_product(index, body, x), out)
        else:
            code.project(*self._up_to_last_product(index, body, x), target, accumulate=True)
            return
        if block.post_norm:
            code.normalize(out, block.post_norm, out)
        if block.gate:
            code.gate(out, code.project(block.gate, x, "gates"), 1, size, 1, is_by_head=True)
        if block.streams and block.streams.feed:
            gates, count = code.project(block.streams.feed, self._normed(), "gates"), self._architecture.num_streams
            code.emit(feed_streams(x=out, gates=gates, num_streams=count, size=size, streams=target))
        elif out is not target:
            code.add(out, block.scale, target, size)
        elif block.scale != 1:
            code.add(out, 0.0, out, size, block.scale)

    def _up_to_last_product(
        self, index: int, body: Attention | ShortConvolution | DeltaNet | Mamba | Dense | LayerEmbedding, x: Floats
    ) -> tuple[Product, Floats]:
        """Return that product and its input, so that it can add to the residual stream directly."""
        code = self._code
        match body:
            case Attention():
                return body.out, mixers.attend(code, body, x)
            case ShortConvolution():
                return body.out, mixers.short_convolution(code, body, x)
            case DeltaNet():
                return body.recurrence.out, mixers.delta_net(code, body, x)
            case Mamba():
                return body.recurrence.out, mixers.mamba(code, body, x)
            case Dense():
                return body.down, feed_forward.dense(code, body, x)
            case LayerEmbedding():
                gate, own = code.project(body.gate, x), self._layer_embedding(index, body)
                return body.down, code.activate(body.activation, gate, own, body.down.depth)

    def _normed(self) -> Floats:
        return self._code.buffer("normed", self._width)

    def _read(self, source: Floats, norm: Norm, streams: Streams | None) -> Floats:
        code, count, size = self._code, self._architecture.num_streams, self._size
        normed = code.normalize(source, norm, self._normed(), groups=(count, size))
        if not streams:
            return normed
        rank, mixed = streams.up.depth, code.buffer("mixed streams", size)
        shrunk_silu = Activation(slope=1 / count, up_offset=1 / count)
        low = code.activate(shrunk_silu, code.project(streams.down, normed), code.buffer("zeros", rank), rank)
        gates = code.project(streams.up, low)
        code.emit(mix_streams(streams=normed, gates=gates, num_streams=count, size=size, out=mixed), size)
        return mixed

    def _layer_embedding(self, index: int, body: LayerEmbedding) -> Floats:
        (first, by_layer), size = self._embeddings(), self._architecture.layer_embedding_size
        own = self._code.project(body.projection, first, self._code.buffer("layer embedding", size))
        # The projection is to be divided by the root of the hidden size first, which matters only to the epsilon.
        self._code.normalize(own, body.projection_norm, own, epsilon_factor=self._size)
        self._code.add(by_layer[:, index * size :], math.sqrt(size), own, size, math.sqrt(0.5))
        return own

    def _embeddings(self) -> tuple[Floats, Floats]:
        """Each token's first embedding, and its embeddings for the layers."""
        first = self._code.buffer("embedding", self._size)
        return first, self._code.buffer(
            "layer embeddings", self._architecture.layer_embedding_size * len(self._architecture.layers)
        )
