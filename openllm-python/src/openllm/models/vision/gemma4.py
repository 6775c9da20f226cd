"""Gemma 4: an image keeps its shape within a budget of tokens. The tower's layers are much like the decoder's."""

import math
from typing import Any

import attrs
import numpy as np
from PIL.Image import Image, Resampling

from openllm.models.blocks import activation
from openllm.models.config_values import COUNT, NOT_NEGATIVE, SIZE, SWITCH, TEXT, Config, Kind
from openllm.models.description import Array, Attention, Block, Dense, Encoder, Layer, Part, Product, Vector
from openllm.models.rope import Rope
from openllm.models.vision.blocks import NUM_LAYERS, SIDE, TowerNaming, axial_fields, axial_frequencies, exact_linear
from openllm.models.vision.description import BothWays, Floats, Patches, Vision, Weights
from openllm.models.vision.family import Configs, Fields, VisionFamily
from openllm.models.vision.pixels import expect, pixel_fields, prepared, read_scaling
from openllm.models.vision.processor import PreparedImage
from openllm_core.exceptions import UnsupportedError

_BUDGETS = (70, 140, 280, 560, 1120)
_NAMING = TowerNaming(
    {f"{name}_proj.linear": f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")},
    modules=("vision_tower", "embed_vision"),
)
PATCH_FIELDS: Fields = {"patch_size": (SIDE, 16), "pooling_kernel_size": (SIDE, 3)}


@attrs.frozen(kw_only=True)
class _Processor:
    placeholder: str
    opening: str
    closing: str
    budget: int
    token_size: int
    """In pixels, on each side."""
    resample: Resampling

    def prepare(self, picture: Image) -> PreparedImage:
        columns, rows = self._grid(*picture.size)
        tile = picture.resize((columns * self.token_size, rows * self.token_size), self.resample)
        return prepared(f"{self.opening}{self.placeholder * (rows * columns)}{self.closing}", [tile])

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        factor = math.sqrt(self.budget * self.token_size**2 / (width * height))
        columns, rows = (math.floor(factor * side / self.token_size) for side in (width, height))
        if not rows:
            return min(width // height, self.budget), 1
        return (columns, rows) if columns else (1, min(height // width, self.budget))


def gemma4_processor(configs: Configs, longest_side: int) -> _Processor:
    """`longest_side` is how many tokens in a line the model has positions for."""
    config, tower = configs.processor, configs.tower
    expect(config, do_resize=True, **{name: tower[name] for name in PATCH_FIELDS})
    if config["max_soft_tokens"] > longest_side:
        raise UnsupportedError(f"its tower has no positions for a line of {config['max_soft_tokens']} image tokens")
    return _Processor(
        placeholder=config["image_token"],
        opening=config["boi_token"],
        closing=config["eoi_token"],
        budget=config["max_soft_tokens"],
        token_size=tower["patch_size"] * tower["pooling_kernel_size"],
        resample=Resampling(config["resample"]),
    )


def without_gain(x: Floats, epsilon: float) -> Floats:
    """An RMS norm."""
    return np.asarray(x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + epsilon))


def _layer(config: Config, prefix: str) -> Layer:
    hidden, width, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    num_heads, num_kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    if num_heads % num_kv_heads:
        raise UnsupportedError(f"its tower's {num_heads} heads cannot share {num_kv_heads} KV heads evenly")

    def product(block: str, depth: int, **widths: int) -> Product:
        parts = tuple(Part(f"{prefix}.{block}.{name}_proj", range(rows)) for name, rows in widths.items())
        return Product(depth, parts, is_clamped=config["use_clipped_linears"])

    def between_norms(before: str, body: Attention | Dense, after: str) -> Block:
        first, second = (Vector(f"{prefix}.{name}_layernorm.weight", hidden) for name in (before, after))
        return Block(first, body, second)

    mixer = Attention(
        num_heads,
        num_kv_heads,
        size,
        qkv=product("self_attn", hidden, q=num_heads * size, k=num_kv_heads * size, v=num_kv_heads * size),
        out=product("self_attn", num_heads * size, o=hidden),
        scale=1.0,
        # The first half of a head turns by the column, and the second by the row.
        rope=Rope(axial_frequencies(config, size) * 2, axes=(1,) * (size // 4) + (0,) * (size // 4), num_sections=2),
        query_norm=Vector(f"{prefix}.self_attn.q_norm.weight", size),
        key_norm=Vector(f"{prefix}.self_attn.k_norm.weight", size),
        normalizes_values=True,
    )
    gating = activation(config["hidden_activation"])
    dense = Dense(product("mlp", hidden, gate=width, up=width), product("mlp", width, down=hidden), gating)
    first = between_norms("input", mixer, "post_attention")
    return Layer((first, between_norms("pre_feedforward", dense, "post_feedforward")))


def _describe(configs: Configs) -> Vision:
    model, tower, text, processor = configs
    hidden, num_positions, epsilon = tower["hidden_size"], tower["position_embedding_size"], tower["rms_norm_eps"]
    embedding = exact_linear("vision_tower.patch_embedder.input_proj", 3 * tower["patch_size"] ** 2, hidden)
    positions = Array("vision_tower.patch_embedder.position_embedding_table", (2, num_positions, hidden))
    standards = [Vector(f"vision_tower.std_{name}", hidden) for name in ("bias", "scale") if tower["standardize"]]
    projection = exact_linear("embed_vision.embedding_projection", hidden, text["hidden_size"])

    def embed(weights: Weights, patches: Patches) -> Floats:
        rows, columns = patches.places.T
        x = weights.project(embedding, 2 * patches.pixels.reshape(len(rows), -1) - 1)
        return x + weights.rows(positions, columns) + weights.rows(positions, num_positions + rows)

    def merge(weights: Weights, x: Floats) -> Floats:
        x = x.mean(axis=1) * hidden**0.5
        if standards:
            bias, scale = map(weights.array, standards)
            x = (x - bias) * scale
        return weights.project(projection, without_gain(x, epsilon))

    layers = (_layer(tower, f"vision_tower.encoder.layers.{index}") for index in range(tower["num_hidden_layers"]))
    others = (embedding, positions, *standards, projection)
    return Vision(
        processor=gemma4_processor(configs, num_positions // tower["pooling_kernel_size"]),
        scaling=read_scaling(processor),
        patch_size=tower["patch_size"],
        merge_size=tower["pooling_kernel_size"],
        embed=embed,
        encoder=Encoder(hidden_size=hidden, epsilon=epsilon, layers=tuple(layers), naming=_NAMING, others=others),
        merge=merge,
        image_token_id=model["image_token_id"],
        lookup_id=text["pad_token_id"],
        both_ways=BothWays(in_full_layers=False) if text.get("use_bidirectional_attention") == "vision" else None,
    )


GEMMA4 = VisionFamily(
    describe=_describe,
    model_fields={"image_token_id": (COUNT, 258880)},
    tower_fields={
        **PATCH_FIELDS,
        **axial_fields(100.0),
        **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), (SIZE, 12)),
        **dict.fromkeys(("use_clipped_linears", "standardize"), (SWITCH, False)),
        "hidden_size": (SIZE, 768),
        "intermediate_size": (SIZE, 3072),
        "num_hidden_layers": (NUM_LAYERS, 16),
        "head_dim": (SIDE, 64),
        "hidden_activation": (TEXT, "gelu_pytorch_tanh"),
        "rms_norm_eps": (NOT_NEGATIVE, 1e-6),
        "position_embedding_size": (SIZE, 10240),
    },
    text_fields={"pad_token_id": (COUNT, 0), "use_bidirectional_attention": (Kind(Any, "anything"), None)},
    processor_fields={
        **PATCH_FIELDS,
        **pixel_fields(Resampling.BICUBIC, mean=0.0, deviation=1.0, normalizes=False),
        "max_soft_tokens": (Kind(int, f"one of {_BUDGETS}", _BUDGETS.__contains__), 280),
        "image_token": (TEXT, "<|image|>"),
        "boi_token": (TEXT, "<|image>"),
        "eoi_token": (TEXT, "<image|>"),
    },
    processor_types=("Gemma4ImageProcessor",),
    inert=frozenset({"max_position_embeddings"}),
)
