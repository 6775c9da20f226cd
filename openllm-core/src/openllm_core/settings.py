"""The base of every frozen group of settings."""

import copy
import json
import reprlib
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs

from openllm_core.exceptions import ValidationError
from openllm_core.fields import Field
from openllm_core.suggestions import did_you_mean

_bound_fields: dict[type, Mapping[str, Field]] = {}


@attrs.frozen(init=False)
class Settings:
    """Keyword-only, checked values. Strings are converted, aliases are understood, and None means unset."""

    variable_prefix: ClassVar[str] = "OPENLLM_"

    def __init__(self, /, **values: Any) -> None:
        given = self.checked(values)
        for name, field in fields_of(type(self)).items():
            object.__setattr__(self, name, given[name] if name in given else copy.copy(field.default))
        self._check_together()

    def _check_together(self) -> None:
        """Refuse values that are each acceptable but contradict one another."""

    @classmethod
    def keywords(cls) -> frozenset[str]:
        """Every keyword that the class takes, so that a mixed set can be shared out among classes."""
        return frozenset(_fields_by_keyword(cls))

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that are set, converted and under their fields' own names."""
        fields = _fields_by_keyword(cls)
        checked = {}
        # An alias comes last, so it wins: it is what a caller adds to a whole dumped config.
        for keyword in sorted(values, key=lambda keyword: keyword not in fields_of(cls)):
            if keyword not in fields:
                hint = did_you_mean(keyword, fields)
                raise ValidationError(f"{reprlib.repr(keyword)} is not a known setting.{hint}", param=keyword)
            if (value := fields[keyword].convert(values[keyword], source=keyword)) is not None:
                checked[fields[keyword].name] = value
        return checked

    @classmethod
    def read_environment(cls, *, skip: frozenset[str] = frozenset()) -> dict[str, Any]:
        """The values that variables set, for all fields but those in `skip`."""
        values = {name: field.read_environment() for name, field in fields_of(cls).items() if name not in skip}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def from_env(cls, /, **overrides: Any) -> Self:
        """Take each field from `overrides`, else from the environment, else from its default."""
        given = cls.checked(overrides)
        return cls(**cls.read_environment(skip=frozenset(given)), **given)

    def updated(self, /, **overrides: Any) -> Self:
        """A checked copy with some fields replaced."""
        return type(self)(**(self.changed_values() | self.checked(overrides)))

    def changed_values(self) -> dict[str, Any]:
        """The fields that are off their defaults, with their values."""
        fields = fields_of(type(self))
        return {name: value for name, field in fields.items() if (value := getattr(self, name)) != field.default}

    def changed_fields(self) -> frozenset[str]:
        return frozenset(self.changed_values())

    def model_dump(self) -> dict[str, Any]:
        """Every field, in a form that the constructor takes back."""
        return attrs.asdict(self)

    def model_dump_json(self) -> str:
        return json.dumps(self.model_dump())


def fields_of(cls: type[Settings]) -> Mapping[str, Field]:
    """A class's fields by name, in the order of their declaration."""
    if cls not in _bound_fields:
        _bound_fields[cls] = {
            attribute.name: attribute.metadata[Field].bind(attribute.name, attribute.type, cls.variable_prefix)
            for attribute in attrs.fields(cls)
        }
    return _bound_fields[cls]


def _fields_by_keyword(cls: type[Settings]) -> Mapping[str, Field]:
    return {keyword: field for field in fields_of(cls).values() for keyword in (field.name, *field.aliases)}
