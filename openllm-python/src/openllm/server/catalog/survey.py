"""Finds the models of the file and of the store, names them, and works out what each would take to load."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from openllm import store
from openllm.embedding import kind_of
from openllm.llm.encoders import ONLY_FOR_GENERATION
from openllm.llm.footprint import Footprint, estimate_footprint
from openllm.llm.images.sight import BLIND_BACKENDS
from openllm.llm.llm import LLM
from openllm.models.gguf.ollama import has_tower
from openllm.server.catalog.models_file import Declaration
from openllm.server.catalog.offers import OfferedModel, Offers, file_facts, name_key
from openllm.server.catalog.sizing import plan_share
from openllm.server.config import share_of
from openllm.server.process.channel import one_line
from openllm.server.process.loading import find_class
from openllm.settings import CatalogSettings
from openllm.store import StoredModel, entries, layout
from openllm.store.folders import is_gguf
from openllm.store.importing import find_on_disk
from openllm.store.references import gguf_quant, plain_name
from openllm.store.selection import gguf_stem
from openllm.store.versions import by_preference
from openllm.weights.gguf.file import GgufFile
from openllm.weights.quantized_config import checkpoint_method
from openllm_core.engine_config import EngineConfig
from openllm_core.json_files import read_json

logger = logging.getLogger("openllm.server")

_WHICH_FILES = ("model_version", "serialisation", "mmproj")


class Survey:
    """Its methods block, and one thread at a time calls them."""

    def __init__(
        self, declarations: Sequence[Declaration], shared: Mapping[str, Any], settings: CatalogSettings, budget: int
    ) -> None:
        """`shared` has the keywords for every model that they can apply to."""
        self._declarations = declarations
        self._shared = shared
        self._settings = settings
        self._budget = budget
        self._known: dict[object, OfferedModel] = {}

    def download(self) -> None:
        """Get what the file names. No request starts a download, so a model that fails here is missing until pulled."""
        for each in self._declarations:
            keywords = each.keywords
            trust = keywords.get("trust_remote_code", False)
            try:
                store.resolve(keywords["model_id"], trust_remote_code=trust, **_which_files(keywords))
                if draft := keywords.get("draft_model"):
                    store.resolve(draft, trust_remote_code=trust)
                for source in keywords.get("adapter_map", ()):
                    store.resolve_adapter(source)
            except Exception as error:
                logger.warning("%s is not available: %s", each.name, one_line(error))

    def offers(self) -> Offers:
        """A model whose files and names are as they were last time is the same object."""
        known, self._known = self._known, {}
        models = [self._declared(each, known) for each in self._declarations]
        if self._settings.stored_models:
            taken = {name_key(name) for model in models for name in (*model.names, *model.adapters)}
            models += [self._offer(each, stored, known, is_declared=False) for each, stored in _stored(taken)]
        return Offers(models)

    def _declared(self, each: Declaration, known: Mapping[object, OfferedModel]) -> OfferedModel:
        model_id = each.keywords["model_id"]
        try:
            stored = find_on_disk(model_id, **_which_files(each.keywords))
        except Exception as error:
            return OfferedModel(
                name=each.name,
                aliases=each.aliases,
                adapters=each.adapters,
                model_id=model_id,
                path=Path(model_id),
                problem=one_line(error),
            )
        return self._offer(each, stored, known, is_declared=True)

    def _offer(
        self, each: Declaration, stored: StoredModel, known: Mapping[object, OfferedModel], *, is_declared: bool
    ) -> OfferedModel:
        key = (each.name, each.aliases, stored.tag, stored.created)
        if key in known and not known[key].problem:
            self._known[key] = known[key]
            return known[key]
        model = OfferedModel(
            name=each.name,
            aliases=each.aliases if is_declared else (),
            unlisted_names=() if is_declared else each.aliases,
            adapters=each.adapters,
            is_declared=is_declared,
            model_id=stored.model_id,
            path=stored.path,
            keep_alive=self._settings.keep_alive if each.keep_alive is None else each.keep_alive,
            llm_class=each.llm_class,
        )
        try:
            model = attrs.evolve(model, **file_facts(stored))
            own = {**each.keywords, **_pinned(stored)}
            model = self._sized(attrs.evolve(model, kind=kind_of(stored.path)), own, stored.projector)
            model = attrs.evolve(model, takes_images=_may_see(model, stored))
        except Exception as error:  # Whatever is wrong with one model's files, the others are offered.
            logger.debug("%s cannot be read.", each.name, exc_info=error)
            model = attrs.evolve(model, problem=one_line(error))
        self._known[key] = model
        return model

    def _sized(self, model: OfferedModel, own: Mapping[str, Any], projector: Path | None) -> OfferedModel:
        keywords = {**self._shared_for(model), **own}
        engine = EngineConfig(**share_of(EngineConfig, keywords))
        if find_class(model.llm_class).load_model is not LLM.load_model:
            engine = engine.updated(runner="paged")
        is_trusted = keywords.get("trust_remote_code", False)
        footprint = estimate_footprint(
            model.path, engine, backend=keywords.get("backend"), trust_remote_code=is_trusted, projector=projector
        )
        if "max_model_len" not in own and footprint.context_length < keywords.get("max_model_len", 0):
            del keywords["max_model_len"]
        if "disk_cache_size" not in own and not (footprint.is_fused and model.kind == "generates"):
            keywords.pop("disk_cache_size", None)
        share = plan_share(footprint, engine, self._budget, _extra_bytes(keywords, engine))
        if share.cache_bytes and keywords.get("backend") != "ctranslate":
            keywords["kv_cache_size"] = share.cache_bytes
        return attrs.evolve(
            model,
            keywords=keywords,
            is_fused=footprint.is_fused,
            memory=share.memory,
            context_length=share.context_length,
        )

    def _shared_for(self, model: OfferedModel) -> dict[str, Any]:
        if model.kind != "generates":
            unfit = ONLY_FOR_GENERATION | {"kv_cache_size", "quantize", "runner"}
        elif is_gguf(model.path):
            unfit = frozenset({"dtype", "quantize"})
        else:
            unfit = frozenset({"quantize"} if checkpoint_method(model.path) else ())
        return {name: value for name, value in self._shared.items() if name not in unfit}


def _may_see(model: OfferedModel, stored: StoredModel) -> bool:
    """`Traits.sees` would load a tokenizer for each model of the store."""
    if model.kind != "generates" or model.keywords.get("backend") in BLIND_BACKENDS:
        return False
    if is_gguf(stored.path):
        return stored.projector is not None or has_tower(GgufFile(stored.path))
    has_processor = any(
        (stored.path / name).is_file() for name in ("preprocessor_config.json", "processor_config.json")
    )
    return has_processor and "vision_config" in read_json(stored.path / "config.json")


def _which_files(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {name: keywords.get(name) for name in _WHICH_FILES}


def _extra_bytes(keywords: Mapping[str, Any], engine: EngineConfig) -> int:
    """Of a draft model, and of adapters, which may be widened to twice their size."""
    adapters = [find_on_disk(source, is_adapter=True).path for source in keywords.get("adapter_map", ())]
    drafts: list[Footprint] = []
    if draft := keywords.get("draft_model"):
        drafts.append(estimate_footprint(find_on_disk(draft).path, engine))
    adapter_bytes = sum(layout.size_of(file) for folder in adapters for file in folder.glob("adapter_model.*"))
    return 2 * adapter_bytes + sum(each.weights + each.working for each in drafts)


def _pinned(stored: StoredModel) -> dict[str, Any]:
    """The keywords that mean this very entry, and that ask the hub nothing. The id stays, as its family goes by it."""
    if not stored.in_store:
        return {}
    if stored.format == "custom":
        return {"model_id": stored.tag}
    keywords = {"model_id": stored.model_id, "model_version": stored.tag.partition(":")[2]}
    if not _is_from_hub(stored):
        return keywords
    if stored.format == "gguf":
        named = {"mmproj": entry.marker.mmproj} if (entry := entries.find(stored.tag)) and entry.marker.mmproj else {}
        return keywords | named | {"model_id": f"{stored.model_id}:{stored.path.name}"}
    return keywords | {"serialisation": stored.format}


def _is_from_hub(stored: StoredModel) -> bool:
    return stored.ollama_manifest is None and not Path(stored.model_id).is_absolute()


def _stored(taken: set[str]) -> Iterator[tuple[Declaration, StoredModel]]:
    """Each is listed by the first of its names that is free, and also answers to the other free ones."""
    for entry in by_preference(entries.find_all()):
        if entry.format != "adapter":
            names = [name for name in _names_of(entry.model) if name_key(name) not in taken]
            taken.update(map(name_key, names))
            if names:
                yield Declaration(name=names[0], aliases=tuple(names[1:]), keywords={}), entry.model


def _names_of(stored: StoredModel) -> list[str]:
    version = stored.tag.partition(":")[2]
    short_version = version[:7] if re.fullmatch("[0-9a-f]{16,}", version) else version
    if stored.ollama_manifest:
        name = plain_name(stored.model_id.removeprefix("ollama:"))
    elif not _is_from_hub(stored):
        name = gguf_stem(Path(stored.model_id).name)
    elif stored.format == "gguf":
        name = f"{stored.model_id}:{gguf_quant(stored.path.name)}"
    else:
        name = stored.model_id
    entry = entries.find(stored.tag)
    revisions = [f"{stored.model_id}:{each}" for each in (entry.marker.revisions if entry else ())]
    files = [f"{stored.model_id}:{stored.path.name}"] if stored.format == "gguf" and _is_from_hub(stored) else []
    # The source comes late, or an older version would be listed by a path.
    return list(dict.fromkeys([name, f"{name}:{short_version}", stored.tag, stored.model_id, *revisions, *files]))
