"""From a config.json to a decoder's description, by what the family's file says.

A field that transformers does not read for the model's type is somebody's note. One that it reads, and that is not
understood here, leaves the model to another runner.
"""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import attrs

from openllm.models.config_values import (
    LOOSE_ROPE_PARAMETERS,
    MOST_LAYERS,
    NOT_NEGATIVE,
    OBJECT,
    ROPE_OBJECTS,
    SIZE,
    SWITCH,
    TEXT,
    Config,
    Kind,
    size_up_to,
    typed_values,
)
from openllm.models.description import Architecture, Attention, Vector
from openllm.models.families import FAMILIES, text_config
from openllm_core.exceptions import UnsupportedError

_COMMON_FIELDS = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), SIZE),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), SIZE),
    "num_hidden_layers": size_up_to(MOST_LAYERS),
    "hidden_act": TEXT,
    "rms_norm_eps": NOT_NEGATIVE,
    "tie_word_embeddings": SWITCH,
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
    **dict.fromkeys(("transformers_weights", "configuration_files", "layer_types")),
    "is_causal": True,
    "is_encoder_decoder": False,
}
"""transformers reads these for every type. Each has the one value, but for null, that a family need not know."""

# What transformers assumes for a field that a config leaves out.
_COMMON_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False}
_NULL_IS_A_VALUE = (
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)
_REQUIRED = (
    *("vocab_size", "hidden_size", "intermediate_size"),
    *("num_hidden_layers", "num_attention_heads", "max_position_embeddings"),
)


def read_architecture(stored: Mapping[str, Any], file: Path = Path("config.json")) -> Architecture:
    text = text_config(stored)
    config = _checked(text, file)
    family = FAMILIES[config["model_type"]]
    architecture = Architecture(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        context_length=config["max_position_embeddings"],
        epsilon=config["rms_norm_eps"],
        is_tied=config["tie_word_embeddings"],
        layers=tuple(family.layer(config, index) for index in range(config["num_hidden_layers"])),
        final_norm=Vector("model.norm.weight", config["hidden_size"]),
        naming=attrs.evolve(family.naming, is_multimodal=text is not stored),
    )
    lengths = [mixer.rope.stretched_length for mixer in architecture.find(Attention) if mixer.rope]
    context_length = max([architecture.context_length, *lengths])
    return attrs.evolve(architecture, context_length=context_length, **family.around_layers(config))


def notes_in(stored: Mapping[str, Any]) -> list[str]:
    """The fields that are set and that transformers' own class for this type never reads."""
    text = text_config(stored)
    known = {*FIELDS[text["model_type"]], *FAMILIES[text["model_type"]].inert, *INERT_FIELDS, *FOREIGN_FIELDS}
    return [name for name, value in text.items() if name not in known and value not in (None, False)]


def _checked(stored: Mapping[str, Any], file: Path) -> Config:
    model_type = stored.get("model_type")
    if not isinstance(model_type, str) or model_type not in FIELDS:
        raise UnsupportedError(f"it does not know the architecture {model_type!r}")
    fields = FIELDS[model_type]
    refuse_foreign_fields(stored, fields, FOREIGN_FIELDS)
    given = typed_values(stored, fields, file)
    given = {name: value for name, value in given.items() if value is not None or name in _NULL_IS_A_VALUE}
    config = Config({**_COMMON_DEFAULTS, **FAMILIES[model_type].defaults, **given, "model_type": model_type}, file)
    config = config.updated(FAMILIES[model_type].derived(config))
    if missing := [name for name in _REQUIRED if name not in config]:
        raise UnsupportedError(f"the config lacks {missing[0]}")
    check_layer_lists(config, fields)
    return config


def refuse_foreign_fields(stored: Mapping[str, Any], known: Container[str], foreign: Mapping[str, object]) -> None:
    for name, usual in foreign.items():
        if name not in known and stored.get(name) not in (None, usual):
            raise UnsupportedError(f"it does not know the config field {name}")


def check_layer_lists(config: Config, fields: Mapping[str, Kind]) -> None:
    for name, kind in fields.items():
        if kind.is_by_layer and 0 < len(config.get(name, ())) < config["num_hidden_layers"]:
            raise config.error(f"{name} is shorter than num_hidden_layers")
