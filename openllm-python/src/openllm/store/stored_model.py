"""What the store hands out."""

from datetime import datetime
from pathlib import Path
from typing import Any

import attrs

from openllm.store import layout
from openllm_core.backend import ModelFiles


@attrs.frozen(kw_only=True)
class StoredModel:
    """One version of a model, on disk."""

    tag: str
    model_id: str
    """The hub id or the absolute path that it came from."""
    path: Path
    """The checkpoint's folder, or the `.gguf` file."""
    size: int
    """The bytes that its entry holds."""
    created: datetime | None = None
    """When it was stored. None if it is served where it lies."""

    @property
    def in_store(self) -> bool:
        return self.created is not None

    @property
    def format(self) -> str:
        """safetensors, legacy, gguf, adapter, or custom for what a hook imported."""
        return self.tag.partition("-")[0]

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.path, layout.tag_path(layout.derived_dir(), self.tag), may_change=not self.in_store)

    @property
    def derived_size(self) -> int:
        """The bytes of the packed, quantised and converted files made from it."""
        return layout.size_of(self.files.cache_dir)

    def model_dump(self) -> dict[str, Any]:
        """Its facts, ready for JSON."""
        return {
            "tag": self.tag,
            "model_id": self.model_id,
            "format": self.format,
            "path": str(self.path),
            "in_store": self.in_store,
            "size": self.size,
            "derived_size": self.derived_size,
            "created": self.created.isoformat() if self.created else None,
        }
