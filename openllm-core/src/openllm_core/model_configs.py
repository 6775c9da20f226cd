"""A model's config.json after people and their tools have edited it."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm_core.conversion import structure
from openllm_core.exceptions import ModelLoadError

TYPES_BY_NAME = {
    int: re.compile(
        r"(num|n|d)_.*|.*_(size|dim|len|length|layers|heads|window|positions|position_embeddings|token_id|rank|interval)"
    ),
    float: re.compile(r"(.*_)?(eps|epsilon|theta|factor|dropout|pdrop|softcapping|initializer_range)"),
    bool: re.compile(r"(use|tie|is)_.*|.*_bias"),
}
"""Every family names its fields by these habits, so no family's class has to be imported to tell a field's type."""

_SHAPES: dict[str, tuple[type, str]] = {
    **dict.fromkeys(("model_type", "tokenizer_class"), (str, "a string")),
    **dict.fromkeys(("text_config", "quantization_config", "auto_map"), (dict, "an object")),
    **dict.fromkeys(("rope_scaling", "rope_parameters"), (dict, "an object")),
    "architectures": (list, "a list of strings"),
}
"""The fields that are looked into before any loader has checked them."""
_NESTED = re.compile(r".*_config|encoder|decoder|rope_scaling|rope_parameters|.*_attention")
_ENCODER_TYPES = ("bert", "mpnet", "electra", "deberta", "deberta-v2", "roberta", "roformer")
_OTHER_HEADS = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "Classification")


def is_encoder(config: Mapping[str, Any]) -> bool:
    """Whether this `config.json` is of a model that embeds text, and neither generates nor classifies it."""
    if (config.get("architectures") or [""])[0].endswith(_OTHER_HEADS) or config.get("is_decoder"):
        return False
    return bool(config.get("model_type", "").endswith(_ENCODER_TYPES))


def clean_config(stored: dict[str, Any], file: Path) -> dict[str, Any]:
    """With a size of `64.0` or `"64"` as 64, and so on. A value with no plain meaning is left for the loader."""
    if isinstance(stored.get("architectures"), str):
        stored = stored | {"architectures": [stored["architectures"]]}
    for name, (shape, wording) in _SHAPES.items():
        value = stored.get(name)
        items = value if isinstance(value, list) else []
        if value and not (isinstance(value, shape) and all(isinstance(item, str) for item in items)):
            raise bad_config(file, f"{name} should be {wording}")
    return {name: _clean_value(name, value, file) for name, value in _with_one_rope(stored).items()}


def bad_config(file: Path, problem: str) -> ModelLoadError:
    return ModelLoadError(f"In {file}, {problem}: mend it, or download it again.")


def _with_one_rope(stored: dict[str, Any]) -> dict[str, Any]:
    """Model cards say to add `rope_scaling`. Loaders then read it in place of `rope_parameters`, and lose the base."""
    added, saved = stored.get("rope_scaling"), stored.get("rope_parameters")
    if not added or not saved or added == saved:
        return stored
    if any(isinstance(value, dict) for value in [*added.values(), *saved.values()]):  # They go by layer type.
        return stored
    kept = {name: saved[name] for name in ("rope_theta", "partial_rotary_factor") if saved.get(name) is not None}
    others = {name: value for name, value in stored.items() if name != "rope_parameters"}
    return others | {"rope_scaling": kept | added}


def _clean_value(name: str, value: object, file: Path) -> object:
    if isinstance(value, dict) and _NESTED.fullmatch(name):
        return clean_config(value, file)
    for kind, names in TYPES_BY_NAME.items():
        if isinstance(value, str | float) and names.fullmatch(name):
            with contextlib.suppress(ValueError):
                return structure(value, kind)
    return value
