"""What the store hands out."""

from datetime import datetime
from pathlib import Path
from typing import Any

import attrs

from openllm.store import layout
from openllm.store.contents import Contents
from openllm_core.backend import ModelFiles


@attrs.frozen(kw_only=True)
class StoredModel:
    """One version of a model, on disk."""

    tag: str
    model_id: str
    """The hub id, the absolute path or the name in Ollama that it came from."""
    path: Path
    """The checkpoint's folder, or the `.gguf` file."""
    size: int
    """The bytes that its entry holds."""
    created: datetime | None = None
    """When it was stored. None if it is served where it lies."""
    contents: Contents | None = attrs.field(default=None, eq=False, repr=False)
    """None in a mere listing, and for a hub's commit, which its tag identifies."""
    is_linked: bool = attrs.field(default=False, eq=False, repr=False)
    """Whether its entry still shares weights with a user's folder."""
    projector: Path | None = attrs.field(default=None, eq=False, repr=False)
    """A GGUF model's `mmproj` file."""
    ollama_manifest: Path | None = attrs.field(default=None, eq=False, repr=False)
    """If it came from Ollama. The blobs that this names lie beside `path`."""

    @property
    def in_store(self) -> bool:
        return self.created is not None

    @property
    def format(self) -> str:
        """safetensors, legacy, gguf, adapter, or custom for what a hook imported."""
        return self.tag.partition("-")[0]

    @property
    def identity(self) -> str:
        """The tag, and the fingerprint if the tag is only a name: one that was deleted can be given again."""
        return " ".join(filter(None, [self.tag, self._fingerprint]))

    @property
    def files(self) -> ModelFiles:
        may_change = self.is_linked or not self.in_store
        files = ModelFiles(self.path, self.derived_dir / self._fingerprint, may_change, projector=self.projector)
        return attrs.evolve(files, reading=self.contents.reading) if self.contents else files

    @property
    def derived_dir(self) -> Path:
        return layout.tag_path(layout.derived_dir(), self.tag)

    @property
    def derived_size(self) -> int:
        """The bytes of the packed, quantised and converted files made from it, and of its cached prompts."""
        return layout.size_of(self.derived_dir)

    @property
    def prompts_size(self) -> int:
        """The bytes of its prefix cache on disk."""
        return sum(map(layout.size_of, layout.prefix_dirs(self.derived_dir)))

    @property
    def _fingerprint(self) -> str:
        fingerprint = self.contents.fingerprint if self.contents else ""
        return "" if self.tag.endswith(f":{fingerprint}") else fingerprint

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
            "prompts_size": self.prompts_size,
            "created": self.created.isoformat() if self.created else None,
        }
