"""SigLIP's tower, which SmolVLM and Gemma 3 both have."""

from openllm.models.config_values import NOT_NEGATIVE, SIZE, TEXT, Config
from openllm.models.description import Array, Block, Encoder, Layer, Part, Product
from openllm.models.encoder_blocks import layer_norm, plain_attention, plain_dense
from openllm.models.vision.blocks import (
    NUM_LAYERS,
    SIDE,
    TowerNaming,
    exact_linear,
)
from openllm.models.vision.family import Fields
from openllm.models.vision.pixels import expect


def siglip_fields(*, hidden_size: int, num_heads: int, patch_size: int) -> Fields:
    return {
        "hidden_size": (SIZE, hidden_size),
        "intermediate_size": (SIZE, 3072),
        "num_hidden_layers": (NUM_LAYERS, 12),
        "num_attention_heads": (SIZE, num_heads),
        "num_channels": (SIZE, 3),
        "image_size": (SIZE, 224),
        "patch_size": (SIDE, patch_size),
        "hidden_act": (TEXT, "gelu_pytorch_tanh"),
        "layer_norm_eps": (NOT_NEGATIVE, 1e-6),
    }


def patches_per_side(config: Config) -> int:
    return int(config["image_size"] // config["patch_size"])


def siglip_embeddings(config: Config, prefix: str) -> tuple[Product, Array]:
    """Those of the patches, and of their positions row by row."""
    expect(config, num_channels=3)
    hidden = config["hidden_size"]
    return (
        exact_linear(f"{prefix}.embeddings.patch_embedding", 3 * config["patch_size"] ** 2, hidden),
        Array(f"{prefix}.embeddings.position_embedding.weight", (patches_per_side(config) ** 2, hidden)),
    )


def siglip_encoder(config: Config, prefix: str, naming: TowerNaming, others: tuple[object, ...]) -> Encoder:
    layers = (_layer(config, f"{prefix}.encoder.layers.{index}") for index in range(config["num_hidden_layers"]))
    return Encoder(
        hidden_size=config["hidden_size"],
        epsilon=config["layer_norm_eps"],
        layers=tuple(layers),
        final_norm=layer_norm(f"{prefix}.post_layernorm", config["hidden_size"]),
        naming=naming,
        unused=(f"{prefix}.head",),
        others=others,
    )


def _layer(config: Config, prefix: str) -> Layer:
    hidden = config["hidden_size"]
    qkv = tuple(Part(f"{prefix}.self_attn.{name}_proj", range(hidden)) for name in "qkv")
    mixer = plain_attention(config, config["num_attention_heads"], qkv, f"{prefix}.self_attn.out_proj", "the tower's ")
    first, second = (layer_norm(f"{prefix}.layer_norm{number}", hidden) for number in (1, 2))
    return Layer((Block(first, mixer), Block(second, plain_dense(config, f"{prefix}.mlp.fc1", f"{prefix}.mlp.fc2"))))
