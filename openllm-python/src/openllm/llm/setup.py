"""The keywords of `LLM`, shared out among the settings that they belong to."""

from collections.abc import Mapping
from typing import Any, Self

import attrs

from openllm.settings import ModelSettings
from openllm_core.auto import AutoConfig
from openllm_core.configuration import LLMConfig
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.suggestions import did_you_mean

_FOR_TOKENIZER = "_tokenizer_"


@attrs.frozen
class Setup:
    model_id: str
    model: ModelSettings
    engine: EngineConfig
    config: LLMConfig
    """Without the checkpoint's defaults."""
    loader_kwargs: Mapping[str, Any]
    tokenizer_kwargs: Mapping[str, Any]

    @classmethod
    def read(
        cls,
        keywords: Mapping[str, Any],
        llm_config: LLMConfig | None,
        config_class: type[LLMConfig] | None,
        import_kwargs: Mapping[str, Any],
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
        return cls(model_id, model, engine, config, loader, tokenizer)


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
