"""From a checkpoint's configs to its `Vision`, by what the tower's file says."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.models.config_values import SIZE, Config, typed_values
from openllm.models.families import FAMILIES, text_config
from openllm.models.vision.description import Vision
from openllm.models.vision.family import Configs, Fields, VisionFamily
from openllm.models.vision.gemma3 import GEMMA3
from openllm.models.vision.gemma4 import GEMMA4
from openllm.models.vision.gemma4_unified import GEMMA4_UNIFIED
from openllm.models.vision.qwen3_5 import QWEN3_5
from openllm.models.vision.smolvlm import SMOLVLM
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

TOWERS: dict[str, VisionFamily] = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "gemma4_unified": GEMMA4_UNIFIED,
    **dict.fromkeys(("idefics3", "smolvlm"), SMOLVLM),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe"), QWEN3_5),
}


def folder_vision(folder: Path) -> Vision | None:
    """As `read_vision`. A folder that does not say how to prepare an image has none either."""
    stored = read_json(folder / "config.json")
    if str(stored.get("model_type")) not in TOWERS or (processor := read_processor_config(folder)) is None:
        return None
    return read_vision(stored, processor, folder / "config.json", _processor_file(folder))


def read_processor_config(folder: Path) -> dict[str, Any] | None:
    """The image processor's fields, and the tokenizer's names for its tokens, such as `image_token`."""
    if not (file := _processor_file(folder)).is_file():
        return None
    fields, tokenizer = read_json(file), read_json(folder / "tokenizer_config.json")
    groups = (tokenizer, tokenizer.get("extra_special_tokens"), tokenizer.get("model_specific_special_tokens"))
    named = {name: token for group in groups if isinstance(group, dict) for name, token in group.items()}
    tokens = {name: _content(token) for name, token in named.items() if name.endswith("_token")}
    return {**(fields["image_processor"] if file.name == "processor_config.json" else fields), **tokens}


def read_vision(
    stored: Mapping[str, Any],
    processor: Mapping[str, Any],
    file: Path = Path("config.json"),
    processor_file: Path | None = None,
) -> Vision | None:
    """None if the model has no tower of ours. An `UnsupportedError` says why this one is left to transformers.

    The files are for messages.
    """
    family, tower = TOWERS.get(str(stored.get("model_type"))), stored.get("vision_config")
    if family is None or not isinstance(tower, dict):
        return None
    kind = str(processor.get("image_processor_type") or family.processor_types[0])
    if kind.removesuffix("Fast").removesuffix("Pil") not in family.processor_types:
        raise UnsupportedError(f"it does not know the image processor {kind}")
    configs = Configs(
        model=_checked(stored, family.model_fields, file),
        tower=_checked(tower, family.tower_fields, file),
        text=_checked_text(stored, family, file),
        processor=_checked(processor, family.processor_fields, processor_file or file),
    )
    return family.describe(configs)


def _processor_file(folder: Path) -> Path:
    joint = folder / "processor_config.json"
    return joint if isinstance(read_json(joint).get("image_processor"), dict) else folder / "preprocessor_config.json"


def _content(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _checked_text(stored: Mapping[str, Any], family: VisionFamily, file: Path) -> Config:
    text = text_config(stored)
    decoder = FAMILIES.get(str(text["model_type"]))
    fields = {"hidden_size": (SIZE, decoder and decoder.defaults.get("hidden_size")), **family.text_fields}
    if "hidden_size" not in (config := _checked({**family.text_defaults, **text}, fields, file)):
        raise UnsupportedError("the config lacks hidden_size")
    return config


def _checked(stored: Mapping[str, Any], fields: Fields, file: Path) -> Config:
    given = typed_values(stored, {name: kind for name, (kind, _) in fields.items()}, file)
    values = {name: default if given.get(name) is None else given[name] for name, (_, default) in fields.items()}
    return Config({name: value for name, value in values.items() if value is not None}, file)
