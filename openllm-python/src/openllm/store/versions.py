"""Decide which version of a hub model is meant: the stored one, until the user asks for the hub's."""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import attrs

from openllm.store import entries, hub_cache
from openllm.store.entries import Entry
from openllm.store.folders import read_folder
from openllm.store.marker import Marker
from openllm.store.references import HubReference
from openllm.store.selection import Selection, Wanted, gguf_stem, is_quant
from openllm.store.tags import tag_name
from openllm_core.auto import CONFIG_MAPPING
from openllm_core.backend import Reading
from openllm_core.exceptions import ModelLoadError, NotFoundError, OpenLLMException
from openllm_core.fields import Field
from openllm_core.suggestions import did_you_mean

logger = logging.getLogger("openllm")

USE_LOCAL_LATEST = Field(
    name="use_local_latest",
    type=bool,
    description="With 0, every start asks the hub for a stored model's newer version. With 1, no import does either.",
    variables=("OPENLLM_USE_LOCAL_LATEST",),
)
_COMMIT = re.compile(r"[0-9a-f]{7,40}")


@attrs.frozen
class Version:
    """A model's tag, and how to fill the entry if it is not there."""

    tag: str
    marker: Marker
    names: frozenset[str]
    fetch: Callable[[], Mapping[str, Path]]
    fetch_config: Callable[[], Path] | None = None
    """Downloads `config.json` alone. It is set where the rest may be a long download."""
    reading: Reading = contextlib.nullcontext

    @classmethod
    def of_entry(cls, entry: Entry) -> "Version":
        files = {name: entry.root / name for name in entry.marker.sizes}
        return cls(entry.tag, entry.marker, frozenset(files), lambda: files)

    def preview(self) -> Path | None:
        """What can be judged without the weights: the name of the `.gguf` file, or a folder with `config.json`."""
        if self.fetch_config is None or entries.find(self.tag):
            return None
        if self.marker.main_file:
            return Path(self.marker.main_file)
        return self.fetch_config().parent if "config.json" in self.names else None

    def store(self) -> Entry:
        """The entry. Nothing is written if it is complete, so a store may be read-only."""
        entry = entries.find(self.tag)
        if entry and entry.is_intact and self._adds_nothing_to(entry.marker):
            return entry
        return entries.publish(self.tag, self.fetch(), self.marker, self.reading)

    def _adds_nothing_to(self, marker: Marker) -> bool:
        return self.names <= marker.sizes.keys() and self.marker.revisions.items() <= marker.revisions.items()


def find_version(reference: HubReference, wanted: Wanted, *, is_import: bool = False) -> Version:
    stored, kept = find_stored(reference, wanted), _kept_entry(reference, wanted, is_import=is_import)
    if kept and _needs_no_hub(kept, wanted):
        return Version.of_entry(kept)
    try:
        if _is_offline():
            raise ModelLoadError(f"{reference} is not stored and HF_HUB_OFFLINE is set: unset it, or give a folder.")
        from openllm.store import hub

        # Whatever a kept version lacks comes from its own commit.
        asked = attrs.evolve(reference, revision=kept.tag.partition(":")[2]) if kept else reference
        commit = hub.look_up(asked, wanted, is_hurried=stored is not None and not is_import)
        version = _hub_version(reference, wanted, commit.sha, commit.selection, commit.download)
        if stored and stored.tag == version.tag:  # It is the latest already, so there is nothing to write.
            revisions = version.marker.revisions | stored.marker.revisions
            version = attrs.evolve(version, marker=attrs.evolve(version.marker, revisions=revisions))
        return attrs.evolve(version, fetch_config=commit.download_config)
    except (ModelLoadError, NotFoundError) as error:
        on_disk = Version.of_entry(stored) if stored else _cached_version(reference, wanted)
        if kept and on_disk and on_disk.tag != kept.tag:
            on_disk = None
        if on_disk is None:
            hint = _near_miss(reference.repo_id) if isinstance(error, NotFoundError) or _is_offline() else ""
            raise type(error)(f"{error}{hint}") from error.__cause__
        if not _is_offline():
            logger.warning("Using %s, which is on disk. %s", on_disk.tag, error)
        return on_disk


def find_stored(reference: HubReference, wanted: Wanted) -> Entry | None:
    """The whole entry that the reference means best."""
    return next((entry for entry in _fitting_entries(reference, wanted) if entry.is_intact), None)


def follows_the_hub() -> bool:
    return USE_LOCAL_LATEST.read_environment() is False


def _kept_entry(reference: HubReference, wanted: Wanted, *, is_import: bool) -> Entry | None:
    """The entry whose commit stays, wherever the hub's branch has moved."""
    entry, revision = next(iter(_fitting_entries(reference, wanted)), None), reference.revision or "main"
    if entry is None or _is_commit_of(entry, revision) or USE_LOCAL_LATEST.read_environment():
        return entry
    return entry if revision in entry.marker.revisions and not is_import and not follows_the_hub() else None


def _fitting_entries(reference: HubReference, wanted: Wanted) -> list[Entry]:
    revision = reference.revision or "main"
    fitting = [
        entry
        for entry in entries.find_all()
        if entry.marker.model_id.lower() == reference.repo_id.lower()
        and (reference.revision is None or revision in entry.marker.revisions or _is_commit_of(entry, revision))
        and _has_format(entry, wanted)
    ]
    return by_preference(fitting, revision, wanted.mmproj)


def by_preference(found: Iterable[Entry], revision: str = "main", mmproj: str = "") -> list[Entry]:
    """Those that came from this revision first, then the usual formats, then this `mmproj`, then the latest."""
    return sorted(
        found,
        key=lambda entry: (
            revision in entry.marker.revisions,
            entry.format == "safetensors",
            is_quant(entry.marker.main_file, "Q4_K_M"),
            entry.marker.mmproj == mmproj,
            entry.marker.revisions.get(revision, 0),
        ),
        reverse=True,
    )


def _near_miss(repo_id: str) -> str:
    listed = [model_id for config in CONFIG_MAPPING.values() for model_id in config.family.model_ids]
    known = [*CONFIG_MAPPING, *listed, *(entry.marker.model_id for entry in entries.find_all())]
    return "" if repo_id.lower() in map(str.lower, known) else did_you_mean(repo_id, known)


def _has_format(entry: Entry, wanted: Wanted) -> bool:
    kind = entry.format
    if wanted.is_adapter:
        return kind == "adapter"
    if not entry.marker.honours(wanted.mmproj):
        return False
    if wanted.quant:
        return kind == "gguf" and is_quant(entry.marker.main_file, wanted.quant)
    return kind == wanted.serialisation if wanted.serialisation else kind in ("safetensors", "legacy", "gguf")


def _is_commit_of(entry: Entry, revision: str) -> bool:
    return _COMMIT.fullmatch(revision) is not None and entry.tag.partition(":")[2].startswith(revision)


def _needs_no_hub(entry: Entry, wanted: Wanted) -> bool:
    # Where no format is named, only the hub's list of files tells whether a less usual one is the one to take.
    is_usual = entry.format in ("safetensors", "adapter") or is_quant(entry.marker.main_file, "Q4_K_M")
    is_meant = is_usual or wanted.quant or wanted.serialisation or USE_LOCAL_LATEST.read_environment()
    has_code = entry.marker.with_code or not wanted.with_code or entry.format == "gguf"
    return bool(is_meant) and has_code and entry.is_intact


def _is_offline() -> bool:
    # The hub client reads these once, at its import. We read them now, as it does, and spare that import.
    value = os.environ.get("HF_HUB_OFFLINE") or os.environ.get("TRANSFORMERS_OFFLINE") or ""
    return value.upper() in ("1", "ON", "YES", "TRUE")


def _cached_version(reference: HubReference, wanted: Wanted) -> Version | None:
    """A model that some other program downloaded."""
    snapshot = hub_cache.snapshot_dir(reference.repo_id, reference.revision or "main")
    if snapshot is None:
        return None
    try:
        folder = read_folder(snapshot, wanted, is_repository=True)
    except OpenLLMException:
        return None
    return _hub_version(reference, wanted, folder.root.name, folder.selection, lambda: folder.files)


def _hub_version(
    reference: HubReference, wanted: Wanted, sha: str, selection: Selection, fetch: Callable[[], Mapping[str, Path]]
) -> Version:
    quant = gguf_stem(selection.main_file).lower()
    model_name = reference.repo_id.rpartition("/")[2].lower().removesuffix("-gguf")
    name = tag_name(
        selection.format, reference.repo_id, quant.removeprefix(model_name).lstrip("-._"), identity=wanted.mmproj
    )
    marker = Marker(
        model_id=reference.repo_id,
        main_file=selection.main_file,
        projector=selection.projector,
        mmproj=wanted.mmproj,
        with_code=wanted.with_code,
        revisions={reference.revision or "main": time.time()},
    )
    return Version(f"{name}:{sha}", marker, frozenset(selection.names), fetch)
