"""The models that requests may name, and which of them a name means."""

import hashlib
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from openllm.embedding import Kind
from openllm.llm.llm import LLM
from openllm.store import StoredModel, layout
from openllm.store.references import plain_name
from openllm_core.exceptions import NotFoundError, UnsupportedError, ValidationError
from openllm_core.suggestions import did_you_mean

_MOST_NAMES_SHOWN = 12
_VERBS: Mapping[Kind, str] = {"generates": "generate", "embeds": "embed", "reranks": "rerank"}


@attrs.frozen(kw_only=True, eq=False)
class OfferedModel:
    """One version of a model with its settings, loaded or not."""

    name: str
    aliases: tuple[str, ...] = ()
    unlisted_names: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()
    kind: Kind = "generates"
    takes_images: bool = False
    """As its files suggest. Only a load makes sure."""
    is_declared: bool = True
    """Whether the operator named it, and it does not merely lie in the store."""
    model_id: str
    tag: str = ""
    path: Path
    size: int = 0
    created: datetime = attrs.Factory(lambda: datetime.now(UTC))
    context_length: int = 0
    memory: int = 0
    """Its share of the budget."""
    keep_alive: float = -1
    llm_class: str | None = None
    keywords: Mapping[str, Any] = attrs.Factory(dict)
    """Those of its `LLM`."""
    is_fused: bool = False
    problem: str | None = None
    """Why it cannot be loaded, if that is known without trying."""
    side_models: Mapping[Kind, str | None] = attrs.Factory(dict)
    """Under `start`, the ids of the models that embed and rerank in its name."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases, *self.unlisted_names)

    @property
    def listed_names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases, *self.adapters)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.tag.encode()).hexdigest()


class Choice(NamedTuple):
    model: OfferedModel
    adapter: str | None
    name: str
    """For the reply."""


def name_key(name: str) -> str:
    return plain_name(name).lower()


def file_facts(stored: StoredModel) -> dict[str, Any]:
    """The fields of an `OfferedModel` that its files decide."""
    facts: dict[str, Any] = {"tag": stored.tag, "path": stored.path}
    if stored.in_store:
        return facts | {"size": stored.size, "created": stored.created}
    # Not the whole folder, which may hold a training run's checkpoints and data.
    files = [stored.path / name for name in stored.contents.digests] if stored.contents and stored.path.is_dir() else []
    size = sum(map(layout.size_of, files or [stored.path]))
    return facts | {"size": size, "created": datetime.fromtimestamp(stored.path.stat().st_mtime, UTC)}


def offer_of(llm: LLM, served_names: Iterable[str]) -> OfferedModel:
    """The one model of `start`."""
    name, *aliases = dict.fromkeys([*served_names, llm.model_id])
    is_reranker = llm.rerank_model_id == llm.model_id
    return OfferedModel(
        name=name,
        aliases=tuple(aliases),
        unlisted_names=(llm.llm_type,),
        adapters=tuple(llm.adapters),
        kind="generates" if llm.supports_generation else "reranks" if is_reranker else "embeds",
        context_length=llm.context_length,
        side_models={"embeds": llm.embedding_model_id, "reranks": llm.rerank_model_id},
        model_id=llm.model_id,
        **file_facts(llm.ensure_pretrained_exists()),
    )


class Offers:
    """Of two models with one name, the earlier has it."""

    def __init__(self, models: Iterable[OfferedModel]) -> None:
        self.models = tuple(models)
        self._exact: dict[str, tuple[OfferedModel, str | None]] = {}
        self._loose: dict[str, tuple[OfferedModel, str | None]] = {}
        for model in self.models:
            for name, adapter in (*((each, each) for each in model.adapters), *((each, None) for each in model.names)):
                self._exact.setdefault(name, (model, adapter))
                self._loose.setdefault(name_key(name), (model, adapter))

    def choose(self, name: str | None, kind: Kind | None) -> Choice:
        """`kind` is what the request needs, if it matters."""
        if kind and self.models and kind in self.models[0].side_models:
            return _side_choice(self.models[0], name, self.models[0].side_models[kind])
        if not name:
            model, adapter = self._default(kind), None
        elif found := self._exact.get(name) or self._loose.get(name_key(name)):
            model, adapter = found
        else:
            raise _not_served(name, self._listed(kind) or self._listed(None))
        if kind and kind != model.kind and not model.problem:
            others = self._listed(kind)
            cure = f"ask for {_either(others)}" if others else f"this server has no model that {kind}"
            message = f"{model.name} {model.kind} text, and cannot {_VERBS[kind]} it: {cure}."
            raise UnsupportedError(message, param="model")
        return Choice(model, adapter, name or model.name)

    def _default(self, kind: Kind | None) -> OfferedModel:
        """Never a guess among several, such as the last one used: a reply would then depend on other callers."""
        if not self.models:
            raise NotFoundError("This server offers no model yet: get one with `openllm pull`.")
        fitting = [model for model in self.models if model.kind == (kind or "generates")]
        if not fitting:
            return self.models[0]
        names = _either([model.name for model in fitting])
        for earlier in self.models[: self.models.index(fitting[0])]:
            if earlier.is_declared and earlier.problem:  # Its kind is not known.
                message = f"{earlier.name} cannot be loaded, and may be the default model: set model to {names}."
                raise ValidationError(message, param="model")
        if len(fitting) > 1 and not fitting[0].is_declared:
            raise ValidationError(f"This server has several models: set model to {names}.", param="model")
        return fitting[0]

    def _listed(self, kind: Kind | None) -> list[str]:
        models = [model for model in self.models if kind in (None, model.kind)]
        return [name for model in models for name in model.listed_names]


def _side_choice(model: OfferedModel, name: str | None, side_id: str | None) -> Choice:
    """The main model's names lead to its embedder and its reranker too."""
    if side_id is None:
        return Choice(model, None, model.name)
    if name and name_key(name) not in map(name_key, (side_id, side_id.replace("/", "--"), *model.names)):
        raise _not_served(name, [side_id])
    return Choice(model, None, (name or model.name) if side_id == model.model_id else side_id)


def _not_served(name: str, offered: list[str]) -> NotFoundError:
    cure = f"ask for {_either(offered)}" if offered else "get it with `openllm pull`"
    hint = did_you_mean(name[:200], offered) if len(offered) > _MOST_NAMES_SHOWN else ""
    return NotFoundError(f"The model {name[:200]!r} is not served here: {cure}.{hint}")


def _either(names: list[str]) -> str:
    rest = ["another that /v1/models lists"] if len(names) > _MOST_NAMES_SHOWN else []
    return " or ".join([*names[:_MOST_NAMES_SHOWN], *rest])
