"""A model family's defaults, with the checkpoint's below them and the user's above."""

import copy
import importlib.util
import inspect
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from openllm_core import exports, fields
from openllm_core.checkpoint_defaults import checked_defaults, read_checkpoint_defaults
from openllm_core.exceptions import ForbiddenAttributeError, ValidationError
from openllm_core.family import Family
from openllm_core.fine_tune import FineTuneConfig
from openllm_core.generation import GenerationConfig
from openllm_core.imports import import_optional
from openllm_core.resources import local_resource
from openllm_core.settings import fields_of

CONFIG_VARIABLE = fields.Field(
    name="config",
    type=dict[str, Any],
    description="Generation settings and a family's own fields, as one JSON object.",
    variables=("OPENLLM_CONFIG",),
    expects="a JSON object",
)
_NESTED = fields.Field(name="generation_config", type=dict[str, Any], expects="a mapping of generation settings")
_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


class LLMConfig:
    """The base of every family. An instance is immutable; it reads the environment when it is made.

    A subclass sets `__config__` (see `Family`). It may add an inner `class GenerationConfig` of defaults,
    `template`, `system_message`, and fields of its own made with `LLMConfig.Field`.
    """

    __config__: ClassVar[Mapping[str, Any]]
    family: ClassVar[Family]
    model_name: ClassVar[str]
    start_name: ClassVar[str]
    """The name on the command line. It follows the class's name, unless the class sets it."""
    own_fields: ClassVar[Mapping[str, fields.Field]] = {}
    _family_defaults: ClassVar[Mapping[str, Any]] = {}

    template: ClassVar[str | None] = None
    """The prompt format of models that have no chat template, with `{instruction}` and `{system_message}`."""
    system_message: ClassVar[str | None] = None

    generation_config: GenerationConfig
    """The outcome of all layers."""
    _user_values: dict[str, Any]
    _checkpoint_defaults: dict[str, Any]

    @staticmethod
    def Field(default: Any = None, *, description: str = "", **options: Any) -> Any:
        """Declare a field of the family's own. The options are those of `openllm_core.fields.Field`."""
        return fields.Field(default=default, description=description, **options)

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "__config__"):
            raise ValidationError(f"{cls.__name__} needs a __config__ with default_id, model_ids and architecture.")
        if "__config__" in vars(cls):  # otherwise it is a variant of its parent's family, under the same name
            cls.family = Family(**(cls.family.changed_values() if hasattr(cls, "family") else {}) | {**cls.__config__})
            words = _WORD_START.split(cls.__name__.removesuffix("Config"))
            cls.model_name = ("_" if cls.family.name_type == "dasherize" else "").join(words).lower().replace("-", "_")
            cls.start_name = vars(cls).get("start_name") or cls.model_name.replace("_", "-")
        declared = vars(vars(cls).get("GenerationConfig", object))
        defaults = {name: value for name, value in declared.items() if not name.startswith("_")}
        cls._family_defaults = {**cls._family_defaults, **GenerationConfig.checked(defaults)}
        cls.own_fields = {**cls.own_fields, **_declared_fields(cls)}

    def __init__(self, /, **values: Any) -> None:
        if type(self) is LLMConfig:
            raise ValidationError("LLMConfig is only a base: subclass it, or call AutoConfig.for_model(name).")
        given = self._checked(values)
        self._settle(self._read_environment(skip=frozenset(given)) | given, checkpoint_defaults={})

    @classmethod
    def model_construct_env(cls, /, **overrides: Any) -> Self:
        """The family's defaults, under the environment, under `overrides`. None means unset."""
        return cls(**overrides)

    @classmethod
    def model_construct_json(cls, text: str | bytes) -> Self:
        """The reverse of `model_dump_json`."""
        return cls(**CONFIG_VARIABLE.convert(text.decode("utf-8-sig") if isinstance(text, bytes) else text))

    @classmethod
    def model_derivate(cls, name: str | None = None, /, **settings: Any) -> type[Self]:
        """A new family like this one. `settings` are keys of `__config__`, or generation defaults."""
        defaults = {key: settings.pop(key) for key in GenerationConfig.keywords() & settings.keys()}
        namespace = {"__config__": settings, "GenerationConfig": type("GenerationConfig", (), defaults)}
        return type(name or cls.__name__, (cls,), namespace)

    def updated(self, /, **overrides: Any) -> Self:
        """A copy with `overrides` above all other layers. They may be flat or under `generation_config`."""
        return copy.copy(self)._settle(self._user_values | self._checked(overrides), self._checkpoint_defaults)

    def with_checkpoint(self, path: Path, defaults: Mapping[str, Any] | None = None) -> Self:
        """A copy with that checkpoint's `generation_config.json`, or its `defaults`, below all other layers."""
        values = read_checkpoint_defaults(path) if defaults is None else checked_defaults(defaults, path)
        return copy.copy(self)._settle(self._user_values, values)

    def for_model_id(self, model_id: str) -> Self:
        """This config, but without the family's template and generation defaults if it does not list that model."""
        if self.family.lists(model_id) or not (self._family_defaults or self.template or self.system_message):
            return self
        bare: dict[str, Any] = {"template": None, "system_message": None, "_family_defaults": {}}
        config: Self = object.__new__(type(type(self).__name__, (type(self),), bare))
        return config._settle(self._user_values, self._checkpoint_defaults)

    def format_prompt(self, instruction: str, *, system_message: str | None = None) -> str:
        """The instruction inside the family's template, or as it is where there is none."""
        if self.template is None:
            return instruction
        return self.template.format(instruction=instruction, system_message=system_message or self.system_message or "")

    def __getitem__(self, key: str) -> Any:
        names = {"model_name": self.model_name, "start_name": self.start_name}
        facts = self.family.model_dump() | names | {"service_name": self.service_name}
        values = facts | {"generation_config": self.generation_config} | self.model_dump(flatten=True)
        aliases = {alias: field.name for field in fields_of(GenerationConfig).values() for alias in field.aliases}
        return values[aliases.get(key, key)]

    def __contains__(self, key: str) -> bool:
        try:
            self[key]
        except KeyError:
            return False
        return True

    def __setattr__(self, name: str, value: object) -> None:
        raise ForbiddenAttributeError(f"A config cannot be changed: call config.updated({name}=...) for a copy.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LLMConfig) and (other.family, other.model_dump()) == (self.family, self.model_dump())

    def __repr__(self) -> str:
        values = self._own_values() | self.generation_config.changed_values()
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    @property
    def service_name(self) -> str:
        return self.family.service_name or f"llm-{self.start_name}-service"

    def model_dump(self, flatten: bool = False) -> dict[str, Any]:
        """The family's own fields, and the generation settings beside them or under `generation_config`."""
        generation = self.generation_config.model_dump()
        return self._own_values() | (generation if flatten else {"generation_config": generation})

    def model_dump_json(self, flatten: bool = False) -> str:
        return json.dumps(self.model_dump(flatten))

    def to_generation_config(self) -> Any:
        """The generation settings as a `transformers.GenerationConfig`."""
        arguments = exports.transformers_arguments(self.generation_config)
        return import_optional("transformers").GenerationConfig(**arguments)

    def to_sampling_config(self) -> Any:
        """The generation settings as a `vllm.SamplingParams`."""
        arguments = exports.vllm_arguments(self.generation_config)
        return import_optional("vllm").SamplingParams(**arguments)

    def peft_task_type(self) -> str:
        return "SEQ_2_SEQ_LM" if self.family.model_type == "seq2seq_lm" else "CAUSAL_LM"

    def default_implementation(self, resource: str | None = None) -> str:
        """The backend for a resource, by default this machine's: the family's choice, else vLLM on a GPU, else pt."""
        resource = resource or local_resource()
        has_vllm = resource.endswith("/gpu") and importlib.util.find_spec("vllm") is not None
        return self.family.default_implementation.get(resource, "vllm" if has_vllm else "pt")

    def make_fine_tune_config(self, adapter_type: str = "lora", **peft_kwargs: Any) -> FineTuneConfig:
        """The family's strategy for that type of adapter, with `peft_kwargs` above it."""
        strategies = {strategy["adapter_type"]: strategy for strategy in self.family.fine_tune_strategies}
        values = {"task_type": self.peft_task_type(), **strategies.get(adapter_type, {}), **peft_kwargs}
        values.pop("adapter_type", None)
        own = {name: values.pop(name, None) for name in ("task_type", "inference_mode")}
        return FineTuneConfig(adapter_type=adapter_type, adapter_config=values, **own)

    def _own_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.own_fields}

    def _settle(self, user_values: dict[str, Any], checkpoint_defaults: dict[str, Any]) -> Self:
        values = checkpoint_defaults | {**self._family_defaults} | user_values
        own = {name: values.pop(name, copy.copy(field.default)) for name, field in self.own_fields.items()}
        vars(self).update(own, _user_values=user_values, _checkpoint_defaults=checkpoint_defaults)
        vars(self).update(generation_config=GenerationConfig(**values))
        return self

    @classmethod
    def _checked(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        flat = dict(values)
        nested = flat.pop(_NESTED.name, None)
        nested = nested.model_dump() if isinstance(nested, GenerationConfig) else _NESTED.convert(nested)
        own = {name: field.convert(flat.pop(name, None)) for name, field in cls.own_fields.items()}
        own = {name: value for name, value in own.items() if value is not None}
        generation = GenerationConfig.checked(nested or {}) | GenerationConfig.checked(flat)
        if generation.get("eos_token_id") == ():  # How a dump says "unset". The checkpoint's must show through.
            del generation["eos_token_id"]
        return generation | own

    @classmethod
    def _read_environment(cls, *, skip: frozenset[str]) -> dict[str, Any]:
        whole = CONFIG_VARIABLE.read_environment() or {}
        try:
            values = cls._checked(whole)
        except ValidationError as error:
            raise type(error)(f"{CONFIG_VARIABLE.variables[0]}: {error}", param=error.param) from None
        own = {name: field.read_environment() for name, field in cls.own_fields.items() if name not in skip}
        return values | GenerationConfig.read_environment(skip=skip) | cls._checked(own)


def _declared_fields(cls: type[LLMConfig]) -> dict[str, fields.Field]:
    declared = {name: field for name, field in vars(cls).items() if isinstance(field, fields.Field)}
    if taken := sorted(name for name in declared if name in GenerationConfig.keywords() or hasattr(LLMConfig, name)):
        raise ValidationError(f"{cls.__name__} cannot have a field named {taken[0]!r}: the name is taken.")
    annotations = inspect.get_annotations(cls, eval_str=True) if declared else {}
    return {
        name: field.bind(
            name,
            annotations.get(name, Any if field.default is None else type(field.default)),
            f"OPENLLM_{cls.model_name.upper()}_",
        )
        for name, field in declared.items()
    }
