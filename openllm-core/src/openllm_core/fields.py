"""Declare a field once. Its checks, its flag, its variable and its line in the reference all follow from that."""

import contextlib
import json
import os
import reprlib
from collections.abc import Callable, Iterator, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import attrs

from openllm_core.conversion import ByteSize, structure
from openllm_core.exceptions import ValidationError

_NOUNS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    ByteSize: "a size such as 2GiB",
}


@attrs.frozen(kw_only=True)
class Field:
    """A setting. `name`, `type` and `variables` are complete once it comes from `fields_of`."""

    default: Any = None
    description: str = ""
    minimum: float | None = None
    """This and the other two bounds hold for each number in a list, and for each value in a mapping."""
    maximum: float | None = None
    above: float | None = None
    max_items: int | None = None
    aliases: tuple[str, ...] = ()
    """Other keywords for it."""
    flags: tuple[str, ...] = ()
    """Its flags. By default there is one, made from the name."""
    variables: tuple[str, ...] = ()
    """Its environment variables, of which the first that is set counts."""
    metavar: str | None = None
    prepare: Callable[[Any], Any] | None = None
    """Rewrites a given value before it is converted. It may return None, for unset, or raise ValueError."""
    expects: str | None = None
    """What it accepts, in words, where the type does not say it all."""
    secret: bool = False
    """Keep its value out of messages."""
    name: str = ""
    type: Any = Any
    """The annotation, without its `| None`."""

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def is_switch(self) -> bool:
        """Whether its flag takes no value and has a `--no-` twin."""
        return self.type is bool

    @property
    def is_repeatable(self) -> bool:
        """Whether its flag may be given several times. Pass all the strings to `convert` together."""
        return Ellipsis in get_args(self.type) or (get_origin(self.type) is dict and self.prepare is not None)

    @property
    def accepts(self) -> str:
        """The values it takes, as the end of a sentence that begins 'It must be'."""
        if self.expects:
            return self.expects
        bounds = {"above": self.above, "at least": self.minimum, "at most": self.maximum}
        limits = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound is not None)
        size = f"with at most {self.max_items} items" if self.max_items else ""
        return ", ".join(filter(None, [_describe(self.type), limits, size]))

    def convert(self, value: object, *, source: str | None = None) -> Any:
        """Return the checked value, or None for unset. `source` is what an error calls the field."""
        try:
            prepared = value if value is None or self.prepare is None else self.prepare(value)
            converted = None if prepared is None else structure(prepared, self.type)
            if self._is_within_limits(converted):
                return converted
        except Exception:  # cattrs reports a wrong literal with a plain Exception
            pass
        given = "" if self.secret else f", not {reprlib.repr(value)}"
        param = source if source in self.aliases else self.name
        raise ValidationError(f"{source or self.name} must be {self.accepts}{given}.", param=param)

    def parse(self, text: str, *, source: str | None = None) -> Any:
        """Like `convert`, for one string that holds the whole value: there, a list is written as JSON."""
        if self.is_repeatable and text.startswith("["):
            with contextlib.suppress(ValueError):  # `[INST]` is one stop string, and `[::1]` one host
                return self.convert(json.loads(text))
        return self.convert(text, source=source)

    def read_environment(self) -> Any:
        """Its value in the environment, or None. An empty variable is unset, but an empty secret is a mistake."""
        for variable in self.variables:
            # A file of variables saved on Windows leaves a carriage return on each.
            if text := os.environ.get(variable, "").removesuffix("\r"):
                value = self.parse(text, source=variable)
                if value or not self.secret:
                    return value
            if self.secret and variable in os.environ:
                raise ValidationError(f"{variable} is empty: give it a value, or unset it.", param=self.name)
        return None

    def _is_within_limits(self, value: Any) -> bool:
        if self.max_items is not None and value is not None and len(value) > self.max_items:
            return False
        return all(
            (self.minimum is None or number >= self.minimum)
            and (self.maximum is None or number <= self.maximum)
            and (self.above is None or number > self.above)
            for number in _numbers_in(value)
        )

    def bind(self, name: str, annotation: Any, variable_prefix: str) -> "Field":
        """Complete the declaration with what its class knows."""
        members = [member for member in get_args(annotation) if member is not NoneType]
        is_optional = get_origin(annotation) in (Union, UnionType) and len(members) == 1
        return attrs.evolve(
            self,
            name=name,
            type=members[0] if is_optional else annotation,
            flags=self.flags or (f"--{name.replace('_', '-')}",),
            variables=(variable_prefix + name.upper(), *self.variables),
        )


def setting(default: Any, description: str, **options: Any) -> Any:
    """Declare an attribute of a `Settings` class. The options are those of `Field`."""
    field = Field(default=default, description=description, **options)
    return attrs.field(
        default=default,
        metadata={Field: field},
        repr=not field.secret,
        hash=not isinstance(default, dict),
    )


def _describe(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return f"one of {', '.join(map(str, arguments))}"
    if origin in (tuple, list):
        return f"a list, each item {_describe(arguments[0])}"
    if origin is dict:
        return f"a mapping, each value {_describe(arguments[1])}"
    return _NOUNS.get(annotation) or f"of type {getattr(annotation, '__name__', annotation)}"


def _numbers_in(value: object) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _numbers_in(item)
