"""A decoder as data: all that the fused runner needs to know of a model."""

import itertools
from typing import NamedTuple

import attrs

from openllm.kernels.matrix import round_up
from openllm.kernels.tiles import LANES
from openllm.models.rope import Rope


class Part(NamedTuple):
    """Some rows of one of a layer's linear modules."""

    module: str
    rows: range


class Product(NamedTuple):
    """Linear modules that read one input."""

    depth: int
    parts: tuple[Part, ...]

    @property
    def columns(self) -> list[int]:
        """Where each part's outputs begin, and where the last one's end. Each is padded to whole panels."""
        return [*itertools.accumulate((round_up(len(part.rows), LANES) for part in self.parts), initial=0)]


@attrs.frozen(kw_only=True, eq=False)
class Architecture:
    vocab_size: int
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    epsilon: float
    is_tied: bool
    has_qk_norm: bool
    context_length: int
    rope: Rope
    windows: list[int | None]
    """By layer."""
    rotates: list[bool]
    """By layer."""
    products: tuple[Product, ...]
    """A layer's QKV, OUT, GATE_UP and DOWN."""

    @property
    def num_layers(self) -> int:
        return len(self.windows)

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads

    def num_rotary_pairs(self, layer: int) -> int:
        return len(self.rope.frequencies) if self.rotates[layer] else 0

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of every layer's linear modules, by name."""
        return {
            layer_name(layer, part.module): (part.rows.stop, product.depth)
            for layer in range(self.num_layers)
            for product in self.products
            for part in product.parts
        }


def layer_name(layer: int, module: str) -> str:
    return f"model.layers.{layer}.{module}"
