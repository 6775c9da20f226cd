"""The keywords of `LLM`, shared out among the groups that they belong to, and the backend that they choose."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import attrs

from openllm import store
from openllm.backends import default_backend, require_backend
from openllm.backends.gguf_choice import gguf_backend, why_not_on_pt
from openllm.backends.gpu_support import usable_machine
from openllm.backends.preflight import preflight
from openllm.machine.devices import detect_machine
from openllm.settings import ModelSettings
from openllm.store.folders import is_gguf
from openllm_core.auto import AutoConfig
from openllm_core.configuration import LLMConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import MissingDependencyError, UnsupportedError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.suggestions import did_you_mean

_FOR_TOKENIZER = "_tokenizer_"


@attrs.frozen
class LLMSettings:
    model_id: str
    model: ModelSettings
    engine: EngineConfig
    config: LLMConfig
    """Without the checkpoint's defaults."""
    loader_kwargs: Mapping[str, Any]
    tokenizer_kwargs: Mapping[str, Any]
    has_own_loader: bool
    """Whether a subclass overrides `load_model`."""

    @classmethod
    def read(
        cls,
        keywords: Mapping[str, Any],
        llm_config: LLMConfig | None,
        config_class: type[LLMConfig] | None,
        import_kwargs: Mapping[str, Any],
        has_own_loader: bool,
    ) -> Self:
        rest = dict(keywords)
        model = ModelSettings.from_env(**_take(rest, ModelSettings.keywords()))
        engine = EngineConfig.from_env(**_take(rest, EngineConfig.keywords()))
        loader = {**import_kwargs, **_take(rest, {"device_map", *filter(_is_for_tokenizer, rest)})}
        tokenizer = _take(loader, set(filter(_is_for_tokenizer, loader)))

        if llm_config is not None and not isinstance(llm_config, LLMConfig):
            message = "llm_config must be an LLMConfig: call AutoConfig.for_model(name), or pass keywords."
            raise ValidationError(message, param="llm_config")
        config = llm_config or (config_class() if config_class else AutoConfig.from_id(model.model_id))
        model_id = AutoConfig.resolve_id(model.model_id) if model.model_id else config.family.default_id
        _refuse_unknown(rest, config)
        config = config.updated(**rest)
        if type(config) is not config_class:  # A subclass that names its family means it, whatever the checkpoint.
            config = config.for_model_id(model_id)
        tokenizer = {name.removeprefix(_FOR_TOKENIZER): value for name, value in tokenizer.items()}
        return cls(model_id, model, engine, config, loader, tokenizer, has_own_loader)

    def backend_name(self, path: Path | None) -> str:
        """`path` is the model's, if that is known yet."""
        if self.model.backend:
            return self.model.backend
        if is_gguf(path) if path else store.names_gguf(self.model_id):
            return gguf_backend(path or store.local_gguf(self.model_id), self.engine, self._other_options())
        name = default_backend(path, "pt" if self.has_own_loader else self.config.default_implementation())
        return "pt" if name == "vllm" and not self._suits_vllm(path) else name

    def check_backend(self, path: Path | None = None) -> None:
        """Refuse what the backend cannot do, before any weights are downloaded."""
        self._preflight(self.backend_name(path), path)

    def _suits_vllm(self, path: Path | None) -> bool:
        """Keywords for a loader are meant for transformers', unless vllm was asked for by name."""
        try:
            self._preflight("vllm", path)
        except UnsupportedError:
            return False
        if self.loader_kwargs or self.engine.device == ("cpu",) or self.engine.quantize == "int4":
            return False
        machine = detect_machine()
        return not machine.gpus or bool(usable_machine("vllm", machine, ()).gpus)

    def _preflight(self, name: str, path: Path | None) -> None:
        preflight(name, self.engine, path, self._other_options(), trust_remote_code=self.model.trust_remote_code)
        try:
            require_backend(name)  # Last: nobody should compile a package only to hear that it will not do.
        except MissingDependencyError as error:
            file = None if self.model.backend or name != "ggml" else path or store.local_gguf(self.model_id)
            if file and (reason := why_not_on_pt(file)):
                raise MissingDependencyError(f"{self.model_id} needs llama.cpp, since {reason}. {error}") from None
            raise

    def _other_options(self) -> list[str]:
        others = {
            "draft_model": self.model.draft_model,
            "adapter_map": self.model.adapter_map,
            "load_model": self.has_own_loader,
            "device_map" if "device_map" in self.loader_kwargs else "import_kwargs": self.loader_kwargs,
        }
        return [option for option, value in others.items() if value]


def _is_for_tokenizer(name: str) -> bool:
    return name.startswith(_FOR_TOKENIZER)


def _take(keywords: dict[str, Any], names: set[str] | frozenset[str]) -> dict[str, Any]:
    taken = {name: keywords.pop(name) for name in names & keywords.keys()}
    return {name: value for name, value in taken.items() if value is not None}


def _refuse_unknown(keywords: Mapping[str, Any], config: LLMConfig) -> None:
    known = {*GenerationConfig.keywords(), *config.own_fields, "generation_config"}
    for name in keywords:
        if name not in known:
            hint = did_you_mean(name, known | ModelSettings.keywords() | EngineConfig.keywords() | {"device_map"})
            raise ValidationError(f"LLM takes no keyword {name!r}.{hint}", param=name)
