"""Chat templates that a user or an adapter gives in place of the model's."""

import re
from collections.abc import Mapping
from pathlib import Path

from openllm.text.templates.template import ChatTemplate
from openllm.text.tokenizers.files import templates_in
from openllm_core.exceptions import ModelLoadError, ValidationError
from openllm_core.json_files import read_text

_JSON_KEY = re.compile(r'"chat_template"\s*:')
_JSON_OBJECT = re.compile(r'\s*\{\s*"[^"]*"\s*:')


def read_given_templates(name: str) -> dict[str, str]:
    """The templates of the file that the setting `chat_template` names: Jinja, or JSON with that key."""
    file = Path(name).expanduser()
    try:
        text = read_text(file)
        is_json = _JSON_KEY.search(text) or (file.suffix == ".json" and _JSON_OBJECT.match(text))
        templates = templates_in(file) if is_json else {"default": _without_blank_end(text)}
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


def _without_blank_end(source: str) -> str:
    """Blank lines after the last statement are what an editor left."""
    return source.rstrip() if source.rstrip().endswith("%}") else source
