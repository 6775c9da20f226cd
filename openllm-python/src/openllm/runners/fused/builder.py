"""Collects a step's instructions, with the buffers and tables that they work on."""

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.feed_forward.dense import activate
from openllm.kernels.matrix import WIDEST_GROUP, address, aligned_zeros, round_up
from openllm.kernels.products import SPARE_ROWS, adapt, project, record_of
from openllm.kernels.program import Instruction
from openllm.kernels.rows import add, clamp, gate_by_sigmoid, layer_norm, normalize
from openllm.kernels.tiles import LANES
from openllm.models.description import Activation, Architecture, Array, LayerNorm, Norm, Product, Stack, Vector
from openllm.models.rope import Rope
from openllm.models.vision.description import BothWays
from openllm.runners.fused.cache import CachePlan, StateLayout
from openllm.runners.fused.products import bounds_name, columns_of, matrices_of, pack_loras
from openllm.runners.fused.tables import Table
from openllm.weights.adapters import Adapter
from openllm.weights.packed_file import PackedFile

Floats: TypeAlias = NDArray[np.float32]

MOST_ROWS = 512
"""In one run of the program. Rows that are never written take no memory."""
ADAPTED_ROWS_PER_TASK = 24


class Builder:
    def __init__(self, stack: Stack, file: PackedFile, adapters: list[Adapter]) -> None:
        self.file, self.epsilon = file, stack.epsilon
        self.instructions: list[Instruction] = []
        self.rope_tables: dict[Rope | None, Floats] = {}
        self.table = functools.cache(functools.partial(Table, file))
        self.scratch_size = LANES
        """The floats that each thread needs for itself."""
        self.num_caching = 0
        """How many of the instructions it takes to fill the cache."""
        self._adapters = adapters
        self._buffers: dict[tuple[str, int], Floats] = {}
        self._owned: list[object] = []
        depth = round_up(max(each.depth for each in stack.find(Product)), WIDEST_GROUP)
        self.spans = aligned_zeros(MOST_ROWS + SPARE_ROWS, 2 * depth + LANES)

    def emit(self, instruction: Instruction, scratch_size: int = 0, *, writes_cache: bool = False) -> None:
        self.instructions.append(instruction)
        self.scratch_size = max(self.scratch_size, round_up(scratch_size, LANES))
        if writes_cache:
            self.num_caching = len(self.instructions)

    def array(self, vector: Vector | Array) -> NDArray[Any]:
        return self.file.arrays[vector.tensor]

    def buffer(self, name: str, width: int, num_rows: int = MOST_ROWS) -> Floats:
        """One for each name and width, so that no wider row leaves its numbers in the padding."""
        if (name, width) not in self._buffers:
            # The odd tile keeps rows from falling on the same cache sets.
            self._buffers[name, width] = aligned_zeros(num_rows + SPARE_ROWS, round_up(width, WIDEST_GROUP) + LANES)
        return self._buffers[name, width]

    def row_buffers(self) -> list[Floats]:
        return [buffer for buffer in self._buffers.values() if len(buffer) == MOST_ROWS + SPARE_ROWS]

    def rope_table(self, rope: Rope | None) -> Floats:
        width = 1 + 2 * len(rope.frequencies) if rope else 1
        return self.rope_tables.setdefault(rope, np.ones((MOST_ROWS, width), np.float32))

    def positions(self, rope: Rope | None, norm: Vector | None) -> tuple[object, ...]:
        """The kernels' POSITIONS."""
        table, num_pairs = self.rope_table(rope), len(rope.frequencies) if rope else 0
        gain = address(self.array(norm)) if norm else 0
        return gain, self.epsilon, num_pairs, address(table), table.shape[1]

    def project(self, product: Product, x: Floats, out: Floats | str = "projected", accumulate: bool = False) -> Floats:
        """`out` may be the name of a buffer."""
        out = self.buffer(out, columns_of(product)[-1]) if isinstance(out, str) else out
        if product.is_clamped:
            return self._project_clamped(product, x, out, accumulate)
        for column, matrix in matrices_of(product, self.file).items():
            self.emit(
                project(matrix=record_of(matrix), x=x, out=out[:, column:], accumulate=accumulate, spans=self.spans)
            )
        loras, matrices = pack_loras(product, self._adapters)
        if matrices:
            self._owned += matrices
            room = (ADAPTED_ROWS_PER_TASK + SPARE_ROWS) * max(matrix.width for matrix in matrices[::2])
            self.emit(adapt(loras=loras, num_parts=len(product.parts), x=x, out=out), room)
        return out

    def _project_clamped(self, product: Product, x: Floats, out: Floats, accumulate: bool) -> Floats:
        for column, part in zip(columns_of(product), product.parts, strict=False):
            bounds, size = self.file.arrays[bounds_name(part)].tolist(), len(part.rows)
            inputs = self.buffer("clamped", product.depth)
            self.emit(clamp(x=x, size=product.depth, low=bounds[0], high=bounds[1], out=inputs))
            own = self.project(Product(product.depth, (part,)), inputs, "unclamped" if accumulate else out[:, column:])
            self.emit(clamp(x=own, size=size, low=bounds[2], high=bounds[3], out=own))
            if accumulate:
                self.add(own, 1.0, out[:, column:], size)
        return out

    def project_parts(self, product: Product, x: Floats, name: str = "projected") -> list[Floats]:
        projected = self.project(product, x, name)
        return [projected[:, column:] for column in columns_of(product)[:-1]]

    def normalize(
        self,
        x: Floats,
        gain: Norm,
        out: Floats,
        *,
        groups: tuple[int, int] | None = None,
        epsilon_factor: float = 1.0,
    ) -> Floats:
        """`groups` are the number and size of runs that have a norm each. A gain as long as one serves them all."""
        if isinstance(gain, LayerNorm):
            arrays, size = {"gain": self.array(gain.gain), "bias": gain.bias and self.array(gain.bias)}, gain.gain.size
            self.emit(layer_norm(x=x, size=size, epsilon=self.epsilon, out=out, **arrays), size)
            return out
        num_groups, size = groups or (1, gain.size)
        shape = {"num_groups": num_groups, "size": size, "gain_stride": 0 if gain.size == size else size}
        epsilon = self.epsilon * epsilon_factor
        self.emit(normalize(x=x, gain=self.array(gain), epsilon=epsilon, out=out, **shape))
        return out

    def activate(self, activation: Activation, gate: Floats, up: Floats, size: int) -> Floats:
        """Without a gate it works in place."""
        gated = self.buffer("gated", size) if activation.is_gated else gate
        self.emit(activate(activation=activation, gate=gate, up=up, size=size, out=gated))
        return gated

    def gate(self, x: Floats, gates: Floats, num_heads: int, size: int, gate_stride: int, *, is_by_head: bool) -> None:
        shape = {"num_heads": num_heads, "size": size, "gate_stride": gate_stride}
        self.emit(gate_by_sigmoid(x=x, gates=gates, is_by_head=is_by_head, **shape), size)

    def add(self, x: Floats, x_scale: float, out: Floats, size: int, out_scale: float = 1.0) -> None:
        self.emit(add(x=x, x_scale=x_scale, size=size, out=out, out_scale=out_scale))


class DecoderBuilder(Builder):
    """For a decoder, whose layers keep things in the cache."""

    def __init__(
        self,
        architecture: Architecture,
        file: PackedFile,
        adapters: list[Adapter],
        cache: CachePlan,
        both_ways: BothWays | None = None,
    ) -> None:
        super().__init__(architecture, file, adapters)
        self.architecture = architecture
        self.layer_caches = iter(cache.layers)
        self.state, self.recent = StateLayout(cache.block_bytes), StateLayout(cache.block_bytes)
        self.behind, self.ahead, self._none = np.zeros((3, MOST_ROWS), np.int64)
        """For each row of an image that attends both ways, how many of the image's lie before it, and after it."""
        self.pauses: list[tuple[int, list[Floats]]] = []
        """Before each attention: the number of instructions so far, and the buffers that the mixer has yet to read."""
        self._both_ways = both_ways

    def reach(self, *, has_window: bool) -> dict[str, NDArray[np.int64]]:
        """An attention's `behind` and `ahead`."""
        rule = self._both_ways
        if rule is None or not (has_window or rule.in_full_layers):
            return {"behind": self._none, "ahead": self._none}
        return {"behind": self._none if rule.keeps_window else self.behind, "ahead": self.ahead}
