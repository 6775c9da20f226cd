"""A Llama-style decoder as data, read from its config.json.

A field that transformers does not read for the model's type is somebody's note. One that it reads, and that is not
understood here, leaves the model to another runner.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from openllm.engine.config_values import (
    LOOSE_ROPE_PARAMETERS,
    NOT_NEGATIVE,
    OBJECT,
    ROPE_OBJECTS,
    SIZE,
    SWITCH,
    TEXT,
    Kind,
    size_up_to,
    typed_values,
)
from openllm.engine.kernels.matrix import round_up
from openllm.engine.kernels.tiles import LANES
from openllm.engine.runners.fused.rope import Rope, read_rope
from openllm_core.exceptions import UnsupportedError
from openllm_core.model_configs import bad_config

_MOST_LAYERS = _LARGEST_HEAD = 4096

_COMMON_FIELDS = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), SIZE),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), SIZE),
    "num_hidden_layers": size_up_to(_MOST_LAYERS),
    "hidden_act": TEXT,
    "rms_norm_eps": NOT_NEGATIVE,
    "tie_word_embeddings": SWITCH,
    "layer_types": Kind(list[str], "a list of strings"),
    **dict.fromkeys(ROPE_OBJECTS, OBJECT),
    **LOOSE_ROPE_PARAMETERS,
}
_COUNT = Kind(int, f"a whole number from 0 to {2**40}", lambda value: 0 <= value <= 2**40)
_WINDOW = {"sliding_window": _COUNT}
_QWEN_WINDOW = {**_WINDOW, "use_sliding_window": SWITCH, "max_window_layers": _COUNT}
_NO_ROPE = {"no_rope_layers": Kind(list[bool], "a list of 0s and 1s"), "no_rope_layer_interval": SIZE}
FIELDS: dict[str, dict[str, Kind]] = {
    "llama": _COMMON_FIELDS,
    "mistral": _COMMON_FIELDS | _WINDOW,
    "qwen2": _COMMON_FIELDS | _QWEN_WINDOW,
    "qwen3": _COMMON_FIELDS | _QWEN_WINDOW,
    "smollm3": _COMMON_FIELDS | _WINDOW | {"use_sliding_window": SWITCH} | _NO_ROPE,
    "phi3": _COMMON_FIELDS | _WINDOW,
}
"""What is read, by `model_type`."""
INERT_FIELDS = frozenset(
    {"model_type", "architectures", "auto_map", "dtype", "torch_dtype", "use_cache", "initializer_range"}
    | {"attention_dropout", "resid_pdrop", "embd_pdrop", "pretraining_tp", "chunk_size_feed_forward"}
    | {"output_hidden_states", "return_dict", "id2label", "label2id", "problem_type", "transformers_version"}
    | {"pad_token_id", "bos_token_id", "eos_token_id", "_name_or_path"}
    | {"attention_bias", "mlp_bias"}  # The tensors tell.
)
"""transformers reads these, but they have no bearing on the logits."""
FOREIGN_FIELDS: dict[str, object] = {
    **dict.fromkeys(("quantization_config", "per_layer_config", "attention_chunk_size", "kv_sharing_modes")),
    **dict.fromkeys(("transformers_weights", "configuration_files")),
    "is_causal": True,
    "is_encoder_decoder": False,
}
"""transformers reads these for every type. Each has the one value, but for null, that the kernels compute."""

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
_NULL_IS_A_VALUE = ("num_key_value_heads", "head_dim", "sliding_window")
_REQUIRED = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
)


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

    def num_rotary_pairs(self, layer: int) -> int:
        return len(self.rope.frequencies) if self.rotates[layer] else 0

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


def read_architecture(stored: Mapping[str, Any], file: Path = Path("config.json")) -> Architecture:
    config = _checked(stored, file)
    hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    head_size = config.get("head_dim") or hidden_size // num_heads
    if num_heads % num_kv_heads:
        raise UnsupportedError(f"{num_heads} heads cannot share {num_kv_heads} KV heads evenly")
    if not 0 < head_size <= _LARGEST_HEAD:
        raise bad_config(file, f"a head has {head_size} dimensions, and should have 1 to {_LARGEST_HEAD}")
    rope, rotates = read_rope(config, head_size, file), _rotating_layers(config)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        epsilon=config["rms_norm_eps"],
        is_tied=config["tie_word_embeddings"],
        has_qk_norm=config["model_type"] == "qwen3",
        context_length=max(config["max_position_embeddings"], rope.stretched_length),
        rope=rope,
        windows=_windows(config, rotates),
        rotates=rotates,
        products=_products(config, num_heads * head_size, num_kv_heads * head_size),
    )


def notes_in(stored: Mapping[str, Any]) -> list[str]:
    """The fields that are set and that transformers' own class for this type never reads."""
    known = {*FIELDS[stored["model_type"]], *INERT_FIELDS, *FOREIGN_FIELDS}
    return [name for name, value in stored.items() if name not in known and value not in (None, False)]


def _checked(stored: Mapping[str, Any], file: Path) -> dict[str, Any]:
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in FIELDS:
        raise UnsupportedError(f"it does not know the architecture {model_type!r}")
    for name, usual in FOREIGN_FIELDS.items():
        if stored.get(name) not in (None, usual):
            raise UnsupportedError(f"it does not know the config field {name}")
    given = typed_values(stored, FIELDS[model_type], file)
    given = {name: value for name, value in given.items() if value is not None or name in _NULL_IS_A_VALUE}
    config = _COMMON_DEFAULTS | _DEFAULTS[model_type] | given | {"model_type": model_type}
    if missing := [name for name in _REQUIRED if name not in config]:
        raise UnsupportedError(f"the config lacks {missing[0]}")
    for name in ("layer_types", "no_rope_layers"):
        if 0 < len(config.get(name, ())) < config["num_hidden_layers"]:
            raise bad_config(file, f"{name} is shorter than num_hidden_layers")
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
