"""No input to a template or a reply's parser takes all time or memory, or fails without a named cause."""

import functools
import json

import pytest

from openllm.llm.streams import join_deltas
from openllm.text.replies.formats import HERMES, QWEN
from openllm.text.replies.parser import ReplyFormat, ReplyParser
from openllm.text.templates import sandbox
from openllm_core import ValidationError
from tests.text.templates.test_chat_format import TURNS, history, render


def nested(value, depth, width=1):
    return functools.reduce(lambda inner, _: [inner] * width, range(depth), value)


def tool(default):
    return [{"type": "function", "function": {"name": "f", "parameters": {"default": default}}}]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: nested(1, 5000), "more than 200 levels"),
        (lambda: nested(1, 60, width=2000), "more than"),
        (lambda: nested([1] * 100_000, 190), "characters in the prompt"),
        (lambda: [[]] * 2**21, "values"),
        (lambda: range(10**12), "values"),
        (lambda: 10**5000, "too many digits"),
        (lambda: {"\ud83d": 1}, "half of an emoji"),
    ],
)
def test_what_cannot_be_printed_is_refused_by_its_field(make, cause):
    value = make()
    requests = {
        "messages": {"messages": history({"a": value})},
        "tools": {"messages": "Hi", "tools": tool(value)},
        "chat_template_kwargs": {"messages": "Hi", "variables": {"a": value}},
    }
    for param, request in requests.items():
        with pytest.raises(ValidationError, match=cause) as refusal:
            render(TURNS, **request)
        assert refusal.value.param == param


def test_arguments_are_checked_once_they_are_parsed():
    with pytest.raises(ValidationError, match="half of an emoji"):
        render(TURNS, history('{"a": "\\ud83d"}'))


def test_a_tool_that_is_not_json_is_refused():
    with pytest.raises(ValidationError, match=r"must be JSON.*bytes"):
        render(TURNS, "Hi", tool(b""))


def test_a_templates_work_and_output_are_bounded(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 1000)
    monkeypatch.setattr(sandbox, "MAX_PROMPT_CHARACTERS", 1000)
    square = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"
    assert render(square, [{"role": "user", "content": "a"}] * 30) == "a" * 900
    with pytest.raises(ValidationError, match="1000 steps"):
        render(square, [{"role": "user", "content": ""}] * 40)
    with pytest.raises(ValidationError, match="1000 characters"):
        render(square, [{"role": "user", "content": "ab"}] * 30)
    growing = TURNS + "{% set all = namespace(text='') %}{% for x in xs %}{% set all.text = all.text ~ x %}{% endfor %}"
    assert render(growing + "{{ all.text }}", "Hi", variables={"xs": ["a"] * 100}).endswith(">" + "a" * 100)
    with pytest.raises(ValidationError, match="1000 steps"):
        render(growing, "Hi", variables={"xs": ["a" * 1000] * 100})
    assert render(TURNS + "{{ '-' * (width or 2 * 2) }}", "Hi").endswith(">----")
    with pytest.raises(ValidationError, match="repeat"):
        render(TURNS + "{{ '-' * (width or 1) }}", "Hi", variables={"width": 10**10})


def parse(text, schema=None):
    parser = ReplyParser(ReplyFormat(calls=[QWEN, HERMES], tools={"f": {"properties": {"a": schema}}}))
    return join_deltas([parser.feed(text, last=True)])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": [["string"]], "anyOf": 5}, "1", 1),
        ({"type": None, "oneOf": {"type": "string"}}, "1", "1"),
        ({}, "1e999", "1e999"),
        ({}, '["\\ud83d"]', '["\\ud83d"]'),
    ],
)
def test_a_parameter_is_json_whatever_its_schema_and_text(schema, text, value):
    [call] = parse(f"<tool_call><function=f><parameter=a>{text}</parameter></function>", schema).tool_calls
    assert json.loads(call.arguments) == {"a": value}


def test_an_escape_for_half_an_emoji_stays_an_escape():
    assert parse('<tool_call>{"name": "\\ud83d"}').text == '<tool_call>{"name": "\\ud83d"}'
    assert parse('<tool_call>{"name": "f", "arguments": "\\ud83d"}').tool_calls[0].arguments == '"\\ud83d"'
