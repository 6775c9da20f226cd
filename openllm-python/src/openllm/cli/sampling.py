"""Generation fields, typed as `name=value`."""

from collections.abc import Iterable
from typing import Any

import click

from openllm_core import GenerationConfig
from openllm_core.exceptions import ValidationError
from openllm_core.settings import fields_of


def read_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The checked values, by field. A list grows each time that its name is given."""
    fields = fields_of(GenerationConfig)
    values: dict[str, Any] = {}
    for assignment in assignments:
        name, has_value, text = assignment.partition("=")
        if not has_value:
            raise ValidationError(f"{assignment!r} must have the form name=value, as in temperature=0.")
        name = name.strip().replace("-", "_")
        if name in fields and fields[name].is_repeatable:
            values[name] = values.get(name, ()) + _read_items(name, text)
        else:
            values |= GenerationConfig.checked({name: text})
    return values


def _read_items(name: str, text: str) -> Any:
    field = fields_of(GenerationConfig)[name]
    is_one_run_of_ids = field.type == tuple[tuple[int, ...], ...] and not text.startswith("[")
    return field.convert([text]) if is_one_run_of_ids else field.parse(text)


def complete_assignment(context: click.Context, parameter: click.Parameter, incomplete: str) -> list[str]:
    return [f"{name}=" for name in fields_of(GenerationConfig) if name.startswith(incomplete)]
