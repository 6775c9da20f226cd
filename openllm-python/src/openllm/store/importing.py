"""The ways into the store: by hub id, by path, by tag, or through a user's hook."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from openllm.settings import ModelSettings
from openllm.store import bentos, entries, inventory, layout, pins, tags
from openllm.store.entries import Entry
from openllm.store.folders import Folder, is_gguf, read_folder
from openllm.store.marker import Marker
from openllm.store.ollama import OllamaFolder, read_ollama
from openllm.store.projectors import NO_PROJECTOR
from openllm.store.references import HubReference, OllamaReference, parse_reference
from openllm.store.selection import Wanted
from openllm.store.stored_model import StoredModel
from openllm.store.versions import Version, find_stored, find_version, follows_the_hub
from openllm_core.auto import AutoConfig
from openllm_core.exceptions import ModelLoadError, NotFoundError, OpenLLMException, ValidationError

logger = logging.getLogger("openllm")

ModelId = str | os.PathLike[str]


@attrs.frozen
class _Request:
    model_id: str
    version: str | None
    wanted: Wanted

    @classmethod
    def of(
        cls, model_id: ModelId | None, version: str | None, serialisation: str | None, mmproj: str | None, code: bool
    ) -> "_Request":
        serialisation = ModelSettings(serialisation=serialisation).serialisation
        text = str(Path(model_id).expanduser().absolute()) if isinstance(model_id, os.PathLike) else model_id
        wanted = Wanted(serialisation=serialisation, with_code=code, mmproj=os.fspath(mmproj or ""))
        return cls(AutoConfig.resolve_id(text), version or None, wanted)

    def locate(self) -> Entry | Folder | HubReference:
        if bentos.find(self.model_id):
            raise ValidationError(f"{self.model_id} is a Bento, not a model: serve it with `bentoml serve`.")
        if tags.is_tag(self.model_id):
            entry = entries.find(self.model_id)
            if entry is None:
                raise NotFoundError(f"{self.model_id} is not in the store: `openllm models` lists what is.")
            return self._checked(entry)
        reference = parse_reference(self.model_id, self.version)
        if isinstance(reference, HubReference):
            return reference
        return self._imported_as(reference) or self.read(reference)

    def read(self, source: Path | OllamaReference) -> Folder:
        if isinstance(source, Path):
            return read_folder(source, self.wanted)
        return read_ollama(source).with_mmproj(self.wanted.mmproj) if self.wanted.mmproj else read_ollama(source)

    def _imported_as(self, source: Path | OllamaReference) -> Entry | None:
        """The entry that this folder became under this version. The folder may be gone by now."""
        if self.version is None:
            return None
        ending = f":{tags.checked_version(self.version)}"
        for entry in entries.find_all():
            if entry.marker.model_id == str(source) and entry.tag.endswith(ending) and entry.format != "custom":
                return self._checked(entry)
        return None

    def _checked(self, entry: Entry) -> Entry:
        """For one that is named by its tag or its version."""
        if self.wanted.mmproj and not entry.marker.honours(self.wanted.mmproj):
            raise ValidationError(
                f"{entry.tag} holds the files that it was stored with: leave mmproj out, or give it with the model's "
                "own id and without that version.",
                param="mmproj",
            )
        entry.check()
        return entry

    def wanted_of(self, reference: HubReference) -> Wanted:
        return attrs.evolve(self.wanted, quant=reference.quant)

    def version_of(self, source: Entry | Folder | HubReference, *, is_import: bool = False) -> Version:
        if isinstance(source, Entry):
            return Version.of_entry(source)
        if isinstance(source, HubReference):
            return find_version(source, self.wanted_of(source), is_import=is_import)
        contents = source.contents()
        marker = _marker_of(source, source.model_id, self.wanted.mmproj)
        tag = f"{source.tag_name}:{tags.checked_version(self.version or contents.fingerprint)}"
        return Version(tag, marker, frozenset(), lambda: source.files, reading=contents.reading)


def resolve(
    model_id: ModelId | None,
    *,
    model_version: str | None = None,
    serialisation: str | None = None,
    mmproj: str | None = None,
    trust_remote_code: bool = False,
    vet: Callable[[Path], None] | None = None,
    tag: str | None = None,
) -> StoredModel:
    """A model's files, downloaded if need be. A folder or a GGUF file is served where it lies.

    `vet` may refuse a download. It gets the name of the `.gguf` file, or a folder that holds `config.json`.
    `tag` is the version that this id meant before, which is preferred for as long as it can be had.
    """
    request = _Request.of(model_id, model_version, serialisation, mmproj, trust_remote_code)
    if not trust_remote_code and AutoConfig.infer_class_from_id(request.model_id).family.trust_remote_code:
        raise ModelLoadError(f"{request.model_id} runs code of its own: if you trust it, pass --trust-remote-code.")
    with _explained(request.model_id):
        return _resolve(request, vet, tag)


def locate(
    model_id: ModelId | None,
    *,
    model_version: str | None,
    serialisation: str | None,
    mmproj: str | None,
    trust_remote_code: bool,
) -> Entry | Folder | Version:
    """What `resolve` would open, or else the version that it would store. No weights are read."""
    request = _Request.of(model_id, model_version, serialisation, mmproj, trust_remote_code)
    with _explained(request.model_id):
        if not isinstance(source := request.locate(), HubReference):
            return source
        version = request.version_of(source)
        return entry if (entry := entries.find(version.tag)) and entry.is_intact else version


def find_on_disk(
    model_id: ModelId,
    *,
    model_version: str | None = None,
    serialisation: str | None = None,
    mmproj: str | None = None,
    is_adapter: bool = False,
) -> StoredModel:
    """What `resolve` or `find_adapter` would give, if it is there already. The hub is not asked."""
    request = _Request.of(model_id, model_version, serialisation, mmproj, code=False)
    if is_adapter:
        request = _Request(os.fspath(model_id), None, Wanted(is_adapter=True))
    with _explained(request.model_id):
        source = request.locate()
        if isinstance(source, Folder):
            return _where_it_lies(source)
        entry = source if isinstance(source, Entry) else find_stored(source, request.wanted_of(source))
        if entry is None:
            raise NotFoundError(f"{source} is not in the store: get it with `openllm pull {source}`.")
        return entry.model


def names_gguf(model_id: str) -> bool:
    """Whether the id itself says GGUF: a file, `repo:quant`, such a tag or a model of Ollama's."""
    if tags.is_tag(model_id):
        return model_id.startswith("gguf-")
    source = parse_reference(model_id)
    if isinstance(source, HubReference):
        return bool(source.quant)
    return isinstance(source, OllamaReference) or is_gguf(source)


def local_gguf(model_id: str) -> Path | None:
    """The file of an id that says GGUF, if it can be found without the hub and without opening it."""
    with contextlib.suppress(OpenLLMException, OSError):
        source = pins.find(model_id) or _Request(model_id, None, Wanted()).locate()
        if not isinstance(source, HubReference):
            return source.model.path if isinstance(source, Entry) else source.path
    return None


def resolve_adapter(adapter_id: ModelId) -> Path:
    """The folder of a PEFT adapter, downloaded if need be."""
    return find_adapter(adapter_id).path


def find_adapter(adapter_id: ModelId, tag: str | None = None) -> StoredModel:
    """As `resolve`, for a PEFT adapter."""
    with _explained(str(adapter_id)):
        return _resolve(_Request(os.fspath(adapter_id), None, Wanted(is_adapter=True)), tag=tag)


def import_adapter(adapter_id: ModelId) -> StoredModel:
    """Put a PEFT adapter in the store, a folder too. A stored version of the hub's stays."""
    request = _Request(os.fspath(adapter_id), None, Wanted(is_adapter=True))
    with _explained(request.model_id):
        return request.version_of(request.locate()).store().open()


def import_model(
    model_id: ModelId | None,
    tag: str | None = None,
    *,
    model_version: str | None = None,
    serialisation: str | None = None,
    mmproj: str | None = None,
    trust_remote_code: bool = False,
) -> StoredModel:
    """Put a model in the store, a folder too. A hub id means the hub's current version from then on.

    `tag`, from `make_tag`, replaces the tag that it would get.
    """
    request = _Request.of(model_id, model_version, serialisation, mmproj, trust_remote_code)
    with _explained(request.model_id):
        source = request.locate()
        if isinstance(source, Entry):
            _refuse_to_overwrite(source, request)
        elif isinstance(source, HubReference) and _is_stored_adapter(source):
            request = attrs.evolve(request, wanted=Wanted(is_adapter=True))
        version = request.version_of(source, is_import=tag is None)
        return attrs.evolve(version, tag=_checked_tag(tag or version.tag)).store().open()


def make_tag(
    model_id: ModelId | None,
    *,
    model_version: str | None = None,
    serialisation: str | None = None,
    mmproj: str | None = None,
    trust_remote_code: bool = False,
    variant: str | None = None,
) -> str:
    """The tag that a model has or would get. No weights are downloaded.

    `variant` names a hook, whose result must not pass for the original. With a version, the hook's model may be
    one that neither the hub nor the disk has.
    """
    request = _Request.of(model_id, model_version, serialisation, mmproj, trust_remote_code)
    if pinned := pins.find(request.model_id):
        return pinned.tag
    with _explained(request.model_id):
        if variant is None:
            return request.version_of(request.locate()).tag
        source = parse_reference(request.model_id)
        identity = f"{source}\0{serialisation}" + (f"\0{mmproj}" if mmproj else "")
        name = tags.tag_name("custom", variant, Path(str(source)).name, identity=identity)
        if model_version:
            return f"{name}:{tags.checked_version(model_version)}"
        earlier = next((entry for entry in entries.find_all() if entry.tag.startswith(f"{name}:")), None)
        if earlier and isinstance(source, HubReference) and not _has_moved_on(source, request, since=earlier):
            return earlier.tag
        try:
            return f"{name}:{request.version_of(request.locate()).tag.partition(':')[2]}"
        except (ModelLoadError, NotFoundError):
            if not earlier:
                raise
            return earlier.tag


def import_with(hook: Callable[[str, str], Any], model_id: str, tag: str) -> StoredModel:
    """The entry under `tag`. If there is none, `hook(model_id, tag)` makes it, once among all processes.

    The hook returns a `StoredModel`, a `bentoml.Model` or a folder.
    """
    with _explained(model_id):
        if (entry := pins.find(model_id) or entries.find(_checked_tag(tag))) and entry.is_intact:
            return entry.open()
        with entries.locked(tag):
            if (entry := entries.find(tag)) and entry.is_intact:
                return entry.open()
            if entry and entry.is_last_link:  # The hook could not make these weights again.
                entry.check()
            entries.remove(tag)
            try:
                return _adopt(hook(model_id, tag), model_id, tag).open()
            except BaseException:
                entries.remove(tag)
                raise


def _adopt(result: Any, model_id: str, tag: str) -> Entry:
    root = layout.tag_path(layout.models_dir(), tag)
    if root.exists():
        entry = entries.find(tag)
        return entries.adopt(tag, root, entry.marker if entry else Marker(model_id=model_id))
    path = getattr(result, "path", result)
    if not isinstance(path, str | os.PathLike):
        raise ModelLoadError(f"import_model must return a store entry or a folder, not {type(result).__name__}.")
    folder = read_folder(Path(path), Wanted(with_code=True))
    return entries.publish(tag, folder.files, _marker_of(folder, model_id), folder.contents().reading)


def _marker_of(folder: Folder, model_id: str, mmproj: str = "") -> Marker:
    selection = folder.selection
    return Marker(model_id=model_id, main_file=selection.main_file, projector=selection.projector, mmproj=mmproj)


def _resolve(request: _Request, vet: Callable[[Path], None] | None = None, tag: str | None = None) -> StoredModel:
    if pinned := pins.find(request.model_id, is_adapter=request.wanted.is_adapter):
        return pinned.open()
    if tag and (entry := entries.find(tag)) and entry.is_intact and _has_code(entry, request):
        return entry.open()
    source = request.locate()
    if isinstance(source, Folder):
        model = _where_it_lies(source)
        inventory.note_source(model.tag, model.model_id)
        return model
    if tag and isinstance(source, HubReference):
        source = attrs.evolve(source, revision=tag.partition(":")[2])
    version = request.version_of(source)
    try:
        if vet and (preview := version.preview()):
            vet(preview)
        return version.store().open()
    except (ModelLoadError, NotFoundError, OSError) as error:
        older = find_stored(source, request.wanted_of(source)) if isinstance(source, HubReference) else None
        if older is None or not (follows_the_hub() or older.tag == version.tag):
            raise
        logger.warning("Using %s, since the hub's version could not be stored. %s", older.tag, error)
        return older.open()


def _where_it_lies(folder: Folder) -> StoredModel:
    contents = folder.contents()
    return StoredModel(
        tag=f"{folder.tag_name}:{contents.fingerprint}",
        model_id=folder.model_id,
        path=folder.path,
        size=0,
        contents=contents,
        projector=folder.projector,
        ollama_manifest=folder.manifest if isinstance(folder, OllamaFolder) else None,
    )


def _has_code(entry: Entry, request: _Request) -> bool:
    return entry.marker.with_code or not request.wanted.with_code or not entry.marker.revisions


def _is_stored_adapter(reference: HubReference) -> bool:
    return find_stored(reference, Wanted(is_adapter=True)) is not None and find_stored(reference, Wanted()) is None


def _has_moved_on(reference: HubReference, request: _Request, *, since: Entry) -> bool:
    """Whether the user has asked for the hub's current version since a hook made this entry."""
    original = find_stored(reference, request.wanted_of(reference))
    imported = original.marker.revisions.get(reference.revision or "main", 0) if original else 0
    return follows_the_hub() or imported > since.marker.created


def _refuse_to_overwrite(entry: Entry, request: _Request) -> None:
    if request.version is None or isinstance(source := parse_reference(entry.marker.model_id), HubReference):
        return
    if isinstance(source, Path) and not (Path(entry.marker.model_id).is_absolute() and source.exists()):
        return
    try:
        stored, folder = entry.open().contents, request.read(source)
    except NotFoundError:  # Ollama no longer has it.
        return
    if folder.projector and not entry.marker.projector:  # OpenLLM 1.0 stored none.
        logger.warning("%s stays without %s. For images, import it as another version.", entry.tag, folder.projector)
        folder = folder.with_mmproj(NO_PROJECTOR)
    # Its contents take in weights of the other format too, which an entry does not hold.
    selected = {name: digest for name, digest in folder.contents().digests.items() if name in folder.files}
    if stored is None or selected != stored.digests:
        raise ValidationError(
            f"{entry.tag} holds other files: choose another version, or run `openllm prune {entry.tag}`.",
            param="model_version",
        )


def _checked_tag(tag: str) -> str:
    if not tags.is_tag(tag):
        raise ValidationError(f"{tag!r} is not a tag of OpenLLM's: get one from make_tag().", param="tag")
    return tag


@contextlib.contextmanager
def _explained(model_id: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(
            f"Could not read or store {model_id} ({error}): check the disk's free space and permissions."
        ) from error
