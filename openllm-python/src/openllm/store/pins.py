"""In a process that serves a Bento, each id means the entry that it meant at the build.

The id itself stays, since a model's family and its served name go by it.
"""

from collections.abc import Mapping
from pathlib import Path

from openllm.store import entries
from openllm.store.entries import Entry
from openllm_core.exceptions import ModelLoadError

_pinned: dict[tuple[str, bool], Entry] = {}


def pin(tags: Mapping[str, str], own_store: Path, *, are_adapters: bool = False) -> None:
    """`tags` is by id. `own_store` is where an image keeps its Bento's models."""
    for model_id, tag in tags.items():
        entry = entries.find(tag, own_store) or entries.find(tag)
        if entry is None or not entry.is_intact:
            raise ModelLoadError(f"This Bento needs {tag}, which has changed or gone: import or build the Bento again.")
        _pinned[model_id, are_adapters] = entry


def find(model_id: str, *, is_adapter: bool = False) -> Entry | None:
    return _pinned.get((model_id, is_adapter))
