"""From a config.json to a decoder's description, by what the family's file says.

A field that transformers does not read for the model's type is somebody's note. One that it reads, and that is not
understood here, leaves the model to another runner.
"""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.models import FAMILIES
from openllm.models.config_values import (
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
from openllm.models.description import Architecture, Part, Product
from openllm.models.family import Config, Family
from openllm.models.rope import read_rope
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
    "layer_types": Kind(list[str], "a list of strings", is_by_layer=True),
    **dict.fromkeys(ROPE_OBJECTS, OBJECT),
    **LOOSE_ROPE_PARAMETERS,
}
FIELDS = {model_type: {**_COMMON_FIELDS, **family.fields} for model_type, family in FAMILIES.items()}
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
_NULL_IS_A_VALUE = ("num_key_value_heads", "head_dim", "sliding_window")
_REQUIRED = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
)


def read_architecture(stored: Mapping[str, Any], file: Path = Path("config.json")) -> Architecture:
    config = _checked(stored, file)
    family = FAMILIES[config["model_type"]]
    hidden_size, num_heads = config["hidden_size"], config["num_attention_heads"]
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    head_size = config.get("head_dim") or hidden_size // num_heads
    if num_heads % num_kv_heads:
        raise UnsupportedError(f"{num_heads} heads cannot share {num_kv_heads} KV heads evenly")
    if not 0 < head_size <= _LARGEST_HEAD:
        raise bad_config(file, f"a head has {head_size} dimensions, and should have 1 to {_LARGEST_HEAD}")
    rope = read_rope(config, family, head_size, file)
    return Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        epsilon=config["rms_norm_eps"],
        is_tied=config["tie_word_embeddings"],
        has_qk_norm=family.has_qk_norm,
        context_length=max(config["max_position_embeddings"], rope.stretched_length),
        rope=rope,
        windows=_windows(config, family),
        rotates=[family.rotates(config, layer) for layer in range(config["num_hidden_layers"])],
        products=_products(config, family, num_heads * head_size, num_kv_heads * head_size),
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
    config = {**_COMMON_DEFAULTS, **FAMILIES[model_type].defaults, **given, "model_type": model_type}
    if missing := [name for name in _REQUIRED if name not in config]:
        raise UnsupportedError(f"the config lacks {missing[0]}")
    for name, kind in FIELDS[model_type].items():
        if kind.is_by_layer and 0 < len(config.get(name, ())) < config["num_hidden_layers"]:
            raise bad_config(file, f"{name} is shorter than num_hidden_layers")
    if config["hidden_act"] != "silu":
        raise UnsupportedError(f"it does not know the activation {config['hidden_act']}")
    return config


def _windows(config: Config, family: Family) -> list[int | None]:
    window, layers = config.get("sliding_window"), range(config["num_hidden_layers"])
    if not (kinds := config.get("layer_types")):
        return [window if family.slides(config, layer) else None for layer in layers]
    if not family.takes_layer_types or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise UnsupportedError("it does not know these layer_types")
    return [window if kinds[layer] == "sliding_attention" else None for layer in layers]


def _products(config: Config, family: Family, query_width: int, kv_width: int) -> tuple[Product, ...]:
    def stacked(block: str, joint_name: str | None, **widths: int) -> tuple[Part, ...]:
        if joint_name is None:
            return tuple(Part(f"{block}.{name}", range(width)) for name, width in widths.items())
        edges = itertools.accumulate(widths.values(), initial=0)
        return tuple(Part(f"{block}.{joint_name}", range(*pair)) for pair in itertools.pairwise(edges))

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    qkv, gate_up = family.joint_modules
    return (
        Product(hidden, stacked("self_attn", qkv, q_proj=query_width, k_proj=kv_width, v_proj=kv_width)),
        Product(query_width, (Part("self_attn.o_proj", range(hidden)),)),
        Product(hidden, stacked("mlp", gate_up, gate_proj=inner, up_proj=inner)),
        Product(inner, (Part("mlp.down_proj", range(hidden)),)),
    )
