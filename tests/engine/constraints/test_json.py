import json

import jsonschema
import pytest

from openllm_core.exceptions import ValidationError
from tests.support.constraints import grammar, schema

INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
TWO_KEYS = {"type": "object", "minProperties": 2, "patternProperties": {"^[ab]$": {}}, "additionalProperties": False}
BIG = 1234567890123456789


@pytest.mark.parametrize(
    ("source", "valid", "invalid"),
    [
        (INT64, [0, -5, BIG, -BIG, 2**63 - 10**4], [2**63, -(2**63) - 1]),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, [0, BIG], [-1, 2**64]),
        ({"type": "integer", "maximum": BIG}, [BIG - 10**4], [BIG + 1]),
        ({"type": "integer", "minimum": BIG, "maximum": 2 * BIG}, [BIG + 10**4], [BIG - 1]),
        ({"type": "integer", "exclusiveMinimum": 10**17}, [10**17 + 10**3], [10**17]),
        ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [0, -2.5], []),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.25, 0.001], [0, 0.0]),
        ({"type": "number", "minimum": -1.5, "exclusiveMaximum": -1}, [-1.25], [-1, -1.0]),
        ({"enum": [10**18, 2**53, 0.1]}, [10**18, 2**53, 0.1], [10**18 + 1]),
        ({"format": "date"}, ["2024-02-29", "2000-02-29", "2023-12-31"], ["2023-02-29", "1900-02-29", "0000-01-01"]),
        ({"format": "date-time"}, ["2023-02-28T23:59:59Z"], ["2023-02-29T10:00:00Z", "2023-01-01T10:00:60Z"]),
        ({"multipleOf": 6, "allOf": [{"multipleOf": 4}]}, [12], [6, 8]),
        ({"prefixItems": [{"multipleOf": 86400}, {"multipleOf": 99991}]}, [[86400, 99991]], [[1]]),
        ({"prefixItems": [{"type": "null"}], "additionalItems": False}, [[None]], [[1]]),
        ({"minProperties": 2, "required": ["a"]}, [{"a": 1, "b": 2}], [{"a": 1}]),
        ({"type": "null", "$defs": {"unused": TWO_KEYS}}, [None], []),
        ({"const": {"minProperties": 2, "maximum": 1e17}}, [{"minProperties": 2, "maximum": 10**17}], []),
        ({"properties": {"a": {"const": "\x1b"}}, "additionalProperties": False}, [{"a": "\x1b"}], []),
    ],
    ids=str,
)
def test_valid_values_are_allowed_and_no_others(speller, source, valid, invalid):
    texts = [json.dumps(value) for value in valid + invalid]
    assert speller.accepted(schema(source), texts) == texts[: len(valid)]


def test_int64_is_served(speller):
    for seed in range(3):
        jsonschema.validate(json.loads(speller.write(schema(INT64), seed)), INT64)


def test_a_listed_key_cannot_come_again_in_another_spelling(speller):
    source = schema({"properties": {"a": {"type": "integer"}}})
    assert speller.accepted(source, ['{"a":1,"b":"x"}', r'{"a":1,"\u0061":"x"}']) == ['{"a":1,"b":"x"}']


def test_a_schema_cannot_choose_what_counts_as_white_space(speller):
    source = schema({"type": "array", "x-guidance": {"whitespace_pattern": "x"}})
    assert speller.accepted(source, ["[]", "[x]"]) == ["[]"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (TWO_KEYS, "one key written twice"),
        ({"$ref": "#/components/a", "components": {"a": TWO_KEYS}}, "one key written twice"),
        ({"enum": [BIG]}, f"{BIG} has too many digits"),
        ({"const": {"a": [-BIG]}}, f"-{BIG} has too many digits"),
        ({"type": "integer", "minimum": BIG, "maximum": BIG + 1}, "too many digits"),
        ({"type": "integer", "minimum": 10**30}, "too many digits"),
        ({"properties": {"a": {"enum": ["\x1b", "b"]}}}, "control character"),
        ({"multipleOf": 99991, "allOf": [{"multipleOf": 99991}]}, "too large to be combined"),
        ({"multipleOf": 10**9}, "1000000000 has too many digits"),
        ({"const": 1 - 2**63}, "too many digits"),
        ({"type": "integer", "const": 1e20}, "too many digits"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "two alternatives of a oneOf.*Use anyOf"),
    ],
    ids=str,
)
def test_what_would_let_invalid_output_through_is_refused_with_its_cause(speller, source, cause):
    for constraint in (schema(source), grammar(f'start: "%json {{" %json {json.dumps(source)} // %json')):
        with pytest.raises(ValidationError, match=cause) as caught:
            speller.compile(constraint)
        assert "coerce_one_of" not in str(caught.value)
        assert caught.value.param == "response_format"
