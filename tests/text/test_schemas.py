import pytest

from openllm.text.response_format import schema_constraint
from openllm_core.exceptions import ValidationError
from openllm_core.json_schemas import closed, moved

POINT = {"type": "object", "properties": {"x": {"type": "number"}}}
SHUT = {**POINT, "additionalProperties": False}


def test_described_objects_are_closed_at_any_depth_and_free_ones_stay_open():
    free = {"type": "object", "properties": {}}
    schema = {"properties": {"properties": {"items": POINT}, "extra": free}, "$defs": {"Point": POINT}}
    assert closed(schema) == {
        "properties": {"properties": {"items": SHUT}, "extra": free},
        "$defs": {"Point": SHUT},
        "additionalProperties": False,
    }


def test_closing_never_makes_a_schema_impossible():
    for schema in ({"allOf": [POINT, {"properties": {"y": {}}}]}, {**POINT, "required": ["y"]}):
        assert closed(schema) == schema


def test_only_references_move():
    own = {"$ref": "#"}
    schema = {"anyOf": [own, own, {"$ref": "#/$defs/A"}, {"const": own}]}
    assert moved(schema, "#/t") == {
        "anyOf": [{"$ref": "#/t"}, {"$ref": "#/t"}, {"$ref": "#/t/$defs/A"}, {"const": own}]
    }


@pytest.mark.parametrize("use", [closed, schema_constraint])
def test_a_schema_that_is_too_deep_is_refused(use):
    schema = {}
    for _ in range(100_000):
        schema = {"items": schema}
    with pytest.raises(ValidationError, match="nests"):
        use(schema)
