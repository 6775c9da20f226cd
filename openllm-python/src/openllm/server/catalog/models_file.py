"""The TOML file of `openllm serve --models`: a table for each model, with its aliases and its settings."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from openllm.server.catalog.offers import name_key
from openllm.server.config import share_of
from openllm.settings import CatalogSettings, ModelSettings, ServerSettings
from openllm.store.references import plain_name
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.settings import fields_of
from openllm_core.suggestions import did_you_mean

FORMAT_VERSION = 1

_GROUPS = (ModelSettings, EngineConfig, GenerationConfig)
_OWN_FIELDS = {
    "aliases": attrs.evolve(fields_of(ServerSettings)["served_model_name"], name="aliases"),
    "llm_class": fields_of(ServerSettings)["llm_class"],
    "keep_alive": fields_of(CatalogSettings)["keep_alive"],
}
_ELSEWHERE = {
    **dict.fromkeys(ServerSettings.keywords() | CatalogSettings.keywords(), "give it as a flag of `openllm serve`"),
    **dict.fromkeys(("embedding_model", "rerank_model"), "give that model a table of its own"),
    "threads": "all models share the threads of --threads",
    "served_model_name": "use aliases",
}


@attrs.frozen(kw_only=True)
class Declaration:
    name: str
    keywords: Mapping[str, Any]
    """Those of its `LLM`, with `model_id`."""
    aliases: tuple[str, ...] = ()
    llm_class: str | None = None
    keep_alive: float | None = None

    @property
    def adapters(self) -> tuple[str, ...]:
        return tuple(self.keywords.get("adapter_map", {}).values())


def read_models_file(file: str | None) -> list[Declaration]:
    """All that can be checked without the models is. A relative path in it starts at the file's folder."""
    if file is None:
        return []
    try:
        document = tomllib.loads(Path(file).read_text(encoding="utf-8-sig"))
        declarations = _declarations(document, Path(file).absolute().parent)
    except OSError as error:
        raise ValidationError(f"Cannot read {file}: {error.strerror}.", param="models_file") from None
    except UnicodeDecodeError:
        raise ValidationError(f"{file} is not in UTF-8: save it as that.", param="models_file") from None
    except tomllib.TOMLDecodeError as error:
        cure = "Put text in quotes, as also a table's name that has / or :, and a Windows path in single quotes."
        raise ValidationError(f"{file} is not TOML: {error}. {cure}", param="models_file") from None
    except ValidationError as error:
        raise ValidationError(f"In {file}: {error}", param="models_file") from None
    return declarations


def _declarations(document: Mapping[str, Any], folder: Path) -> list[Declaration]:
    if document.get("version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValidationError(f"its version is {document['version']!r}, and this OpenLLM reads {FORMAT_VERSION}.")
    for key in document.keys() - {"version", "models"}:
        raise ValidationError(f"{key!r} is outside a model's table: begin each model with [models.NAME].")
    tables = document.get("models", {})
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise ValidationError("begin each model with [models.NAME], and put its settings below that.")
    declarations = []
    for name, table in tables.items():
        try:
            declarations.append(_declaration(name, table, folder))
        except ValidationError as error:
            raise ValidationError(f"the model {name!r}: {error}") from None
    _check_names(declarations)
    return declarations


def _declaration(name: str, table: Mapping[str, Any], folder: Path) -> Declaration:
    known = frozenset(_OWN_FIELDS).union(*(group.keywords() for group in _GROUPS))
    for key, value in table.items():
        if key in _ELSEWHERE and key not in _OWN_FIELDS:
            raise ValidationError(f"{key} is no setting of one model: {_ELSEWHERE[key]}.")
        if key not in known and isinstance(value, dict):
            raise ValidationError(f'a name with a dot needs quotes, as in [models."{name}.{key}"].')
        if key not in known:
            raise ValidationError(f"{key!r} is not a setting.{did_you_mean(key, known)}")
    keywords: dict[str, Any] = {"model_id": plain_name(name)}
    for group in _GROUPS:
        checked = group.checked(share_of(group, table))
        group(**checked)
        keywords |= checked
    for key in keywords.keys() & {"model_id", "mmproj", "draft_model", "chat_template"}:
        keywords[key] = _from_folder(folder, keywords[key])
    if adapters := keywords.get("adapter_map"):
        keywords["adapter_map"] = {_from_folder(folder, source): adapter for source, adapter in adapters.items()}
    if not keywords["model_id"]:
        raise ValidationError("model_id is empty: give a hub id, a folder or a .gguf file.")
    own = {key: field.convert(table[key]) for key, field in _OWN_FIELDS.items() if key in table}
    own["aliases"] = tuple(map(plain_name, own.get("aliases", ())))
    return Declaration(name=plain_name(name), keywords=keywords, **own)


def _from_folder(folder: Path, text: str) -> str:
    is_path = text and (text.startswith(".") or os.path.lexists(folder / text))
    return os.path.normpath(folder / text) if is_path else text


def _check_names(declarations: list[Declaration]) -> None:
    taken = set()
    for each in declarations:
        for name in (each.name, *each.aliases, *each.adapters):
            if not name.strip() or not name.isprintable():
                raise ValidationError(f"{name!r} cannot be a model's name: give one line of text.")
            if name_key(name) in taken:
                raise ValidationError(f"{name!r} is the name of two models, aliases or adapters: give each its own.")
            taken.add(name_key(name))
