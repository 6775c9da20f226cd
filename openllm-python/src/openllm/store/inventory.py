"""List what OpenLLM keeps on disk."""

import contextlib
import os
from pathlib import Path

from openllm.store import bentos, entries, layout
from openllm.store.references import HubReference, parse_reference
from openllm.store.selection import is_quant
from openllm.store.stored_model import StoredModel
from openllm_core.auto import AutoConfig

_SOURCE = "source"


def note_source(tag: str, model_id: str) -> None:
    """Remember whose derived files these are, since a folder has no entry that says so."""
    note = layout.tag_path(layout.derived_dir(), tag).parent / _SOURCE
    with contextlib.suppress(OSError):  # serving a folder needs no writable home
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(model_id))


def list_models(model_id: str | os.PathLike[str] | None = None) -> list[StoredModel]:
    """The store's models, newest first, then the folders that have derived files.

    An id, a path or a tag narrows it. A Bento's tag gives the models that the Bento needs.
    """
    stored = [entry.model for entry in entries.find_all()]
    if model_id is not None and (bento := bentos.find(os.fspath(model_id))):
        return [model for model in stored if bento.needs(model.tag)]
    models = stored + _derived_only({model.tag for model in stored})
    return [model for model in models if model_id is None or _is_meant(model, os.fspath(model_id))]


def _derived_only(stored_tags: set[str]) -> list[StoredModel]:
    models = []
    for folder in sorted(layout.derived_dir().glob("*/*/")):
        tag, note = f"{folder.parent.name}:{folder.name}", folder.parent / _SOURCE
        if tag not in stored_tags:
            source = os.fsdecode(note.read_bytes()) if note.exists() else tag
            models.append(StoredModel(tag=tag, model_id=source, path=Path(source), size=0))
    return models


def _is_meant(model: StoredModel, text: str) -> bool:
    name, _, version = model.tag.partition(":")
    if not text or text in (model.tag, name):
        return bool(text)
    reference = parse_reference(AutoConfig.resolve_id(text))
    if not isinstance(reference, HubReference):
        return model.model_id == str(reference)
    if model.model_id.lower() != reference.repo_id.lower():
        return model.model_id == str(Path(text).resolve())  # a folder that is gone looks like a hub id
    if reference.quant:
        return is_quant(model.path.name, reference.quant)
    entry = entries.find(model.tag)
    revision = reference.revision
    return (
        revision is None or version.startswith(revision) or (entry is not None and revision in entry.marker.revisions)
    )
