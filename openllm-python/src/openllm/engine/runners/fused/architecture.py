"""A Llama-style decoder as data, read from its config.json. Whatever is not understood is refused."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from openllm.engine.kernels.matrix import round_up
from openllm.engine.kernels.tiles import LANES
from openllm.engine.runners.fused.rope import Rope, read_rope
from openllm_core.exceptions import UnsupportedError

# What transformers assumes for a field that a config leaves out.
_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
_QWEN_DEFAULTS = {"sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"num_key_value_heads": 32, **_QWEN_DEFAULTS},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128, **_QWEN_DEFAULTS},
    "smollm3": {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layer_interval": 4},
    "phi3": {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_UNDERSTOOD = frozenset(
    {*_SIZES, *_COMMON_DEFAULTS, "model_type", "num_key_value_heads", "head_dim", "attention_bias", "mlp_bias"}
    | {"max_position_embeddings", "original_max_position_embeddings", "no_rope_layers", "no_rope_layer_interval"}
    | {"rope_scaling", "rope_parameters", "partial_rotary_factor"}
    | {"sliding_window", "use_sliding_window", "max_window_layers", "layer_types"}
    # These have no bearing on the logits.
    | {"architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "initializer_range", "pretraining_tp"}
    | {"attention_dropout", "resid_pdrop", "embd_pdrop", "is_llama_config", "transformers.js_config", "unsloth_fixed"}
)
_NOTE_ENDINGS = ("_token_id", "_version", "_name_or_path")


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


def read_architecture(stored: Mapping[str, Any]) -> Architecture:
    config = _checked(stored)
    hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    head_size = config.get("head_dim") or hidden_size // num_heads
    if num_heads % num_kv_heads:
        raise UnsupportedError(f"{num_heads} heads cannot share {num_kv_heads} KV heads evenly")
    rope, rotates = read_rope(config, head_size), _rotating_layers(config)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        epsilon=config["rms_norm_eps"],
        is_tied=config["tie_word_embeddings"],
        has_qk_norm=config["model_type"] == "qwen3",
        context_length=config["max_position_embeddings"],
        rope=rope,
        windows=_windows(config, rotates),
        rotates=rotates,
        products=_products(config, num_heads * head_size, num_kv_heads * head_size),
    )


def _checked(stored: Mapping[str, Any]) -> dict[str, Any]:
    model_type = stored.get("model_type")
    if model_type not in _DEFAULTS:
        raise UnsupportedError(f"it does not know the architecture {model_type!r}")
    for name, value in stored.items():
        if value not in (None, False) and name not in _UNDERSTOOD and not name.endswith(_NOTE_ENDINGS):
            raise UnsupportedError(f"it does not know the config field {name}")
    config = _COMMON_DEFAULTS | _DEFAULTS[model_type] | dict(stored)
    if missing := [name for name in (*_SIZES, "max_position_embeddings") if not config.get(name)]:
        raise UnsupportedError(f"the config lacks {missing[0]}")
    if config["hidden_act"] != "silu":
        raise UnsupportedError(f"it does not know the activation {config['hidden_act']}")
    return config


def _rotating_layers(config: Mapping[str, Any]) -> list[bool]:
    layers = range(config["num_hidden_layers"])
    if config["model_type"] != "smollm3":
        return [True for _ in layers]
    # Despite its name, no_rope_layers is 1 where a layer has RoPE.
    flags = config.get("no_rope_layers") or [(layer + 1) % config["no_rope_layer_interval"] for layer in layers]
    return [bool(flags[layer]) for layer in layers]


def _windows(config: Mapping[str, Any], rotates: list[bool]) -> list[int | None]:
    model_type, window, layers = config["model_type"], config.get("sliding_window"), range(len(rotates))
    if kinds := config.get("layer_types"):
        if model_type in ("llama", "mistral", "phi3") or not set(kinds) <= {"full_attention", "sliding_attention"}:
            raise UnsupportedError("it does not know these layer_types")
        return [window if kinds[layer] == "sliding_attention" else None for layer in layers]
    if model_type in ("mistral", "phi3"):
        return [window for _ in layers]
    if model_type == "llama" or not config.get("use_sliding_window"):
        return [None for _ in layers]
    if model_type == "smollm3":
        return [None if rotates[layer] else window for layer in layers]
    return [window if layer >= config["max_window_layers"] else None for layer in layers]


def _products(config: Mapping[str, Any], query_width: int, kv_width: int) -> tuple[Product, ...]:
    def stacked(block: str, joint_name: str, **widths: int) -> tuple[Part, ...]:
        if config["model_type"] != "phi3":
            return tuple(Part(f"{block}.{name}", range(width)) for name, width in widths.items())
        edges = itertools.accumulate(widths.values(), initial=0)
        return tuple(Part(f"{block}.{joint_name}", range(*pair)) for pair in itertools.pairwise(edges))

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    return (
        Product(hidden, stacked("self_attn", "qkv_proj", q_proj=query_width, k_proj=kv_width, v_proj=kv_width)),
        Product(query_width, (Part("self_attn.o_proj", range(hidden)),)),
        Product(hidden, stacked("mlp", "gate_up_proj", gate_proj=inner, up_proj=inner)),
        Product(inner, (Part("mlp.down_proj", range(hidden)),)),
    )
