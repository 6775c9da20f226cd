"""Turns a model's description and its packed weights into the instructions of a step."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.feed_forward.dense import activate
from openllm.kernels.feed_forward.experts import GROUP, PICK, mix_experts
from openllm.kernels.matrix import WIDEST_GROUP, address, aligned_zeros, round_up
from openllm.kernels.mixers.attention import attention_operation, remember, scratch_size
from openllm.kernels.products import SPARE_ROWS, adapt, input_words, project, record_of
from openllm.kernels.program import Instruction
from openllm.kernels.rows import add, normalize
from openllm.kernels.tiles import LANES
from openllm.models.description import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    Architecture,
    Attention,
    Block,
    Dense,
    Experts,
    LayerEmbedding,
    Parallel,
    Product,
    Vector,
)
from openllm.models.rope import Rope
from openllm.runners.fused.cache import CachePlan
from openllm.runners.fused.packing import name_of
from openllm.runners.fused.products import columns_of, pack_loras
from openllm.weights.adapters import Adapter
from openllm.weights.packed_file import PackedFile

Floats: TypeAlias = NDArray[np.float32]

MOST_ROWS = 512
"""In one run of the program. Rows that are never written take no memory."""
ADAPTED_ROWS_PER_TASK = 24


class Program:
    """Up to `cut` it fills the cache. The rest serves only the logits, so it runs on just the rows that want them."""

    def __init__(self, architecture: Architecture, file: PackedFile, adapters: list[Adapter], cache: CachePlan) -> None:
        self._architecture, self._file, self._adapters, self._cache = architecture, file, adapters, cache
        self._instructions: list[Instruction] = []
        self._buffers: dict[tuple[str, int], Floats] = {}
        self._rope_tables: dict[Rope | None, Floats] = {}
        self._lora_matrices: list[object] = []
        self.scratch_size = LANES
        """The floats that each thread needs for itself."""
        self.cut = 0
        self.carried: list[Floats] = []
        """The buffers that are written before the cut and read after it."""
        size = architecture.hidden_size
        self._hidden = self._buffer("hidden", size)
        self._spans = self._buffer(
            "spans", 2 * round_up(max(each.depth for each in architecture.find(Product)), WIDEST_GROUP)
        )
        for index, layer in enumerate(architecture.layers):
            for block in layer.blocks:
                self._block(index, block, self._hidden)
            if layer.scalar:
                self._add(self._hidden, 0.0, self._hidden, size, float(self._array(layer.scalar)[0]))
        self._last = self._normalize(self._hidden, architecture.final_norm, self._buffer("normed", size))
        self.code = np.concatenate([instruction.words for instruction in self._instructions])

    def embed(self, token_ids: list[int]) -> None:
        architecture, count, size = self._architecture, len(token_ids), self._architecture.hidden_size
        self._hidden[:count, size:] = 0  # A NaN of an earlier step may have reached the padding.
        self._hidden[:count, :size] = self._file.arrays[EMBEDDING][token_ids]
        if architecture.embedding_scale != 1:
            self._hidden[:count, :size] *= architecture.embedding_scale
        if architecture.layer_embedding_size:
            first, by_layer = self._embeddings()
            first[:count] = self._hidden[:count]
            by_layer[:count, : self._file.arrays[LAYER_EMBEDDING].shape[1]] = self._file.arrays[LAYER_EMBEDDING][
                token_ids
            ]

    def position(self, positions: list[int], is_long: list[bool]) -> None:
        as_floats = np.array(positions, np.float32)
        for rope, table in self._rope_tables.items():
            if rope:
                rope.fill(table[: len(positions)], as_floats, is_long)

    def head(self, logits: Floats) -> NDArray[np.int64]:
        """The code that follows the program, to write each row's logits."""
        matrix = record_of(self._file.matrix(HEAD))
        return project(matrix=matrix, x=self._last, out=logits, accumulate=False, spans=self._spans).words

    def _block(self, index: int, block: Block, target: Floats, *, is_first: bool = False) -> None:
        """Add a block's output to `target`, or replace that if it `is_first`."""
        body, size = block.body, self._architecture.hidden_size
        x = self._normalize(self._hidden, block.norm, self._buffer("normed", size)) if block.norm else self._hidden
        is_direct = isinstance(body, Attention | Dense) and not block.post_norm and block.scale == 1 and not is_first
        out = target if is_direct or is_first else self._buffer("branch" if target is self._hidden else "twig", size)
        match body:
            case Attention():
                self._attention(index, body, x, out, is_direct)
            case Dense():
                gate_up = self._project(body.gate_up, x)
                self._gate(body, gate_up, gate_up[:, columns_of(body.gate_up)[1] :], out, is_direct)
            case Experts():
                self._experts(body, x, out)
            case LayerEmbedding():
                self._gate(body, self._project(body.gate, x), self._layer_embedding(index, body), out, is_direct)
            case Parallel():
                for place, inner in enumerate(body.blocks):
                    self._block(index, inner, out, is_first=place == 0)
        if block.post_norm:
            self._normalize(out, block.post_norm, out)
        if out is not target:
            self._add(out, block.scale, target, size)
        elif block.scale != 1:
            self._add(out, 0.0, out, size, block.scale)

    def _attention(self, index: int, mixer: Attention, x: Floats, out: Floats, accumulate: bool) -> None:
        cache, qkv, columns = self._cache.layers[index], self._project(mixer.qkv, x), columns_of(mixer.qkv)
        num_pairs = len(mixer.rope.frequencies) if mixer.rope else 0
        table = self._rope_tables.setdefault(mixer.rope, np.ones((MOST_ROWS, 1 + 2 * num_pairs), np.float32))

        def positions(norm: Vector | None) -> tuple[object, ...]:
            gain = address(self._array(norm)) if norm else 0
            return gain, self._architecture.epsilon, num_pairs, address(table), table.shape[1]

        if mixer.source is None:
            keys, values = qkv[:, columns[1] :], qkv[:, columns[-2] :]
            gain = np.ones(mixer.head_size, np.float32) if mixer.normalizes_values else None
            self._emit(
                remember(cache=cache, positions=positions(mixer.key_norm), keys=keys, values=values, value_gain=gain)
            )
            self.cut = sum(len(instruction.words) for instruction in self._instructions)
            self.carried = [self._hidden, qkv, *(self._embeddings() if self._architecture.layer_embedding_size else ())]
        attended = self._buffer("attended", mixer.out.depth)
        self._emit(
            attention_operation(cache.format)(
                cache=cache,
                positions=positions(mixer.query_norm),
                queries=qkv,
                group_size=mixer.group_size,
                window=mixer.window or self._architecture.context_length,
                scale=mixer.scale,
                score_cap=mixer.score_cap,
                sinks=self._array(mixer.sinks) if mixer.sinks else np.full(mixer.num_heads, -np.inf, np.float32),
                out=attended,
            ),
            scratch_size(mixer.head_size, mixer.group_size),
        )
        self._project(mixer.out, attended, out, accumulate)

    def _gate(self, body: Dense | LayerEmbedding, gate: Floats, up: Floats, out: Floats, accumulate: bool) -> None:
        gated = self._buffer("gated", body.down.depth)
        self._emit(activate(activation=body.activation, gate=gate, up=up, size=body.down.depth, out=gated))
        self._project(body.down, gated, out, accumulate)

    def _experts(self, body: Experts, x: Floats, out: Floats) -> None:
        size, count, num_picks = self._architecture.hidden_size, body.each.down.num_experts, MOST_ROWS * body.top_k
        read = self._normalize(self._hidden, body.router_norm, self._buffer("routed", size)) if body.router_norm else x
        gate_ups, downs = (
            [self._file.matrix(name_of(copy.parts[0])) for copy in product.copies()] for product in body.each[:2]
        )
        inner_size, hidden_size = columns_of(body.each.gate_up)[1], round_up(size, LANES)
        instruction = mix_experts(
            x=x,
            scores=self._project(body.router, read),
            out=out,
            num_experts=count,
            top_k=body.top_k,
            renormalizes=body.renormalizes,
            scales=self._array(body.scales) if body.scales else None,
            gate_up=np.array([*map(record_of, gate_ups)]),
            down=np.array([*map(record_of, downs)]),
            activation=body.each.activation,
            inner_size=inner_size,
            hidden_size=hidden_size,
            picks=np.zeros(num_picks, PICK),
            groups=np.zeros(num_picks, GROUP),
            counts=np.zeros(count + 1, np.int64),
            inputs=self._buffer("expert inputs", max(map(input_words, gate_ups + downs)), num_picks),
            outputs=self._buffer("expert outputs", max(2 * inner_size, hidden_size), num_picks),
        )
        self._emit(instruction, count + inner_size + max(inner_size, hidden_size) + 2 * WIDEST_GROUP)

    def _layer_embedding(self, index: int, body: LayerEmbedding) -> Floats:
        (first, by_layer), size = self._embeddings(), self._architecture.layer_embedding_size
        own = self._project(body.projection, first, self._buffer("layer embedding", size))
        # The projection is to be divided by the root of the hidden size first, which matters only to the epsilon.
        self._normalize(own, body.projection_norm, own, self._architecture.hidden_size)
        self._add(by_layer[:, index * size :], math.sqrt(size), own, size, math.sqrt(0.5))
        return own

    def _embeddings(self) -> tuple[Floats, Floats]:
        """Each token's first embedding, and its embeddings for the layers."""
        first = self._buffer("embedding", self._architecture.hidden_size)
        return first, self._buffer("layer embeddings", self._file.arrays[LAYER_EMBEDDING].shape[1])

    def _project(self, product: Product, x: Floats, out: Floats | None = None, accumulate: bool = False) -> Floats:
        out = self._buffer("projected", columns_of(product)[-1]) if out is None else out
        matrix = record_of(self._file.matrix(name_of(product.parts[0])))
        self._emit(project(matrix=matrix, x=x, out=out, accumulate=accumulate, spans=self._spans))
        loras, matrices = pack_loras(product, self._adapters)
        if matrices:
            self._lora_matrices += matrices
            room = (ADAPTED_ROWS_PER_TASK + SPARE_ROWS) * max(matrix.width for matrix in matrices[::2])
            self._emit(adapt(loras=loras, num_parts=len(product.parts), x=x, out=out), room)
        return out

    def _normalize(self, x: Floats, gain: Vector, out: Floats, epsilon_factor: float = 1.0) -> Floats:
        epsilon = self._architecture.epsilon * epsilon_factor
        self._emit(normalize(x=x, gain=self._array(gain), size=gain.size, epsilon=epsilon, out=out))
        return out

    def _add(self, x: Floats, x_scale: float, out: Floats, size: int, out_scale: float = 1.0) -> None:
        self._emit(add(x=x, x_scale=x_scale, size=size, out=out, out_scale=out_scale))

    def _emit(self, instruction: Instruction, scratch_size: int = 0) -> None:
        self._instructions.append(instruction)
        self.scratch_size = max(self.scratch_size, round_up(scratch_size, LANES))

    def _array(self, vector: Vector) -> NDArray[Any]:
        return self._file.arrays[vector.tensor]

    def _buffer(self, name: str, width: int, num_rows: int = MOST_ROWS) -> Floats:
        """One for each name and width, so that no wider row leaves its numbers in the padding."""
        if (name, width) not in self._buffers:
            # The odd tile keeps rows from falling on the same cache sets.
            self._buffers[name, width] = aligned_zeros(num_rows + SPARE_ROWS, round_up(width, WIDEST_GROUP) + LANES)
        return self._buffers[name, width]
