"""What goes into a Bento: the settings, checked, and the models that they name, stored."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from openllm import store
from openllm.bundle.manifest import TEMPLATE_FILE, Manifest
from openllm.llm.llm import LLM
from openllm.llm.ollama import require_template
from openllm.llm.settings import LLMSettings
from openllm.server.process.loading import find_class
from openllm.settings import NOT_IN_A_BENTO, ModelSettings, ServerSettings
from openllm.store.importing import import_adapter
from openllm.text.templates.given import read_given_templates
from openllm_core.auto import CONFIG_MAPPING, AutoConfig
from openllm_core.configuration import CONFIG_VARIABLE
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import MissingDependencyError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.json_files import read_text
from openllm_core.suggestions import did_you_mean

_GROUPS = (ModelSettings, EngineConfig, ServerSettings, GenerationConfig)
_SIDE_MODELS = ("draft_model", "embedding_model", "rerank_model")


@attrs.frozen
class BuildPlan:
    settings: Mapping[str, Any]
    llm_class: type[LLM]
    setup: LLMSettings
    template: str | None

    @classmethod
    def read(cls, keywords: Mapping[str, Any]) -> Self:
        """Refuse all that can be refused before a download."""
        settings = _read_settings(keywords)
        llm_class = find_class(settings.get("llm_class"))
        read_setup = functools.partial(
            LLMSettings.read,
            llm_config=None,
            config_class=llm_class.config_class,
            import_kwargs=llm_class.import_kwargs,
            has_own_loader=llm_class.load_model is not LLM.load_model,
        )
        if "model_id" not in settings and llm_class.config_class is None:
            raise ValidationError("Name the model to build, as in `openllm build smollm`.", param="model_id")
        settings["model_id"] = read_setup(_for_llm(settings)).model_id
        settings |= {name: _lasting_id(settings[name]) for name in ("model_id", *_SIDE_MODELS) if name in settings}
        template = None
        if file := settings.get("chat_template"):
            read_given_templates(file)
            template = read_text(Path(file).expanduser())  # Whole, since JSON may hold several.
        plan = cls(settings, llm_class, read_setup(_for_llm(settings)), template)
        plan._check_backend()
        return plan

    def store_models(self) -> tuple[Manifest, store.StoredModel]:
        """Download or copy all that the settings name. The second result is the model itself."""
        model, main = self.setup.model, self._store_main_model()
        self._check_backend(main.path)
        if not self.template:
            require_template(main)
        tags = {self.setup.model_id: main.tag}
        for model_id in filter(None, map(self.settings.get, _SIDE_MODELS)):
            if model_id not in tags:
                tags[model_id] = _stored(model_id, trust_remote_code=model.trust_remote_code).tag
        settings = {**self.settings, "backend": self.setup.backend_name(main.path)}
        if self.template:
            settings["chat_template"] = TEMPLATE_FILE
        adapters = {source: import_adapter(source).tag for source in model.adapter_map}
        name, config = AutoConfig.from_id(self.setup.model_id).service_name, self._config_variables()
        return Manifest(service_name=name, settings=settings, config=config, models=tags, adapters=adapters), main

    def _store_main_model(self) -> store.StoredModel:
        with self.llm_class(**_for_llm(self.settings)) as llm:  # As a worker will make it. No weights load.
            if self.llm_class.import_model is not LLM.import_model:
                return llm.ensure_pretrained_exists()
        wanted = {name: getattr(self.setup.model, name) for name in ("model_version", "serialisation", "mmproj")}
        wanted["trust_remote_code"] = self.setup.model.trust_remote_code
        return _stored(self.setup.model_id, vet=self._check_backend, **wanted)

    def _check_backend(self, path: Path | None = None) -> None:
        with contextlib.suppress(MissingDependencyError):  # The Bento installs the backend. This machine need not.
            self.setup.check_backend(path)

    def _config_variables(self) -> dict[str, Any]:
        fields = self.setup.config.own_fields
        own = {name: value for name, field in fields.items() if (value := field.read_environment()) is not None}
        values = (CONFIG_VARIABLE.read_environment() or {}) | own
        return {name: value for name, value in values.items() if name not in fields or not fields[name].secret}


def _stored(model_id: str, vet: Callable[[Path], None] | None = None, **wanted: Any) -> store.StoredModel:
    """The version that `start` would serve, as an entry."""
    found = store.resolve(model_id, vet=vet, **wanted)
    return found if found.in_store else store.import_model(model_id, **wanted)


def _read_settings(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """What the keywords and the variables set, so that the Bento serves as `start` would have here."""
    known = frozenset().union(*(group.keywords() for group in _GROUPS))
    for name in keywords:
        if name not in known:
            raise ValidationError(f"{name!r} is not a setting of a Bento.{did_you_mean(name, known)}", param=name)
        if name in NOT_IN_A_BENTO and keywords[name] is not None:
            cure = "set OPENLLM_API_KEY" if name == "api_key" else "give it"
            raise ValidationError(f"A Bento does not hold {name}: {cure} where the Bento is served.", param=name)
    settings: dict[str, Any] = {}
    for group in _GROUPS:
        given = group.checked({name: keywords[name] for name in group.keywords() & keywords.keys()})
        given |= group.read_environment(skip=NOT_IN_A_BENTO.union(given))
        group(**given)  # Refuses a contradiction.
        settings |= given
    return dict(sorted(settings.items()))


def _for_llm(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in ServerSettings.keywords()}


def _lasting_id(model_id: str) -> str:
    """An id that means the same in any folder and in any release, which a family's name does not."""
    model_id = AutoConfig.resolve_id(model_id)
    return f"./{model_id}" if model_id in CONFIG_MAPPING else model_id
