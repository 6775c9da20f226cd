"""Our entries in BentoML's model store. An entry counts only once its marker, which is written last, is there."""

import contextlib
import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType

import attrs
import cattrs

from openllm.store import layout, tags
from openllm.store.stored_model import StoredModel
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

FORMAT_VERSION = 1
MARKER = "openllm.json"
_LABEL = "openllm-format"


@attrs.frozen(kw_only=True)
class Marker:
    format_version: int = FORMAT_VERSION
    model_id: str
    created: float = attrs.Factory(time.time)
    main_file: str = ""
    with_code: bool = False
    revisions: dict[str, float] = attrs.Factory(dict)
    """The hub's branches and tags that led here, each with the time when it first did."""
    fingerprint: str | None = None
    """That of the folder it came from."""
    sizes: dict[str, int] = attrs.Factory(dict)
    shared: dict[str, tuple[int, int]] = attrs.Factory(dict)
    """The inode and time of each file that is shared with a user's folder, where it might be overwritten."""


@attrs.frozen
class Entry:
    tag: str
    root: Path
    marker: Marker

    @property
    def model(self) -> StoredModel:
        return StoredModel(
            tag=self.tag,
            model_id=self.marker.model_id,
            path=self.root / self.marker.main_file,
            size=sum(self.marker.sizes.values()),
            created=datetime.fromtimestamp(self.marker.created, UTC),
        )

    @property
    def is_intact(self) -> bool:
        return all(self._is_unchanged(name) for name in self.marker.sizes)

    def _is_unchanged(self, name: str) -> bool:
        try:
            status = (self.root / name).stat()
        except FileNotFoundError:
            return False
        inode, modified = self.marker.shared.get(name, (None, None))
        return status.st_size == self.marker.sizes[name] and (status.st_ino != inode or status.st_mtime_ns == modified)


def find(tag: str, models_dir: Path | None = None) -> Entry | None:
    root = layout.tag_path(models_dir or layout.models_dir(), tag)
    try:
        data = json.loads((root / MARKER).read_bytes())
        if data["format_version"] != FORMAT_VERSION:
            raise ModelLoadError(f"{tag} was stored by another version of OpenLLM: upgrade, or delete {root}.")
        return Entry(tag, root, cattrs.structure(data, Marker))
    except (FileNotFoundError, ValueError, KeyError, cattrs.BaseValidationError):
        return None


def find_all() -> list[Entry]:
    """Every finished entry that this version can read, the newest first."""
    found = []
    for marker in layout.models_dir().glob(f"*/*/{MARKER}"):
        with contextlib.suppress(ModelLoadError):
            found.append(find(f"{marker.parent.parent.name}:{marker.parent.name}"))
    return sorted(filter(None, found), key=lambda entry: entry.marker.created, reverse=True)


@contextlib.contextmanager
def locked(tag: str) -> Iterator[None]:
    """Hold all versions of a name, since BentoML reads them all to change one. A thread may nest this."""
    from filelock import FileLock

    layout.locks_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(layout.locks_dir() / f"{tag.partition(':')[0]}.lock", is_singleton=True):
        yield


def publish(tag: str, files: Mapping[str, Path], marker: Marker) -> Entry:
    """See that the entry holds these files. One that is in use is only added to."""
    with locked(tag):
        entry = find(tag)
        if entry is not None and entry.is_intact:
            for name in files.keys() - entry.marker.sizes.keys():
                _place(files[name], entry.root / name)
            revisions, with_code = marker.revisions | entry.marker.revisions, marker.with_code or entry.marker.with_code
            return seal(tag, entry.root, attrs.evolve(entry.marker, revisions=revisions, with_code=with_code))
        remove(tag)
        # BentoML copies whatever it is given, so the entry is made empty and filled afterwards.
        models = import_bentoml().models
        with models.create(tag, labels={_LABEL: str(FORMAT_VERSION)}, metadata={"id": marker.model_id}):
            pass
        root = Path(models.get(tag).path)
        try:
            for name, file in files.items():
                _place(file, root / name)
            return seal(tag, root, marker)
        except BaseException:
            remove(tag)
            raise


def seal(tag: str, root: Path, marker: Marker) -> Entry:
    """Write the marker, in one step, for the files that are there now."""
    draft = root / f".{MARKER}"
    own = (root / "model.yaml", root / MARKER, draft)
    stats = {file.relative_to(root).as_posix(): file.stat() for file in layout.files_under(root) if file not in own}
    shared = {name: (status.st_ino, status.st_mtime_ns) for name, status in stats.items() if status.st_nlink > 1}
    sizes = {name: status.st_size for name, status in stats.items()}
    marker = attrs.evolve(marker, sizes=sizes, shared=shared if marker.fingerprint else {})
    draft.write_text(json.dumps(attrs.asdict(marker), indent=2))
    draft.replace(root / MARKER)
    return Entry(tag, root, marker)


def remove(tag: str) -> None:
    """Delete an entry, finished or not, and what was derived from it."""
    with locked(tag):
        root = layout.tag_path(layout.models_dir(), tag)
        for sibling in root.parent.glob("*/"):
            if not _is_registered(sibling):  # BentoML cannot list or delete beside such a folder
                shutil.rmtree(sibling)
        if root.exists():
            if not _is_ours(tag, root):
                raise ModelLoadError(f"{tag} is in BentoML's store but not OpenLLM's: `bentoml models delete {tag}`.")
            (root / MARKER).unlink(missing_ok=True)
            import_bentoml().models.delete(tag)
            shutil.rmtree(layout.tag_path(layout.derived_dir(), tag), ignore_errors=True)


def find_unfinished() -> list[str]:
    """The tags of imports that were killed, or are running."""
    names = [f"{folder.parent.name}:{folder.name}" for folder in layout.models_dir().glob("*/*/")]
    return [tag for tag in names if tags.is_tag(tag) and _is_unfinished(tag)]


def remove_unfinished(tag: str) -> None:
    """Delete what a killed import left. A running import holds the lock, and has finished by the time we get it."""
    with locked(tag):
        if _is_unfinished(tag):
            remove(tag)


def _is_unfinished(tag: str) -> bool:
    root = layout.tag_path(layout.models_dir(), tag)
    return root.exists() and not (root / MARKER).exists() and (not _is_registered(root) or _is_ours(tag, root))


def _is_registered(root: Path) -> bool:
    return (root / "model.yaml").is_file() and (root / "model.yaml").stat().st_size > 0


def _is_ours(tag: str, root: Path) -> bool:
    # A hook makes its entry itself, without our label.
    if (root / MARKER).exists() or tag.startswith("custom-"):
        return True
    return _LABEL in import_bentoml().models.get(tag).info.labels


def _place(file: Path, target: Path) -> None:
    """Link weights, so that they lie on disk once. Copy the small files, which people edit in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    if target.suffix in (".safetensors", ".bin", ".gguf"):
        try:
            target.hardlink_to(file.resolve())
            return
        except OSError as error:
            logger.warning("Copying %s into the store, since it cannot be linked there: %s.", file, error.strerror)
    shutil.copyfile(file, target)


def import_bentoml() -> ModuleType:
    """BentoML, with its usage reports off."""
    os.environ.setdefault("BENTOML_DO_NOT_TRACK", "true")
    import bentoml

    return bentoml
