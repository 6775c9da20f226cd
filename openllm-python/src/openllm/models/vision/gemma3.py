"""Gemma 3: an image is squeezed into one square for SigLIP, whose patches are averaged to a fixed number of tokens."""

import math
from typing import NamedTuple

import attrs
from PIL.Image import Image, Resampling

from openllm.models.config_values import COUNT, POSITIVE, SIZE, SWITCH, TEXT
from openllm.models.description import Array, Vector
from openllm.models.gemma2 import GAIN_OFFSET
from openllm.models.vision.blocks import TowerNaming, by_colour
from openllm.models.vision.description import BothWays, Floats, Patches, Vision, Weights
from openllm.models.vision.family import Configs, VisionFamily
from openllm.models.vision.pixels import SIZES, expect, named_sizes, pixel_fields, prepared, read_scaling
from openllm.models.vision.processor import PreparedImage
from openllm.models.vision.siglip import patches_per_side, siglip_embeddings, siglip_encoder, siglip_fields
from openllm_core.exceptions import UnsupportedError

_SIGLIP = "siglip_vision_model"
_NAMING = TowerNaming({"vision_tower.vision_model": "vision_tower"}, modules=("vision_tower", "multi_modal_projector"))


class _PanAndScan(NamedTuple):
    """A long image is also given in pieces, which are nearer to square."""

    min_crop_size: int
    max_num_crops: int
    min_ratio_to_activate: float

    def crops(self, picture: Image) -> list[Image]:
        short, long = sorted(picture.size)
        count = min(max(min(math.floor(long / short + 0.5), long // self.min_crop_size), 2), self.max_num_crops)
        step = math.ceil(long / count)
        if long / short < self.min_ratio_to_activate or min(step, short) < self.min_crop_size:
            return []
        spans = [(start, min(start + step, long)) for start in range(0, long, step)]
        is_wide = picture.width >= picture.height
        return [picture.crop((start, 0, end, short) if is_wide else (0, start, short, end)) for start, end in spans]


@attrs.frozen(kw_only=True)
class _Processor:
    placeholder: str
    tile_text: str
    tile_size: int
    pan_and_scan: _PanAndScan | None
    resample: Resampling

    def prepare(self, picture: Image) -> PreparedImage:
        crops, text = self.pan_and_scan.crops(picture) if self.pan_and_scan else [], self.tile_text
        if crops:  # The model was trained on these words.
            pieces = " ".join([text] * len(crops))
            text = f"Here is the original image {text} and here are some crops to help you see better {pieces}"
        return prepared(text, (each.resize((self.tile_size,) * 2, self.resample) for each in (picture, *crops)))


def _processor(configs: Configs) -> _Processor:
    config, size = configs.processor, configs.tower["image_size"]
    expect(config, do_resize=True)
    if named_sizes(config, "size", "height", "width") != [size, size]:
        raise UnsupportedError(f"its image processor does not make the tower's squares of {size} pixels")
    run = config["image_token"] * configs.model["mm_tokens_per_image"]
    pan_and_scan = _PanAndScan(*(config[f"pan_and_scan_{name}"] for name in _PanAndScan._fields))
    return _Processor(
        placeholder=config["boi_token"],
        tile_text=f"\n\n{config['boi_token']}{run}{config['eoi_token']}\n\n",
        tile_size=size,
        pan_and_scan=pan_and_scan if config["do_pan_and_scan"] else None,
        resample=Resampling(config["resample"]),
    )


def _describe(configs: Configs) -> Vision:
    model, tower, text, processor = configs
    expect(tower, model_type=_SIGLIP)
    hidden, side, num_tokens = tower["hidden_size"], patches_per_side(tower), model["mm_tokens_per_image"]
    merge_size = side // math.isqrt(num_tokens)
    if not merge_size or num_tokens * merge_size**2 != side**2:
        raise UnsupportedError(f"it cannot pool {side**2} patches evenly to {num_tokens} tokens")
    embedding, positions = siglip_embeddings(tower, "vision_tower")
    norm = Vector("multi_modal_projector.mm_soft_emb_norm.weight", hidden, GAIN_OFFSET)
    # It is stored as [input, output], unlike a linear module's weight.
    projection = Array("multi_modal_projector.mm_input_projection_weight", (hidden, text["hidden_size"]))

    def embed(weights: Weights, patches: Patches) -> Floats:
        rows, columns = patches.places.T
        return weights.project(embedding, by_colour(patches)) + weights.rows(positions, rows * side + columns)

    return Vision(
        processor=_processor(configs),
        scaling=read_scaling(processor),
        patch_size=tower["patch_size"],
        merge_size=merge_size,
        embed=embed,
        encoder=siglip_encoder(tower, "vision_tower", _NAMING, (embedding, positions, norm, projection)),
        merge=lambda weights, x: weights.normalize(norm, x.mean(axis=1)) @ weights.array(projection),
        image_token_id=model.get("image_token_id", model["image_token_index"]),
        lookup_id=0,
        both_ways=BothWays(),
    )


GEMMA3 = VisionFamily(
    describe=_describe,
    model_fields={
        "image_token_index": (COUNT, 262144),
        "image_token_id": (COUNT, None),
        "mm_tokens_per_image": (SIZE, 256),
    },
    tower_fields={**siglip_fields(hidden_size=768, num_heads=12, patch_size=16), "model_type": (TEXT, _SIGLIP)},
    processor_fields={
        **pixel_fields(Resampling.BILINEAR),
        "size": (SIZES, {"height": 224, "width": 224}),
        "do_pan_and_scan": (SWITCH, False),
        "pan_and_scan_min_crop_size": (SIZE, 256),
        "pan_and_scan_max_num_crops": (SIZE, 4),
        "pan_and_scan_min_ratio_to_activate": (POSITIVE, 1.2),
        "image_token": (TEXT, "<image_soft_token>"),
        "boi_token": (TEXT, "<start_of_image>"),
        "eoi_token": (TEXT, "<end_of_image>"),
    },
    processor_types=("Gemma3ImageProcessor",),
    inert=frozenset({"vision_use_head"}),
)
