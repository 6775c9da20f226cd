"""What a checkpoint's or an adapter's small files say of its chat templates and its named tokens."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.text.templates.template import ChatTemplate
from openllm_core.exceptions import ModelLoadError, ValidationError
from openllm_core.json_files import read_json, read_text

Settings = Mapping[str, Any]

_JSON_KEY = re.compile(r'"chat_template"\s*:')
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')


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
    return _templates_in(folder / "tokenizer_config.json") or _templates_in(folder / "chat_template.json")


def read_given_templates(name: str) -> dict[str, str]:
    """The templates of the file that the setting `chat_template` names: Jinja, or JSON with that key."""
    file = Path(name).expanduser()
    try:
        text = read_text(file)
        is_json = _JSON_KEY.search(text) or (file.suffix == ".json" and _JSON_OBJECT.match(text))
        templates = _templates_in(file) if is_json else {"default": _without_blank_end(text)}
    except ModelLoadError as error:
        raise ValidationError(f"Cannot read the chat template. {error}", param="chat_template") from error
    if not templates:
        message = f"{name} holds no chat_template: give the model's chat_template.jinja, or another Jinja file."
        raise ValidationError(message, param="chat_template")
    return checked_templates(templates, name)


def checked_templates(templates: Mapping[str, str], origin: str) -> dict[str, str]:
    """Refuse templates that cannot serve a chat. `origin` is what the refusal calls them."""
    if len(templates) == 1:
        templates = dict.fromkeys(["default"], *templates.values())
    if "default" not in templates:
        message = f"The chat templates of {origin} are {', '.join(templates)}: name one of them default."
        raise ValidationError(message, param="chat_template")
    for name in templates.keys() & {"default", "tool_use"}:
        ChatTemplate(templates[name], {"bos_token": "", "eos_token": ""}, origin).check()
    return dict(templates)


def _templates_in(file: Path) -> dict[str, str]:
    stored = read_json(file).get("chat_template") or {}
    if isinstance(stored, list) and all(isinstance(entry, dict) for entry in stored):
        stored = {str(entry.get("name")): entry.get("template") for entry in stored}
    templates = stored if isinstance(stored, dict) else {"default": stored}
    if not all(isinstance(source, str) for source in templates.values()):
        raise ModelLoadError(f"The chat_template of {file} must be a string, or a list of names and templates.")
    return templates


def _without_blank_end(source: str) -> str:
    """Blank lines after the last statement are what an editor left."""
    return source.rstrip() if source.rstrip().endswith("%}") else source
