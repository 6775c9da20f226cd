"""Gemma 4 without a tower's layers: the pixels of each token are projected, and the decoder does the seeing."""

import attrs

from openllm.models.config_values import NOT_NEGATIVE, SIZE
from openllm.models.description import Array, Encoder
from openllm.models.encoder_blocks import layer_norm
from openllm.models.vision.blocks import TowerNaming, exact_linear
from openllm.models.vision.description import BothWays, Floats, Patches, Vision, Weights
from openllm.models.vision.family import Configs
from openllm.models.vision.gemma4 import GEMMA4, PATCH_FIELDS, gemma4_processor, without_gain
from openllm.models.vision.pixels import expect, read_scaling

_LAYER_NORM_EPSILON = 1e-5
_NAMING = TowerNaming(
    {"vision_embedder": "embed_vision", "multimodal_embedder.embedding_projection": "embedding_projection"},
    modules=("vision_embedder", "embed_vision"),
)


def _describe(configs: Configs) -> Vision:
    model, tower, text, processor = configs
    hidden, patch_size = tower["mm_embed_dim"], tower["patch_size"] * tower["pooling_kernel_size"]
    expect(tower, output_proj_dims=hidden)
    pixel_norm = layer_norm("embed_vision.patch_ln1", 3 * patch_size**2)
    embedding = exact_linear("embed_vision.patch_dense", 3 * patch_size**2, hidden)
    patch_norm, sum_norm = (layer_norm(f"embed_vision.{name}", hidden) for name in ("patch_ln2", "pos_norm"))
    positions = Array("embed_vision.pos_embedding", (tower["mm_posemb_size"], 2, hidden))
    projection = exact_linear("embed_vision.embedding_projection", hidden, text["hidden_size"])

    def embed(weights: Weights, patches: Patches) -> Floats:
        rows, columns = patches.places.T
        x = weights.project(embedding, weights.normalize(pixel_norm, patches.pixels.reshape(len(rows), -1)))
        x = weights.normalize(patch_norm, x) + weights.rows(positions, 2 * columns)
        return weights.normalize(sum_norm, x + weights.rows(positions, 2 * rows + 1))

    others = (pixel_norm, embedding, patch_norm, positions, sum_norm, projection)
    is_both_ways = text.get("use_bidirectional_attention") == "vision"
    return Vision(
        processor=gemma4_processor(configs, tower["mm_posemb_size"]),
        scaling=read_scaling(processor),
        patch_size=patch_size,
        merge_size=1,
        embed=embed,
        encoder=Encoder(hidden_size=hidden, epsilon=_LAYER_NORM_EPSILON, layers=(), naming=_NAMING, others=others),
        merge=lambda weights, x: weights.project(projection, without_gain(x[:, 0], tower["rms_norm_eps"])),
        image_token_id=model["image_token_id"],
        lookup_id=text["pad_token_id"],
        both_ways=BothWays(keeps_window=False) if is_both_ways else None,
    )


GEMMA4_UNIFIED = attrs.evolve(
    GEMMA4,
    describe=_describe,
    tower_fields={
        **PATCH_FIELDS,
        **dict.fromkeys(("mm_embed_dim", "output_proj_dims"), (SIZE, 3840)),
        "mm_posemb_size": (SIZE, 1120),
        "rms_norm_eps": (NOT_NEGATIVE, 1e-6),
    },
    text_defaults={"use_bidirectional_attention": "vision"},
    processor_types=("Gemma4UnifiedImageProcessor",),
    inert=frozenset({"model_patch_size"}),
)
