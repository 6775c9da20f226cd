"""Values of multipleOf count against each other only where they can meet."""

import pytest

from openllm_core.exceptions import ValidationError
from tests.support.constraints import schema

APART = {"b": {"type": "number", "multipleOf": 0.01}, "c": {"type": "integer", "multipleOf": 1000}}
LARGE = {"type": "integer", "multipleOf": 99991}
A = {"$ref": "#/$defs/A"}


@pytest.mark.parametrize(
    "source",
    [
        {"$defs": {"A": {"enum": ["x"]}}, "type": "object", "properties": {"a": {"allOf": [A]}} | APART},
        {"$defs": {"A": {"enum": ["x"]}}, "properties": {"a": {"allOf": [A, A]}} | APART},
        {"$defs": {"A": {"properties": APART | {"next": A}}}, "allOf": [A, {"type": "object"}]},
        {"$defs": {"A": {"multipleOf": 2}, "unused": LARGE}, "allOf": [A, {"multipleOf": 3}]},
    ],
    ids=str,
)
def test_steps_that_never_meet_are_served(speller, source):
    assert not speller.compile(schema(source)).is_complete


@pytest.mark.parametrize(
    "source",
    [
        {"$defs": {"A": LARGE}, "allOf": [A, A]},
        {"$defs": {"A": {"$ref": "#/$defs/a~1b%20c"}, "a/b c": LARGE}, **A, **LARGE},
        {"$defs": {"A": {"$anchor": "large", **LARGE}}, "allOf": [{"$ref": "#large"}, LARGE]},
        {
            "$defs": {"A": {"$ref": "#/$defs/0"}, "20": LARGE}
            | {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(20)},
            "allOf": [A, LARGE],
        },
    ],
    ids=["itself", "escapes", "anchor", "chain"],
)
def test_steps_that_meet_through_references_are_refused(speller, source):
    with pytest.raises(ValidationError, match="too large to be combined"):
        speller.compile(schema(source))
