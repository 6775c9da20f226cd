"""`response_format`: the constraint that it asks for, and the object that the reply becomes."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError
from openllm_core.json_schemas import closed

ResponseFormat = Mapping[str, Any] | Constraint | type
"""A dict with a `type`, a constraint, or a pydantic class."""

_REGEX_SIGNS = re.compile(r"[\\.+*?()|\[\]{}^$]")


class Structure(NamedTuple):
    constraint: Constraint | None = None
    parse: Callable[[str], Any] | None = None


def read_response_format(response_format: ResponseFormat | None) -> Structure:
    match response_format:
        case None | {"type": "text"}:
            return Structure()
        case Constraint(kind=kind):
            return Structure(response_format, json.loads if kind == "json_schema" else None)
        case type() if hasattr(response_format, "model_json_schema") and hasattr(
            response_format, "model_validate_json"
        ):
            return Structure(
                schema_constraint(closed(response_format.model_json_schema())), response_format.model_validate_json
            )
        case {"type": "json_object"}:
            return Structure(schema_constraint({"type": "object"}), json.loads)
        case {"type": "json_schema", "json_schema": {"schema": Mapping() as schema}}:
            return Structure(schema_constraint(schema), json.loads)
        case {"type": "regex", "regex": str(pattern)}:
            return Structure(Constraint("regex", pattern))
        case {"type": "grammar", "grammar": str(grammar)}:
            return Structure(Constraint("grammar", grammar))
        case {"type": "choice", "choice": [_, *_] as choices} if all(isinstance(choice, str) for choice in choices):
            return Structure(Constraint("regex", "|".join(_REGEX_SIGNS.sub(r"\\\g<0>", choice) for choice in choices)))
    raise ValidationError(
        'response_format must be a pydantic class, {"type": "json_object"}, {"type": "json_schema", "json_schema": '
        '{"schema": ...}}, or {"type": KIND, KIND: ...} with the kind regex, choice or grammar.',
        param="response_format",
    )


def schema_constraint(schema: Mapping[str, Any]) -> Constraint:
    try:
        return Constraint("json_schema", json.dumps(schema, allow_nan=False))
    except RecursionError:
        raise ValidationError("The schema nests too deeply.", param="response_format") from None
    except (TypeError, ValueError) as error:
        raise ValidationError(f"The schema is not JSON: {error}.", param="response_format") from error


def schema_of(constraint: Constraint) -> Mapping[str, Any]:
    try:
        return dict(json.loads(constraint.source))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValidationError(f"The schema is not a JSON object: {error}.", param="response_format") from error
