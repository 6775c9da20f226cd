"""The Bentos in BentoML's store. A Bento only names its models, whose files stay in the model store."""

from pathlib import Path

import attrs

from openllm.store import layout

MANIFEST = "openllm-bento.json"
"""The file that makes a Bento one of ours."""


@attrs.frozen
class StoredBento:
    tag: str
    root: Path

    @property
    def is_ours(self) -> bool:
        return (self.root / "src" / MANIFEST).is_file()

    def needs(self, model_tag: str) -> bool:
        """By BentoML's own record, so it holds for a user's Bento and for a later format of ours too."""
        return model_tag.encode() in (self.root / "bento.yaml").read_bytes().split()


def find_all() -> list[StoredBento]:
    roots = sorted(file.parent for file in layout.bentos_dir().glob("*/*/bento.yaml"))
    return [StoredBento(f"{root.parent.name}:{root.name}", root) for root in roots]


def find(tag: str) -> StoredBento | None:
    return next((bento for bento in find_all() if bento.tag == tag), None)
