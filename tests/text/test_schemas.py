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
