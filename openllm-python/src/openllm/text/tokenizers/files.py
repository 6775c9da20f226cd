"""What a checkpoint's or an adapter's small files say of its chat templates and its named tokens."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm_core.exceptions import ModelLoadError
from openllm_core.json_files import read_json, read_text

Settings = Mapping[str, Any]


def read_settings(folder: Path) -> Settings:
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | read_json(folder / "special_tokens_map.json")


def named_tokens(settings: Settings) -> dict[str, str]:
    """The tokens that templates refer to, such as `eos_token`."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    named = {}
    for name, token in {**settings, **(extra if isinstance(extra, dict) else {})}.items():
        match token:
            case str(content) | {"content": str(content)} if name.endswith("_token"):
                named[name] = content
    return named


def find_templates(folder: Path) -> dict[str, str]:
    """The folder's templates by name, from the first of the places that transformers has kept them in."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").is_file():
        files["default"] = default
    if files:
        return {name: read_text(path) for name, path in files.items()}
    return templates_in(folder / "tokenizer_config.json") or templates_in(folder / "chat_template.json")


def templates_in(file: Path) -> dict[str, str]:
    stored = read_json(file).get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(source, str) for source in templates.values()):
        raise ModelLoadError(f"The chat_template of {file} must be a string, or a list of names and templates.")
    return templates
