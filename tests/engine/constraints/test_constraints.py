import asyncio
import json
import re

import jsonschema
import pytest

from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError
from tests.support.backends import complete, generate, outputs_of, request, tokenizer_of
from tests.support.constraints import schema
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "écureuil", "🐟"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def encode(text):
    return tokenizer_of(SMOLLM).encode(text).ids


def decode(token_ids):
    return tokenizer_of(SMOLLM).decode(token_ids)


def test_hot_choices_all_validate_beside_a_free_request(smollm):
    fields = {"temperature": 1.5, "n": 6, "seed": 0, "max_new_tokens": 120, "eos_token_id": 2}
    bound, free = generate(
        smollm, request(encode("A person:"), constraint=schema(PERSON), **fields), request(encode(STORY_PROMPT))
    )
    for tokens in outputs_of(bound):
        jsonschema.validate(json.loads(decode(tokens)), PERSON)
    assert [event.finish_reason for event in bound if event.finish_reason] == ["stop"] * 6
    assert decode(*outputs_of(free)) == STORY_GREEDY


def test_a_model_that_loves_whitespace_still_finishes(smollm):
    bias = {encode(space)[0]: 100 for space in (" ", "\n", "\t", "  ")}
    constraint = schema({"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2})
    (tokens,) = complete(smollm, encode("List:"), constraint=constraint, logit_bias=bias, max_new_tokens=20)
    assert re.fullmatch(r"\[(true|false), (true|false)\]", decode(tokens))


def test_guesses_pass_through_the_constraint(smollm):
    example = '{"name": "Adalbert", "age": 36, "pets": ["cat", "dog"]}\n'
    before = smollm.stats()
    (tokens,) = complete(smollm, encode(example * 3), constraint=schema(PERSON), max_new_tokens=60)
    after = smollm.stats()
    assert decode(tokens).startswith('{"name": "Adalbert", "age": 36, "pets": ["cat", ')
    jsonschema.validate(json.loads(decode(tokens)), PERSON)
    assert after.num_accepted_draft_tokens - before.num_accepted_draft_tokens > 5


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint("regex", r"[A-C]{2}-\d{3}"), r"[A-C]{2}-\d{3}"),
        (Constraint("grammar", 'start: ("yes" | "no") "!"'), "(yes|no)!"),
        (Constraint("grammar", 'root ::= "x" [0-9] "y"'), r"x\dy"),
        (Constraint("regex", ""), ""),
    ],
)
def test_patterns_and_grammars(smollm, constraint, pattern):
    (tokens,) = complete(smollm, encode("Code:"), constraint=constraint, eos_token_id=2)
    assert re.fullmatch(pattern, decode(tokens))


def test_an_end_token_comes_only_where_the_output_may_end(smollm):
    newline = encode("\n")[0]
    fields = {"constraint": Constraint("regex", r"\d{3,9}"), "eos_token_id": 2, "stop_token_ids": [newline]}
    for end_id in (2, newline):
        (tokens,) = complete(smollm, encode("Code:"), logit_bias={end_id: 100}, **fields)
        assert tokens[3:] == [end_id]
    (tokens,) = complete(smollm, encode("Code:"), logit_bias={2: 100, newline: -100}, ignore_eos=True, **fields)
    assert re.fullmatch(r"\d{9}", decode(tokens))


def test_beams_keep_to_the_constraint(smollm):
    outputs = complete(
        smollm, encode("Colour:"), constraint=Constraint("regex", " (red|green|blue)!"), num_beams=3, n=3
    )
    assert len(outputs) == 3
    assert all(re.fullmatch(" (red|green|blue)!", decode(tokens)) for tokens in outputs)


@pytest.mark.parametrize(
    "constraint",
    [
        schema({"type": "string", "pattern": "("}),
        schema({"type": "array", "uniqueItems": True}),
        schema({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}),
        schema({"type": "integer", "minimum": 2, "maximum": 1}),
        schema({"$ref": "#/$defs/absent"}),
        schema(False),
        schema([1]),
        Constraint("json_schema", "{"),
        Constraint("regex", "("),
        Constraint("grammar", "start: absent"),
        Constraint("grammar", "root ::= ("),
    ],
    ids=lambda constraint: constraint.source,
)
def test_what_cannot_be_enforced_is_refused_at_submit(smollm, constraint):
    with pytest.raises(ValidationError, match=r"\AThe .* cannot be enforced: .+\Z"):
        asyncio.run(smollm.submit(request([1], constraint=constraint)))


def test_a_limit_that_is_met_within_a_reply_is_a_refusal(smollm):
    endless = Constraint("regex", "x|y((a{9999}){9999}){9999}")
    with pytest.raises(ValidationError, match="cannot be enforced") as caught:
        complete(smollm, encode("Code:"), constraint=endless, suppress_tokens=encode("x"))
    assert caught.value.param == "response_format"
    assert decode(*complete(smollm, encode(STORY_PROMPT))) == STORY_GREEDY
