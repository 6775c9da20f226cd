"""Find a family by its name or by one of its models."""

import functools
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import NotFoundError, ValidationError
from openllm_core.families import BUILT_IN
from openllm_core.families.base import GenericConfig
from openllm_core.suggestions import did_you_mean

logger = logging.getLogger("openllm")

ENTRY_POINT_GROUP = "openllm.families"


class ConfigMapping(Mapping[str, type[LLMConfig]]):
    """The built-in families and those of installed packages, by name. Dashes, underscores and case are alike."""

    def register(self, name: str, config_class: type[LLMConfig]) -> None:
        """Add a family for this process. A package adds one with an entry point in `openllm.families`."""
        _add(self._families, name, config_class)

    def __getitem__(self, name: str) -> type[LLMConfig]:
        return self._families[_dashed(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._families))

    def __len__(self) -> int:
        return len(self._families)

    @functools.cached_property
    def _families(self) -> dict[str, type[LLMConfig]]:
        from importlib.metadata import entry_points  # slow to import, and most commands never need it

        families = {family.start_name: family for family in BUILT_IN}
        for entry_point in entry_points(group=ENTRY_POINT_GROUP):
            try:
                _add(families, entry_point.name, entry_point.load())
            except Exception as error:  # one broken package must not take the other families with it
                logger.warning("Ignoring the family %r from %s: %s", entry_point.name, entry_point.value, error)
        return families


def _add(families: dict[str, type[LLMConfig]], name: str, config_class: type[LLMConfig]) -> None:
    if not (isinstance(config_class, type) and issubclass(config_class, LLMConfig)):
        raise ValidationError(f"A family must be a subclass of LLMConfig, not {config_class!r}.")
    if families.setdefault(_dashed(name), config_class) is not config_class:
        raise ValidationError(f"There is a family named {name!r} already: choose another name.")


def _dashed(name: str) -> str:
    return name.lower().replace("_", "-")


CONFIG_MAPPING = ConfigMapping()


class AutoConfig:
    """Makes the `LLMConfig` for a family's name or a model's id."""

    @staticmethod
    def infer_class_from_name(name: str) -> type[LLMConfig]:
        """The family that is registered under `name`, or whose own `model_name` it is."""
        families = {_dashed(family.model_name): family for family in CONFIG_MAPPING.values()} | dict(CONFIG_MAPPING)
        if _dashed(name) not in families:
            hint = did_you_mean(name, families) or f" The families are {', '.join(CONFIG_MAPPING)}."
            raise NotFoundError(f"There is no model family named {name!r}.{hint}")
        return families[_dashed(name)]

    @staticmethod
    def for_model(name: str, /, model_id: str | None = None, **overrides: Any) -> LLMConfig:
        """A family's config. With a `model_id` that it does not list, its template and defaults are left out."""
        config = AutoConfig.infer_class_from_name(name)(**overrides)
        return config.for_model_id(model_id) if model_id else config

    @staticmethod
    def from_id(model_id: str | None, /, **overrides: Any) -> LLMConfig:
        """The config of the family that has this name or lists this model, or else the generic one."""
        return AutoConfig.infer_class_from_id(model_id)(**overrides)

    @staticmethod
    def infer_class_from_id(model_id: str | None) -> type[LLMConfig]:
        if model_id and _names_family(model_id):
            return CONFIG_MAPPING[model_id]
        model_id = AutoConfig.resolve_id(model_id)
        # A package that lists a model knows it better than we do.
        families = sorted(CONFIG_MAPPING.values(), key=lambda family: (family in BUILT_IN, family is GenericConfig))
        return next((family for family in families if family.family.lists(model_id)), GenericConfig)

    @staticmethod
    def resolve_id(model_id: str | None) -> str:
        """The default model of a family's name, and the default model of all for None. Any other id stays."""
        if not model_id:
            return GenericConfig.family.default_id
        return CONFIG_MAPPING[model_id].family.default_id if _names_family(model_id) else model_id


def _names_family(model_id: str) -> bool:
    # A checkpoint in the working directory wins, as it does in transformers. Any other folder of that name does not.
    return model_id in CONFIG_MAPPING and not Path(model_id, "config.json").is_file()
