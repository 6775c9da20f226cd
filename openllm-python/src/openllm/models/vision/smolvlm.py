"""SmolVLM and Idefics3: an image is a grid of square tiles and a small copy of the whole, each through SigLIP."""

import math

import attrs
import numpy as np
from PIL.Image import Image, Resampling

from openllm.models.config_values import COUNT, SWITCH, TEXT, Config
from openllm.models.vision.blocks import SIDE, TowerNaming, by_colour, exact_linear
from openllm.models.vision.description import Floats, Indices, Patches, Vision, Weights
from openllm.models.vision.family import Configs, VisionFamily
from openllm.models.vision.pixels import SIZES, named_sizes, pixel_fields, prepared, read_scaling
from openllm.models.vision.processor import PreparedImage
from openllm.models.vision.siglip import patches_per_side, siglip_embeddings, siglip_encoder, siglip_fields
from openllm_core.exceptions import UnsupportedError

_LONGEST_EDGE = 4096
"""The processor holds an image to this, whatever its config says."""


@attrs.frozen(kw_only=True)
class _Processor:
    placeholder: str
    edge_token: str
    whole_token: str
    tokens_per_tile: int
    tile_size: int
    size: tuple[int, ...]
    """What an image is first resized to: a longest edge, a width and a height, or nothing."""
    splits: bool
    resample: Resampling

    def prepare(self, picture: Image) -> PreparedImage:
        side, run = self.tile_size, self.placeholder * self.tokens_per_tile
        if self.size:
            picture = picture.resize(self._first_size(*picture.size), self.resample)
        if self.splits:
            picture = picture.resize(self._in_whole_tiles(*picture.size), self.resample)
        whole = picture.resize((side, side), self.resample)
        ending = f"{self.edge_token}{self.whole_token}{run}{self.edge_token}"
        if not self.splits or picture.size == whole.size:
            return prepared(ending, [whole])
        rows, columns = range(picture.height // side), range(picture.width // side)
        tiles = [picture.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)) for y in rows for x in columns]
        lines = ("".join(f"{self.edge_token}<row_{y + 1}_col_{x + 1}>{run}" for x in columns) for y in rows)
        return prepared("\n".join([*lines, "", ending]), [*tiles, whole])

    def _first_size(self, width: int, height: int) -> tuple[int, int]:
        if len(self.size) == 2:
            return self.size[0], self.size[1]
        width, height = _with_longest_edge(width, height, self.size[0], multiple=2)
        return (
            _with_longest_edge(width, height, _LONGEST_EDGE) if max(width, height) > _LONGEST_EDGE else (width, height)
        )

    def _in_whole_tiles(self, width: int, height: int) -> tuple[int, int]:
        return _with_longest_edge(width, height, _round_up(max(width, height), self.tile_size), self.tile_size)


def _with_longest_edge(width: int, height: int, longest: int, multiple: int = 1) -> tuple[int, int]:
    """The other edge is rounded down to a pixel, and then up to the multiple."""
    ratio = width / height
    other = max(_round_up(int(longest / ratio if width >= height else longest * ratio), multiple), 1)
    return (longest, other) if width >= height else (other, longest)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple


def _first_size(config: Config) -> tuple[int, ...]:
    if not config["do_resize"]:
        return ()
    is_fixed = isinstance(config["size"], dict) and config["size"].get("width")
    return tuple(named_sizes(config, "size", *(("width", "height") if is_fixed else ("longest_edge",))))


def buckets(num_patches: int, num_buckets: int) -> Indices:
    """The table's row or column for each of a tile's. transformers finds it in float32, whose rounding shows."""
    edges = (np.arange(1, num_buckets) / num_buckets).astype(np.float32)
    return np.searchsorted(edges, np.arange(num_patches, dtype=np.float32) * np.float32(1 / num_patches), "right")


def _describe(configs: Configs) -> Vision:
    model, tower, text, processor = configs
    (tile_size,), merge_size = named_sizes(processor, "max_image_size", "longest_edge"), model["scale_factor"]
    num_patches, num_buckets = tile_size // tower["patch_size"], patches_per_side(tower)
    if not num_patches or num_patches % merge_size or tile_size > _LONGEST_EDGE:
        raise UnsupportedError(f"it cannot make whole tokens of tiles of {tile_size} pixels")
    embedding, positions = siglip_embeddings(tower, "vision_model")
    depth = tower["hidden_size"] * merge_size**2
    projection = exact_linear("connector.modality_projection.proj", depth, text["hidden_size"])

    def embed(weights: Weights, patches: Patches) -> Floats:
        rows, columns = buckets(num_patches, num_buckets)[patches.places.T]
        return weights.project(embedding, by_colour(patches)) + weights.rows(positions, rows * num_buckets + columns)

    naming = TowerNaming(modules=("vision_model", "connector"))
    return Vision(
        processor=_Processor(
            placeholder=processor["image_token"],
            edge_token=processor["fake_image_token"],
            whole_token=processor["global_image_token"],
            tokens_per_tile=(num_patches // merge_size) ** 2,
            tile_size=tile_size,
            size=_first_size(processor),
            splits=processor["do_image_splitting"],
            resample=Resampling(processor["resample"]),
        ),
        scaling=read_scaling(processor),
        patch_size=tower["patch_size"],
        merge_size=merge_size,
        embed=embed,
        encoder=siglip_encoder(tower, "vision_model", naming, (embedding, positions, projection)),
        merge=lambda weights, x: weights.project(projection, x.reshape(len(x), -1)),
        image_token_id=model["image_token_id"],
    )


SMOLVLM = VisionFamily(
    describe=_describe,
    model_fields={"image_token_id": (COUNT, 128257), "scale_factor": (SIDE, 2)},
    tower_fields=siglip_fields(hidden_size=1152, num_heads=16, patch_size=32),
    processor_fields={
        **pixel_fields(Resampling.LANCZOS),
        "size": (SIZES, {"longest_edge": 4 * 364}),
        "max_image_size": (SIZES, {"longest_edge": 364}),
        "do_image_splitting": (SWITCH, True),
        "image_token": (TEXT, "<image>"),
        "fake_image_token": (TEXT, "<fake_token_around_image>"),
        "global_image_token": (TEXT, "<global-img>"),
    },
    processor_types=("Idefics3ImageProcessor", "SmolVLMImageProcessor"),
)
