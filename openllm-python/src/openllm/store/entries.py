"""Our entries in BentoML's model store. An entry counts only once its marker, which is written last, is there."""

import contextlib
import functools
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

from openllm.store import hub_cache, layout, links, ollama, tags
from openllm.store.contents import Contents
from openllm.store.copying import copy_file, draft_of
from openllm.store.marker import FORMAT_VERSION, MARKER, Marker
from openllm.store.selection import defining, is_weights
from openllm.store.stored_model import StoredModel
from openllm_core.backend import Reading
from openllm_core.exceptions import ModelLoadError

logger = logging.getLogger("openllm")

_LABEL = "openllm-format"


@attrs.frozen
class Entry:
    tag: str
    root: Path
    marker: Marker

    @property
    def format(self) -> str:
        return self.tag.partition("-")[0]

    @property
    def model(self) -> StoredModel:
        """For a listing. To read its files, `open` it."""
        return StoredModel(
            tag=self.tag,
            model_id=self.marker.model_id,
            path=self.root / self.marker.main_file,
            size=sum(self.marker.sizes.values()),
            created=datetime.fromtimestamp(self.marker.created, UTC),
            projector=self.root / self.marker.projector if self.marker.projector else None,
            ollama_manifest=self.root / ollama.MANIFEST if self._is_from_ollama else None,
        )

    @property
    def _is_from_ollama(self) -> bool:
        return bool(self.marker.main_file) and ollama.MANIFEST in self.marker.sizes

    @property
    def is_intact(self) -> bool:
        return self._has_its_files() and links.is_as_imported(self.root, self.marker, self.format)

    @property
    def is_last_link(self) -> bool:
        """Whether it has weights that were linked to a user's file, which is gone."""
        linked = links.linked_files(self.root, self.marker) if self._has_its_files() else []
        return any(file.stat().st_nlink == 1 for file in linked)

    def open(self) -> StoredModel:
        if _is_commit(self.tag, self.marker):
            return self.model
        if links.linked_files(self.root, self.marker):
            try:
                self._detach()
            except OSError as error:
                message = (
                    "%s shares its weights with %s, and is lost if they are overwritten. They cannot be copied: %s."
                )
                logger.warning(message, self.tag, self.marker.model_id, error.strerror)
        contents = self._contents()
        if not links.linked_files(self.root, self.marker):
            return attrs.evolve(self.model, contents=contents)
        with contents.reading():
            self.check()
        return attrs.evolve(self.model, contents=contents, is_linked=True)

    def check(self) -> None:
        if not self._has_its_files():
            raise ModelLoadError(f"The files of {self.tag} have changed or gone: run `openllm prune {self.tag}`.")
        if not links.is_as_imported(self.root, self.marker, self.format):
            raise ModelLoadError(
                f"OpenLLM 1.0 linked {self.tag} to the files of {self.marker.model_id}, which have since been "
                f"overwritten, or changed too much to tell. Its files lie in {self.root}, and may be the only copy: "
                f"`openllm import {self.model.path}` keeps them under a new tag."
            )

    def _has_its_files(self) -> bool:
        files = {self.root / name: size for name, size in self.marker.sizes.items()}
        return all(file.is_file() and file.stat().st_size == size for file, size in files.items())

    def _contents(self) -> Contents:
        files = {name: self.root / name for name in defining(self.marker.sizes)}
        return Contents.read(self.model.path, functools.partial(dict, files))

    def _detach(self) -> None:
        """Put a copy in the place of each link. Whenever this stops, every file is whole."""
        with locked(self.tag):
            for file in links.linked_files(self.root, self.marker):
                logger.info("Copying %s of %s, which it shares with %s.", file.name, self.tag, self.marker.model_id)
                copy_file(file, file, reading=self._checked_reading)
            _write_marker(self.root, attrs.evolve(self.marker, fingerprint=None, shared={}))

    @contextlib.contextmanager
    def _checked_reading(self) -> Iterator[None]:
        with self._contents().reading():
            self.check()
            yield


def find(tag: str, models_dir: Path | None = None) -> Entry | None:
    root = layout.tag_path(models_dir or layout.models_dir(), tag)
    try:
        data = json.loads((root / MARKER).read_bytes())
        if data["format_version"] != FORMAT_VERSION:
            raise ModelLoadError(f"{tag} was stored by another version of OpenLLM: upgrade, or delete {root}.")
        return Entry(tag, root, cattrs.structure(data, Marker))
    except (FileNotFoundError, ValueError, KeyError, TypeError, cattrs.BaseValidationError):
        return None


def find_all() -> list[Entry]:
    """Every finished entry that this version can read, the newest first."""
    found = []
    for marker in layout.models_dir().glob(f"*/*/{MARKER}"):
        with contextlib.suppress(ModelLoadError, OSError):
            found.append(find(f"{marker.parent.parent.name}:{marker.parent.name}"))
    return sorted(filter(None, found), key=lambda entry: entry.marker.created, reverse=True)


@contextlib.contextmanager
def locked(tag: str) -> Iterator[None]:
    """Hold all versions of a name, since BentoML reads them all to change one. A thread may nest this."""
    from filelock import FileLock

    layout.locks_dir().mkdir(parents=True, exist_ok=True)
    with FileLock(layout.locks_dir() / f"{tag.partition(':')[0]}.lock", is_singleton=True):
        yield


def publish(tag: str, files: Mapping[str, Path], marker: Marker, reading: Reading) -> Entry:
    """See that the entry holds these files, which are read within `reading`. One that is in use is only added to."""
    place = _link_or_copy if _is_commit(tag, marker) else _copy
    with locked(tag):
        entry = find(tag)
        if entry is not None and entry.is_intact:
            for name in files.keys() - entry.marker.sizes.keys():
                place(files[name], entry.root / name)
            revisions, with_code = entry.marker.revisions | marker.revisions, marker.with_code or entry.marker.with_code
            grown = attrs.evolve(entry.marker, revisions=revisions, with_code=with_code)
            return seal(tag, entry.root, attrs.evolve(grown, projector=grown.projector or marker.projector))
        remove(tag)
        # BentoML copies whatever it is given, so the entry is made empty and filled afterwards.
        models = import_bentoml().models
        with models.create(tag, labels={_LABEL: str(FORMAT_VERSION)}, metadata={"id": marker.model_id}):
            pass
        root = Path(models.get(tag).path)
        try:
            with reading():
                for name, file in files.items():
                    place(file, root / name)
            return seal(tag, root, attrs.evolve(marker, created=time.time(), fingerprint=None, shared={}))
        except BaseException:
            remove(tag)
            raise


def adopt(tag: str, root: Path, marker: Marker) -> Entry:
    """Finish an entry that a hook has filled, perhaps with links."""
    for path in list(root.rglob("*")):
        if path.is_symlink() and path.is_dir():
            original = path.resolve()
            path.unlink()
            shutil.copytree(original, path, copy_function=lambda file, target: copy_file(Path(file), Path(target)))
        elif path.is_file() and (path.is_symlink() or path.stat().st_nlink > 1):
            copy_file(path, path)
    return seal(tag, root, marker)


def seal(tag: str, root: Path, marker: Marker) -> Entry:
    """Write the marker for the files that are there now."""
    own = (root / "model.yaml", root / MARKER, root / f".{MARKER}")
    files = [file for file in layout.files_under(root) if file not in (*own, draft_of(file))]
    marker = attrs.evolve(marker, sizes={file.relative_to(root).as_posix(): file.stat().st_size for file in files})
    _write_marker(root, marker)
    return Entry(tag, root, marker)


def _write_marker(root: Path, marker: Marker) -> None:
    draft = root / f".{MARKER}"
    draft.write_text(json.dumps(attrs.asdict(marker), indent=2))
    draft.replace(root / MARKER)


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


def _is_commit(tag: str, marker: Marker) -> bool:
    """Whether the entry is a hub's commit as it is. A hook may have changed what it got from there."""
    return bool(marker.revisions) and not tag.startswith("custom-")


def _link_or_copy(file: Path, target: Path) -> None:
    """Downloaded weights are linked, so that they lie on disk once."""
    if is_weights(target.name) and hub_cache.is_blob(file):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)
        try:
            target.hardlink_to(file.resolve())
            return
        except OSError as error:
            logger.warning("Copying %s into the store, since it cannot be linked there: %s.", file, error.strerror)
    _copy(file, target)


def _copy(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    copy_file(file, target)


def import_bentoml() -> ModuleType:
    """BentoML, with its usage reports off."""
    os.environ.setdefault("BENTOML_DO_NOT_TRACK", "true")
    import bentoml

    return bentoml
