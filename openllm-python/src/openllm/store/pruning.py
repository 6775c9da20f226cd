"""Free what OpenLLM keeps on disk."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence

import attrs

from openllm.store import bentos, entries, hub_cache, layout
from openllm.store.bentos import StoredBento
from openllm.store.inventory import list_models
from openllm.store.stored_model import StoredModel
from openllm_core.auto import AutoConfig
from openllm_core.exceptions import ValidationError

logger = logging.getLogger("openllm")


@attrs.frozen(kw_only=True)
class Pruning:
    """What a prune would delete, to be shown before it does."""

    models: Sequence[StoredModel]
    """All of them lose their derived files."""
    derived_only: bool = False
    kept: Mapping[str, Sequence[str]] = attrs.Factory(dict)
    """The tags of the models that stay, each with the Bentos that need it."""
    bento: StoredBento | None = None
    unfinished: Sequence[str] = ()
    """The tags of killed imports."""
    repo_ids: frozenset[str] | None = frozenset()
    """Whose downloads go. None is everyone's."""

    @property
    def doomed(self) -> list[StoredModel]:
        if self.derived_only:
            return [model for model in self.models if model.derived_size]
        return [model for model in self.models if model.tag not in self.kept]

    @property
    def has_leftovers(self) -> bool:
        """Whether something goes that `doomed` does not show."""
        of_kept = [model.derived_size for model in self.models if model.tag in self.kept]
        return bool(self.unfinished or hub_cache.unused_downloads(self.repo_ids) or any(of_kept))

    def carry_out(self) -> int:
        """Return the bytes freed."""
        num_bytes = sum(model.derived_size for model in self.models)
        for model in self.models:
            shutil.rmtree(model.derived_dir, ignore_errors=True)
        if self.derived_only:
            return num_bytes
        if self.repo_ids is None:
            shutil.rmtree(layout.digests_dir(), ignore_errors=True)
        if self.bento:
            num_bytes += layout.size_of(self.bento.root)
            entries.import_bentoml().delete(self.bento.tag)
        for model in self.doomed:
            if model.in_store:
                files = layout.files_under(layout.tag_path(layout.models_dir(), model.tag))
                num_bytes += sum(status.st_size for status in map(os.stat, files) if status.st_nlink == 1)
                entries.remove(model.tag)
        for tag in self.unfinished:
            entries.remove_unfinished(tag)
        for tag, users in self.kept.items():
            logger.warning("Keeping %s, which is needed by the Bento %s.", tag, " and the Bento ".join(users))
        return num_bytes + hub_cache.free_downloads(self.repo_ids)


def prune(model_id: str | os.PathLike[str] | None = None, *, derived_only: bool = False) -> int:
    """Delete what `list_models(model_id)` lists, or only its derived files, and return the bytes freed.

    A model that a Bento needs stays, unless `model_id` is that Bento's tag: then both go. Users' folders, other
    BentoML models and the hub client's cache stay too.
    """
    return plan_pruning(model_id, derived_only=derived_only).carry_out()


def plan_pruning(model_id: str | os.PathLike[str] | None = None, *, derived_only: bool = False) -> Pruning:
    models = list_models(model_id)
    if derived_only:
        return Pruning(models=models, derived_only=True)
    if model_id is None:
        return Pruning(models=models, kept=_needed(models), unfinished=entries.find_unfinished(), repo_ids=None)
    text = os.fspath(model_id)
    bento = bentos.find(text)
    if bento and not bento.is_ours:
        raise ValidationError(f"OpenLLM did not build {text}: delete it with `bentoml delete {text}`.")
    kept = _needed(models, but_by=bento)
    if kept and not bento and len(kept) == len(models):
        tag, (user, *_) = next(iter(kept.items()))
        raise ValidationError(f"The Bento {user} needs {tag}: delete it first, with `bentoml delete {user}`.")
    repo_ids = {AutoConfig.resolve_id(text).partition(":")[0], *(model.model_id for model in models)}
    return Pruning(models=models, kept=kept, bento=bento, repo_ids=frozenset(map(str.lower, repo_ids)))


def _needed(models: Sequence[StoredModel], but_by: StoredBento | None = None) -> dict[str, list[str]]:
    others = [bento for bento in bentos.find_all() if bento != but_by]
    users = {model.tag: [bento.tag for bento in others if bento.needs(model.tag)] for model in models if model.in_store}
    return {tag: names for tag, names in users.items() if names}
