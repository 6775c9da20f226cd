"""What can be learnt of a model's files without downloading its weights."""

import contextlib
import io
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from openllm.settings import ModelSettings
from openllm.store import hub_cache
from openllm.store.entries import Entry
from openllm.store.folders import Folder
from openllm.store.importing import locate
from openllm.store.ollama import OllamaFolder
from openllm.store.selection import Wanted, gguf_stem, is_weights
from openllm.store.stored_model import StoredModel
from openllm.store.versions import Version
from openllm_core.exceptions import ModelLoadError


@attrs.frozen
class Preview:
    model: StoredModel
    """Of one on the hub, the path is a folder with only its configs, or the name of its GGUF file there."""
    weight_bytes: int
    """Of its files of weights, without an `mmproj`."""
    download_bytes: int = 0
    opener: Callable[[Path], io.BufferedReader] | None = None
    """Reads a GGUF file on the hub."""
    other_files: Mapping[str, int] = {}
    """The bytes of the other GGUF models in its repository, by their stems."""
    projector_bytes: int = 0
    """Of the `mmproj` of one on the hub."""


def preview(model_id: str, settings: ModelSettings, *, with_others: bool = False) -> Preview:
    found = locate(
        model_id,
        model_version=settings.model_version,
        serialisation=settings.serialisation,
        mmproj=settings.mmproj,
        trust_remote_code=settings.trust_remote_code,
    )
    if isinstance(found, Entry):
        main_file = found.marker.main_file  # Ollama's has no suffix.
        sizes = {name: size for name, size in found.marker.sizes.items() if is_weights(name) or name == main_file}
        return Preview(found.model, sum(sizes.values()) - sizes.get(found.marker.projector, 0))
    if isinstance(found, Folder):
        manifest = found.manifest if isinstance(found, OllamaFolder) else None
        model = StoredModel(
            tag="",
            model_id=found.model_id,
            path=found.path,
            size=0,
            projector=found.projector,
            ollama_manifest=manifest,
        )
        return Preview(model, sum(found.files[name].stat().st_size for name in found.selection.weights))
    return _of_version(found, with_others)


def _of_version(version: Version, with_others: bool) -> Preview:
    repo_id, sha, main_file = version.marker.model_id, version.tag.partition(":")[2], version.marker.main_file
    snapshot, weights = hub_cache.repo_dir(repo_id) / "snapshots" / sha, sorted(filter(is_weights, version.names))
    projector = version.marker.projector
    model = StoredModel(tag=version.tag, model_id=repo_id, path=snapshot / main_file, size=0)
    sizes = {name: (snapshot / name).stat().st_size for name in weights if (snapshot / name).is_file()}
    if version.fetch_config is None:  # The hub is out of reach, and another program has downloaded it.
        return Preview(model, sum(sizes.values()) - sizes.get(projector, 0))
    from openllm.store.hub import Repository

    repository = Repository(repo_id, sha)
    missing = repository.sizes([name for name in weights if name not in sizes])
    sizes |= missing
    found = Preview(model, sum(sizes.values()) - sizes.get(projector, 0), sum(missing.values()))
    found = attrs.evolve(found, projector_bytes=sizes.get(projector, 0))
    if not main_file:
        for name in version.names:
            if name.endswith(("config.json", "modules.json", ".py")):
                repository.fetch(name)
        return found
    if missing.keys() - {projector}:
        found = attrs.evolve(found, model=attrs.evolve(model, path=Path(main_file)), opener=repository.open)
    if not with_others:
        return found
    listing, others = repository.listing(), {}
    for stem in listing.gguf_models().keys() - {gguf_stem(main_file)}:
        with contextlib.suppress(ModelLoadError):  # It lacks a part.
            others[stem] = listing.select(Wanted(quant=stem)).weights
    sizes = repository.sizes([name for parts in others.values() for name in parts])
    return attrs.evolve(found, other_files={stem: sum(sizes[name] for name in parts) for stem, parts in others.items()})
