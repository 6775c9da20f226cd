"""A model's sight as data: its tower, what comes before and after that, and how the decoder treats the result.

Every tower works alike. An image is one or more tiles, and a tile is cut into square patches. The patches of a tile
attend to each other, and each square of `merge_size` by `merge_size` of them then becomes one of the decoder's tokens.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, TypeAlias

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.models.description import Activation, Array, Encoder, Norm, Product, Vector
from openllm.models.vision.processor import ImageProcessor

Floats: TypeAlias = NDArray[np.float32]
Indices: TypeAlias = NDArray[np.intp]

TILES = "tiles"
"""The one array among a prepared image's inputs: bytes, as [tile, y, x, colour]."""


class Weights(Protocol):
    """Applies what `Encoder.others` lists."""

    def project(self, product: Product, x: Floats, activation: Activation | None = None) -> Floats: ...

    def normalize(self, norm: Norm, x: Floats) -> Floats: ...

    def array(self, array: Array | Vector) -> Floats: ...

    def rows(self, table: Array, indices: Indices) -> Floats:
        """All axes but the last count as one."""


class Patches(NamedTuple):
    """Some of a tile's."""

    pixels: Floats
    """[patch, y, x, colour]"""
    places: Indices
    """The row and the column of each."""
    grid: tuple[int, int]
    """How many rows and columns the whole tile has."""


class Scaling(NamedTuple):
    """From a byte to the number that the tower takes, for each colour."""

    factors: tuple[float, ...]
    offsets: tuple[float, ...]

    def apply(self, pixels: NDArray[np.uint8]) -> Floats:
        return np.asarray(pixels * np.array(self.factors, np.float32) + np.array(self.offsets, np.float32))


class BothWays(NamedTuple):
    """In the decoder, each token of an unbroken run of image tokens also sees the later ones of that run."""

    in_full_layers: bool = True
    """Otherwise only in the layers that have a window."""
    keeps_window: bool = True
    """Whether a window still hides the run's own earlier tokens. It never hides later ones."""


@attrs.frozen(kw_only=True, eq=False)
class Vision:
    processor: ImageProcessor
    scaling: Scaling
    patch_size: int
    merge_size: int
    embed: Callable[[Weights, Patches], Floats]
    """Gives the encoder a row for each patch."""
    encoder: Encoder
    """Its positions have two axes: a patch's row and its column."""
    merge: Callable[[Weights, Floats], Floats]
    """From the encoder's rows, as [token, patch, channel], to the rows that enter the decoder's first layer."""

    image_token_id: int
    lookup_id: int = attrs.field(default=attrs.Factory(lambda self: self.image_token_id, takes_self=True))
    """The id that stands for an image token in the decoder's other tables, such as its embeddings for each layer."""
    both_ways: BothWays | None = None
    rope_sections: tuple[int, ...] = ()
    """If the decoder's positions have three axes, which are time, row and column: how many pairs turn by each."""

    @property
    def attends_both_ways(self) -> bool:
        return self.both_ways is not None

    def token_grid(self, inputs: Mapping[str, Any]) -> tuple[int, int]:
        """The rows and the columns of tokens that each tile becomes."""
        _, height, width, _ = inputs[TILES].shape
        return height // self.patch_size // self.merge_size, width // self.patch_size // self.merge_size

    def rope_axes(self, num_pairs: int) -> tuple[int, ...]:
        """The decoder's `Rope.axes`. The axes take the pairs by turns, and time takes those that are left."""
        if not self.rope_sections:
            return ()
        return tuple(pair % 3 if pair // 3 < self.rope_sections[pair % 3] else 0 for pair in range(num_pairs))

    def positions(self, inputs: Mapping[str, Any]) -> Indices | None:
        """[token, axis], counted from the first image token's. None if they take their turn as text does.

        The text after the image goes on from one past the greatest of them, on all axes.
        """
        return np.indices((1, *self.token_grid(inputs))).reshape(3, -1).T if self.rope_sections else None
