"""The pieces of a layer that text encoders and image towers share."""

from openllm.models.blocks import activation
from openllm.models.config_values import Config
from openllm.models.description import Attention, Dense, LayerNorm, Part, Product, Vector


def linear(module: str, depth: int, width: int) -> Product:
    return Product(depth, (Part(module, range(width)),))


def equal_parts(module: str, count: int, size: int) -> tuple[Part, ...]:
    return tuple(Part(module, range(place * size, (place + 1) * size)) for place in range(count))


def layer_norm(module: str, size: int, has_bias: bool = True) -> LayerNorm:
    return LayerNorm(Vector(f"{module}.weight", size), Vector(f"{module}.bias", size) if has_bias else None)


def plain_attention(config: Config, num_heads: int, qkv: tuple[Part, ...], out: str, whose: str = "") -> Attention:
    """Its heads share the hidden size evenly. `whose` goes before them in the error if they cannot."""
    hidden = config["hidden_size"]
    size, rest = divmod(hidden, num_heads)
    if rest:
        raise config.error(f"{whose}{num_heads} heads cannot share a hidden_size of {hidden} evenly")
    return Attention(num_heads, num_heads, size, Product(hidden, qkv), linear(out, hidden, hidden), size**-0.5, None)


def plain_dense(config: Config, up: str, down: str) -> Dense:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    ungated = activation(config["hidden_act"])._replace(is_gated=False)
    return Dense(linear(up, hidden, width), linear(down, width, hidden), ungated)
