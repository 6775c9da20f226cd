"""Qwen3.5 and Qwen4: an image keeps about its own size, and its tokens keep their rows and columns in the decoder."""

import math

import attrs
import numpy as np
from PIL.Image import Image, Resampling

from openllm.models.config_values import COUNT, OBJECT, ROPE_OBJECTS, SIZE, TEXT, Config, Kind, typed_values
from openllm.models.description import Activation, Array, Block, Encoder, Layer
from openllm.models.encoder_blocks import equal_parts, layer_norm, plain_attention, plain_dense
from openllm.models.rope import Rope
from openllm.models.vision.blocks import (
    NUM_LAYERS,
    SIDE,
    TowerNaming,
    axial_fields,
    axial_frequencies,
    by_colour,
    exact_linear,
)
from openllm.models.vision.description import Floats, Indices, Patches, Vision, Weights
from openllm.models.vision.family import Configs, VisionFamily
from openllm.models.vision.pixels import SIZES, expect, named_sizes, pixel_fields, prepared, read_scaling
from openllm.models.vision.processor import PreparedImage
from openllm_core.exceptions import ValidationError

_MOST_RATIO = 200
_SECTIONS = Kind(list[int], "three whole numbers", lambda counts: len(counts) == 3 and min(counts) >= 0)
_GELU = Activation(is_erf=True, is_gated=False)


@attrs.frozen(kw_only=True)
class _Processor:
    placeholder: str
    token_size: int
    """In pixels, on each side."""
    min_pixels: int
    max_pixels: int
    resample: Resampling

    def prepare(self, picture: Image) -> PreparedImage:
        if max(picture.size) / min(picture.size) > _MOST_RATIO:
            raise ValidationError(
                f"An image of {picture.width} x {picture.height} pixels is too thin for this model. "
                f"Crop or pad it, so that one side is at most {_MOST_RATIO} times the other."
            )
        columns, rows = self._grid(*picture.size)
        tile = picture.resize((columns * self.token_size, rows * self.token_size), self.resample)
        return prepared(self.placeholder * (rows * columns), [tile])

    def _grid(self, width: int, height: int) -> list[int]:
        sides, size = (width, height), self.token_size
        nearest = [round(side / size) for side in sides]
        if math.prod(nearest) * size**2 > self.max_pixels:
            excess = math.sqrt(width * height / self.max_pixels)
            return [max(math.floor(side / excess / size), 1) for side in sides]
        if math.prod(nearest) * size**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            return [math.ceil(side * growth / size) for side in sides]
        return nearest


def _processor(config: Config, tower: Config) -> _Processor:
    expect(config, do_resize=True, merge_size=tower["spatial_merge_size"])
    expect(config, patch_size=tower["patch_size"], temporal_patch_size=tower["temporal_patch_size"])
    # In `size` these counts of pixels go by the names of edges. The older fields win.
    older = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    size = dict(config["size"]) if isinstance(config["size"], dict) else {}
    for edge, name in older.items():
        if name in config:
            size |= {edge: config[name], name: None}
    min_pixels, max_pixels = named_sizes(config.updated({"size": size}), "size", *older)
    return _Processor(
        placeholder=config["image_token"],
        token_size=tower["patch_size"] * tower["spatial_merge_size"],
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        resample=Resampling(config["resample"]),
    )


def _layer(config: Config, prefix: str) -> Layer:
    hidden = config["hidden_size"]
    qkv = equal_parts(f"{prefix}.attn.qkv", 3, hidden)
    num_heads = config.get("num_attention_heads", config["num_heads"])
    mixer = plain_attention(config, num_heads, qkv, f"{prefix}.attn.proj", "the tower's ")
    frequencies = axial_frequencies(config, mixer.head_size)
    rope = Rope(frequencies * 2, axes=(0,) * len(frequencies) + (1,) * len(frequencies))
    dense = plain_dense(config, f"{prefix}.mlp.linear_fc1", f"{prefix}.mlp.linear_fc2")
    first, second = (layer_norm(f"{prefix}.norm{number}", hidden) for number in (1, 2))
    return Layer((Block(first, mixer._replace(rope=rope)), Block(second, dense)))


def _neighbours(places: Indices, count: int, side: int) -> list[tuple[Indices, Floats]]:
    """The two lines of the table between which each place falls, with their shares. The ends fall on its ends."""
    lines, rests = np.divmod(places * (side - 1), max(count - 1, 1))
    shares = rests / max(count - 1, 1)
    return [(lines, (1 - shares).astype(np.float32)), (np.minimum(lines + 1, side - 1), shares.astype(np.float32))]


def _rope_sections(text: Config) -> tuple[int, ...]:
    parameters = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return tuple(typed_values(parameters, {"mrope_section": _SECTIONS}, text.file).get("mrope_section") or (11, 11, 10))


def _describe(configs: Configs) -> Vision:
    model, tower, text, processor = configs
    expect(tower, in_channels=3)
    hidden, num_frames, merge_size = tower["hidden_size"], tower["temporal_patch_size"], tower["spatial_merge_size"]
    embedding = exact_linear("visual.patch_embed.proj", 3 * num_frames * tower["patch_size"] ** 2, hidden)
    positions = Array("visual.pos_embed.weight", (tower["num_position_embeddings"], hidden))
    side, width = math.isqrt(tower["num_position_embeddings"]), hidden * merge_size**2
    up = exact_linear("visual.merger.linear_fc1", width, width)
    down = exact_linear("visual.merger.linear_fc2", width, text["hidden_size"])

    def embed(weights: Weights, patches: Patches) -> Floats:
        x = weights.project(embedding, by_colour(patches, num_frames))
        by_row, by_column = (_neighbours(patches.places[:, axis], patches.grid[axis], side) for axis in (0, 1))
        for rows, row_shares in by_row:
            for columns, column_shares in by_column:
                x = x + weights.rows(positions, rows * side + columns) * (row_shares * column_shares)[:, None]
        return x

    num_layers = tower.get("num_hidden_layers", tower["depth"])
    return Vision(
        processor=_processor(processor, tower),
        scaling=read_scaling(processor),
        patch_size=tower["patch_size"],
        merge_size=merge_size,
        embed=embed,
        encoder=Encoder(
            hidden_size=hidden,
            epsilon=1e-6,
            layers=tuple(_layer(tower, f"visual.blocks.{index}") for index in range(num_layers)),
            final_norm=layer_norm("visual.merger.norm", hidden),
            naming=TowerNaming(modules=("visual",)),
            others=(embedding, positions, up, down),
        ),
        merge=lambda weights, x: weights.project(down, weights.project(up, x.reshape(len(x), -1), _GELU)),
        image_token_id=model["image_token_id"],
        rope_sections=_rope_sections(text),
    )


QWEN3_5 = VisionFamily(
    describe=_describe,
    model_fields={"image_token_id": (COUNT, 248056)},
    tower_fields={
        **axial_fields(1e4),
        **dict.fromkeys(("spatial_merge_size", "temporal_patch_size"), (SIDE, 2)),
        "hidden_size": (SIZE, 1152),
        "intermediate_size": (SIZE, 4304),
        "depth": (NUM_LAYERS, 27),
        "num_hidden_layers": (NUM_LAYERS, None),
        "num_heads": (SIZE, 16),
        "num_attention_heads": (SIZE, None),
        "hidden_act": (TEXT, "gelu_pytorch_tanh"),
        "in_channels": (SIZE, 3),
        "patch_size": (SIDE, 16),
        "num_position_embeddings": (SIZE, 2304),
    },
    text_fields=dict.fromkeys(ROPE_OBJECTS, (OBJECT, None)),
    processor_fields={
        **pixel_fields(
            Resampling.BICUBIC, mean=[0.48145466, 0.4578275, 0.40821073], deviation=[0.26862954, 0.26130258, 0.27577711]
        ),
        **dict.fromkeys(("min_pixels", "max_pixels"), (SIZE, None)),
        **dict.fromkeys(("merge_size", "temporal_patch_size"), (SIDE, 2)),
        "size": (SIZES, {"shortest_edge": 56 * 56, "longest_edge": 28 * 28 * 1280}),
        "patch_size": (SIDE, 14),
        "image_token": (TEXT, "<|image_pad|>"),
    },
    processor_types=("Qwen2VLImageProcessor",),
    inert=frozenset({"out_hidden_size"}),  # It can only be the decoder's width.
)
