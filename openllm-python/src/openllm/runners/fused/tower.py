"""Encodes a prepared image to the rows that stand for its tokens, in short pieces of work."""

import logging
from collections.abc import Callable, Generator, Mapping
from typing import Any

import attrs
import numpy as np
import PIL
from numpy.typing import NDArray

from openllm.machine.memory import available_memory
from openllm.models.vision.description import TILES, Floats, Indices, Patches, Vision
from openllm.runners.fused.encoder import FusedEncoder, load_encoder
from openllm.weights.checkpoint import Checkpoint
from openllm.weights.folder import FolderCheckpoint
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GenerationError

logger = logging.getLogger("openllm")

_PIXELS_AT_ONCE = 2**17
"""For the work before and after the layers."""
_MANY_PATCHES = 2**14
"""In a tile. Only a tower that takes an image at its own size meets so many, from about 4 million pixels on."""
_CURE = "Send a smaller image, or lower max_pixels in the model's preprocessor_config.json."


class Tower:
    def __init__(self, vision: Vision, encoder: FusedEncoder) -> None:
        self.vision = vision
        self._encoder = encoder
        self._tokens_at_once = max(_PIXELS_AT_ONCE // (vision.patch_size * vision.merge_size) ** 2, 1)

    def encode(self, inputs: Mapping[str, Any]) -> Generator[None, None, Floats]:
        """A row for each image token, as it enters the decoder's first layer."""
        places, rows = _places(self.vision.token_grid(inputs), self.vision.merge_size), []
        if (num_patches := places[..., 0].size) > _MANY_PATCHES:
            self._check_large(num_patches)
        # A tile has enough patches to keep the cores busy, and one at a time bounds the memory.
        for tile in inputs[TILES]:
            x = yield from self._embed(tile, places)
            if self.vision.encoder.layers:
                x = yield from self._encoder.pieces(x, [len(x)], places.reshape(-1, 2))
            by_token = x.reshape(*places.shape[:2], -1)
            for start in range(0, len(by_token), self._tokens_at_once):
                rows.append(self.vision.merge(self._encoder, by_token[start : start + self._tokens_at_once]))
                yield
        return np.concatenate(rows)

    def matrix_bytes(self) -> int:
        return self._encoder.weights.matrix_bytes()

    def identity(self) -> str:
        """All that decides the rows for an image's file, but for our own code. Pillow decodes and resizes it."""
        facts = [each for each in attrs.astuple(self.vision) if not callable(each)]
        return repr((self._encoder.weights.digest(), facts, PIL.__version__))

    def close(self) -> None:
        self._encoder.close()

    def _check_large(self, num_patches: int) -> None:
        num_bytes = self._encoder.working_bytes(num_patches)
        image = f"An image of {num_patches * self.vision.patch_size**2 / 1e6:.1f} million pixels"
        if num_bytes > (free := available_memory()):
            raise GenerationError(
                f"{image} needs {num_bytes / 2**30:.1f} GiB to be encoded, and {free / 2**30:.1f} GiB is free. {_CURE}"
            )
        logger.warning("%s may take minutes to encode. %s", image, _CURE)

    def _embed(self, tile: NDArray[np.uint8], places: Indices) -> Generator[None, None, Floats]:
        vision, size = self.vision, self.vision.patch_size
        height, width = len(tile) // size, tile.shape[1] // size
        squares = tile[: height * size, : width * size].reshape(height, size, width, size, 3).swapaxes(1, 2)
        x = np.empty((*places.shape[:2], vision.encoder.hidden_size), np.float32)
        for start in range(0, len(places), self._tokens_at_once):
            tokens = slice(start, start + self._tokens_at_once)
            some = places[tokens].reshape(-1, 2)
            patches = Patches(vision.scaling.apply(squares[some[:, 0], some[:, 1]]), some, (height, width))
            x[tokens] = vision.embed(self._encoder, patches).reshape(x[tokens].shape)
            yield
        return x.reshape(-1, x.shape[-1])


def load_tower(
    vision: Vision, files: ModelFiles, config: EngineConfig, open_checkpoint: Callable[[], Checkpoint] | None = None
) -> Tower:
    """From the model's folder, unless another checkpoint is given, with the tensors under the encoder's names."""

    def open_folder() -> Checkpoint:
        return FolderCheckpoint(files.path, vision.encoder.naming, may_change=files.may_change)

    encoder = load_encoder(vision.encoder, open_checkpoint or open_folder, files, "tower", tower_config(config))
    return Tower(vision, encoder)


def tower_config(config: EngineConfig) -> EngineConfig:
    """A tower's time goes into arithmetic, which 4 bits would not make faster."""
    return config.updated(quantize="int8") if config.quantize == "int4" else config


def _places(token_grid: tuple[int, int], merge_size: int) -> Indices:
    """The row and the column of each patch, as [token, patch, axis]. Attention does not mind their order."""
    tokens, within = (np.indices(shape).reshape(2, -1).T for shape in (token_grid, (merge_size, merge_size)))
    return np.asarray(tokens[:, None] * merge_size + within)
