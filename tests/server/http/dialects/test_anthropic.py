import json
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent, message_create_params

from openllm.server.errors import Failure
from openllm.server.http.dialects.anthropic import ERRORS
from openllm.server.http.dialects.anthropic_request import MessagesRequest
from tests.support.models import SMOLLM
from tests.support.puppet import (
    BROKEN_CALL,
    CITY,
    CLOCK_CALL,
    CONTEXT_LENGTH,
    END,
    THOUGHT,
    WEATHER_CALL,
    failing_after,
    named_events,
    saying,
)
from tests.support.server import PATIENCE
from tests.support.wire import HELLO, KEY, strictly

PATH = "/v1/messages"
BASE = {"messages": HELLO, "max_tokens": 6, "temperature": 0}
TOOLS = [{"name": name, "input_schema": CITY} for name in ("weather", "clock")]
CLOCK = {"type": "tool", "name": "clock"}
THINKING = {"type": "enabled", "budget_tokens": 1024}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)

HARMLESS = {
    "cache_control": {"type": "ephemeral"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "diagnostics": {},
    "inference_geo": "us",
    "metadata": {"user_id": "a"},
    "service_tier": "auto",
    "speed": "fast",
    "user_profile_id": "a",
    "workspace_id": "a",
}
REFUSED = {"container": "a", "mcp_servers": [{"type": "url", "name": "a"}], "compaction": {}, "thread": {}, "n": 2}


class Verdict(pydantic.BaseModel):
    mood: Literal["warm", "cold"]


def connect(server, key=KEY):
    return anthropic.Anthropic(base_url=server.address, api_key=key, max_retries=0, timeout=PATIENCE)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def greeting(server):
    return server.http.post("/v1/chat/completions", json=BASE).json()["choices"][0]["message"]["content"]


def create(server, **fields):
    response = server.http.post(PATH, json=BASE | fields)
    assert response.status_code == 200, response.text
    return strictly(Message, response.json())


def gist(message):
    fields = ("thinking", "signature", "text", "name", "input")
    blocks = [tuple(getattr(block, name) for name in fields if hasattr(block, name)) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence


def num_read(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def both_ways(server, **fields):
    """The plain message, after checking that the package's stream helper gathers the same."""
    plain = create(server, **fields)
    with (
        connect(server) as client,
        client.messages.stream(model=plain.model, messages=HELLO, max_tokens=1, extra_body=BASE | fields) as stream,
    ):
        streamed = stream.get_final_message()
    assert gist(streamed) == gist(plain)
    assert (num_read(streamed.usage), streamed.usage.output_tokens) == (
        num_read(plain.usage),
        plain.usage.output_tokens,
    )
    return plain


def failure(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    return strictly(ErrorResponse, response.json()).error


def test_a_reply_equals_the_chats(server, greeting):
    message = both_ways(server)
    assert (gist(message), message.model, message.usage.output_tokens) == (
        ([(greeting,)], "max_tokens", None),
        SMOLLM,
        6,
    )


def test_the_events_of_thinking_text_and_a_call_come_in_anthropics_order(puppet):
    body = BASE | {"tools": TOOLS, "stream": True, **saying(*THOUGHT, "Sure", *CLOCK_CALL, END)}
    events = [EVENT.validate_json(json.dumps(e), strict=True) for e in named_events(puppet.http.post(PATH, json=body))]
    names = [event.delta.type if event.type == "content_block_delta" else event.type for event in events]
    assert names == [
        "message_start",
        *["content_block_start", "thinking_delta", "signature_delta", "content_block_stop"],
        *["content_block_start", "text_delta", "content_block_stop"],
        *["content_block_start", "input_json_delta", "content_block_stop"],
        *["message_delta", "message_stop"],
    ]
    assert [event.index for event in events[1:-2]] == [0] * 4 + [1] * 3 + [2] * 3
    assert events[0].message.usage.input_tokens == events[-2].usage.input_tokens > 0


THOUGHT_BLOCK = ("Hmm", "unsigned")
WEATHER_BLOCK = ("weather", {"days": 2, "city": "Oslo"})


@pytest.mark.parametrize(
    ("tokens", "fields", "expected"),
    [
        ([], {}, ([("",)], "end_turn", None)),
        ([*THOUGHT, "Sure"], {"thinking": THINKING}, ([THOUGHT_BLOCK, ("Sure",)], "end_turn", None)),
        (THOUGHT, {"thinking": THINKING | {"display": "omitted"}}, ([("", "hidden:SG1t")], "end_turn", None)),
        (["Sure", "!?", "Hmm"], {"stop_sequences": ["x", "?H"]}, ([("Sure!",)], "stop_sequence", "?H")),
        (["Sure", *WEATHER_CALL, *CLOCK_CALL], {}, ([("Sure",), WEATHER_BLOCK, ("clock", {})], "tool_use", None)),
        ([*CLOCK_CALL, "Sure"], {}, ([("clock", {})], "tool_use", None)),
        (
            [*WEATHER_CALL, *CLOCK_CALL],
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            ([WEATHER_BLOCK], "tool_use", None),
        ),
        (CLOCK_CALL, {"tool_choice": {"type": "none"}}, ([tuple(CLOCK_CALL)], "end_turn", None)),
        (WEATHER_CALL, {"max_tokens": 1}, ([("weather", {"days": 2})], "max_tokens", None)),
        (WEATHER_CALL, {"stop_sequences": ["lo"]}, ([WEATHER_BLOCK], "tool_use", None)),
        (["Sure"], {"stop": ["re"]}, ([("Su",)], "end_turn", None)),
        (["Hmm", "!?", "Sure"], {}, ([("Hmm",)], "end_turn", None)),
        (["Sure"], {"max_tokens": 0}, ([], "max_tokens", None)),
        (["▁cat"], {}, ([("cat",)], "end_turn", None)),
        (["▁cat"], {"messages": [*HELLO, {"role": "assistant", "content": "A"}]}, ([(" cat",)], "end_turn", None)),
    ],
)
def test_blocks_and_why_they_end(puppet, tokens, fields, expected):
    assert gist(both_ways(puppet, tools=TOOLS, **fields, **saying(*tokens, END))) == expected


def test_arguments_that_are_no_object_are_kept_as_text(puppet):
    assert create(puppet, tools=TOOLS, **saying(*BROKEN_CALL, END)).content[0].input == {"INVALID_JSON": "[7]"}


def test_max_tokens_need_not_fit_the_context_but_the_prompt_must(puppet):
    messages = [{"role": "user", "content": " cat" * (CONTEXT_LENGTH - 60)}]
    message = both_ways(puppet, messages=messages, max_tokens=32000, ignore_eos=True)
    assert message.stop_reason == "model_context_window_exceeded"
    assert num_read(message.usage) + message.usage.output_tokens == CONTEXT_LENGTH
    error = failure(puppet.http.post(PATH, json=BASE | {"messages": messages * 2, "stream": True}))
    assert error.message.startswith("prompt is too long") and str(CONTEXT_LENGTH) in error.message
    assert create(puppet, max_tokens=None, ignore_eos=True).usage.output_tokens == 9


def test_no_tokens_warm_the_prefix_cache(puppet):
    first, second = (create(puppet, system="Once upon a time " * 20, max_tokens=limit).usage for limit in (0, 1))
    assert (first.output_tokens, num_read(first)) == (0, num_read(second))
    assert first.cache_read_input_tokens < 64 <= second.cache_read_input_tokens


def test_parse_gives_an_instance(client):
    request = {"model": SMOLLM, "messages": HELLO, "max_tokens": 30, "extra_body": {"temperature": 0}}
    parsed = client.messages.parse(**request, output_format=Verdict).parsed_output
    with client.messages.stream(**request, output_format=Verdict) as stream:
        assert Verdict.model_validate_json("".join(stream.text_stream)) == parsed
        assert stream.get_final_message().parsed_output == parsed


@pytest.mark.parametrize("choice", [CLOCK, {"type": "any", "disable_parallel_tool_use": True}])
def test_a_forced_call_and_its_result(client, choice):
    request = {"model": SMOLLM, "tools": TOOLS[1:], "extra_body": {"temperature": 0}}
    first = client.messages.create(**request, messages=HELLO, tool_choice=choice, max_tokens=40)
    (call,) = first.content
    assert (first.stop_reason, call.name, call.input["city"] in ("Oslo", "Lima")) == ("tool_use", "clock", True)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "noon"}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = client.beta.messages.create(**request, messages=history, max_tokens=1)
    assert num_read(second.usage) > num_read(first.usage) + first.usage.output_tokens


def test_blocks_become_the_turns_of_a_chat():
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    said = [
        {"type": "redacted_thinking", "data": "a"},
        {"type": "thinking", "thinking": "Hmm", "signature": "a"},
        text("Yes."),
        *({"type": "tool_use", "id": name, "name": "clock", "input": {}} for name in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("noon")]},
        {"type": "tool_result", "tool_use_id": "b", "content": "It broke.", "is_error": True},
        text("And?"),
    ]
    turns = [("user", [text("Hel"), text("lo")]), ("user", "Again"), ("assistant", said), ("user", results)]
    body = {"system": [text("Be "), text("kind.")], "messages": [{"role": r, "content": c} for r, c in turns]}
    messages, options = MessagesRequest.model_validate(body).conversation()
    calls = [{"id": name, "type": "function", "function": {"name": "clock", "arguments": {}}} for name in "ab"]
    assert messages == [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hello"},
        {"role": "user", "content": "Again"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "Hmm", "tool_calls": calls},
        {"role": "tool", "content": "noon", "tool_call_id": "a"},
        {"role": "tool", "content": "Error: It broke.", "tool_call_id": "b"},
        {"role": "user", "content": "And?"},
    ]
    assert not options["continue_final_message"]


def conversation_of(**fields):
    return MessagesRequest.model_validate(BASE | fields).conversation()


def test_claude_codes_billing_header_does_not_spoil_the_cache(puppet):
    def usage(number):
        texts = [f"x-anthropic-billing-header: cc_version=2.1.{number}; cch={number};", "Read the files first. " * 20]
        return create(puppet, system=[{"type": "text", "text": text} for text in texts], max_tokens=1).usage

    first, second = usage(1), usage(23456)
    assert num_read(first) == num_read(second) <= second.cache_read_input_tokens + 16
    messages, _ = conversation_of(system="x-anthropic-billing-header: cch=1;\nBe kind.")
    assert messages[0] == {"role": "system", "content": "Be kind."}


def test_a_result_may_name_a_tool_or_hold_an_image():
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "clock"}]}
    tools = [TOOLS[1] | {"defer_loading": True, "strict": True}]
    (found, picture), options = conversation_of(**user_says(result, result | {"content": [IMAGE]}), tools=tools)
    assert "clock" in found["content"] and picture["content"][0]["type"] == "image"
    assert [tool["function"] for tool in options["tools"]] == [{"name": "clock", "parameters": CITY, "strict": True}]


def test_tools_may_come_and_go_within_the_conversation():
    def change(step, **tool):
        return {"type": f"tool_{step}", "tool": {"type": "tool_reference", **tool}}

    late = change("addition", type="tool_definition", definition={"name": "map", "input_schema": CITY})
    changes = [
        change("removal", name="clock"),
        change("removal", name="weather"),
        change("addition", name="clock"),
        late,
    ]
    (_, told), options = conversation_of(messages=[*HELLO, {"role": "system", "content": changes}], tools=TOOLS)
    assert [tool["function"]["name"] for tool in options["tools"]] == ["clock", "map"]
    assert "no longer call weather" in told["content"] and "now call map" in told["content"]


def test_system_messages_stay_in_their_places_and_a_forced_call_may_follow_thoughts():
    said = [{"role": "system", "content": "Two"}, *HELLO, {"role": "system", "content": "Three"}]
    messages, options = conversation_of(system="One", messages=said, thinking=THINKING, tools=TOOLS, tool_choice=CLOCK)
    assert messages == [{"role": "system", "content": "One"}, *said]
    assert options["chat_template_kwargs"] == {"enable_thinking": True, "thinking_budget": 1024}
    later = {"role": "system", "content": "Hurry.", "output_config": {"effort": "low"}}
    _, options = conversation_of(messages=[*HELLO, later], output_config={"effort": "max"})
    assert options["chat_template_kwargs"]["reasoning_effort"] == "low"


def test_thinking_that_is_not_shown_comes_back_to_the_model(puppet):
    reply = create(puppet, thinking=THINKING | {"display": "omitted"}, **saying(*THOUGHT, "Sure", END))
    said = {"role": "assistant", "content": [block.to_dict() for block in reply.content]}
    assert conversation_of(messages=[*HELLO, said, *HELLO])[0][1]["reasoning_content"] == "Hmm"


@pytest.mark.parametrize("tokens", [[END], [*THOUGHT, END], WEATHER_CALL[:1], [*BROKEN_CALL, END]])
def test_whatever_was_replied_is_taken_back(puppet, tokens):
    reply = create(puppet, tools=TOOLS, max_tokens=len(tokens), **saying(*tokens))
    said = {"role": "assistant", "content": [block.to_dict() for block in reply.content]}
    assert num_read(create(puppet, tools=TOOLS, messages=[*HELLO, said, *HELLO]).usage) > num_read(reply.usage)


def test_counts_are_those_of_the_request_and_each_option_reaches_the_prompt(puppet):
    examples = [TOOLS[0] | {"input_examples": [{"city": "Oslo"}]}]
    variants = [
        {},
        {"system": "Be very kind."},
        {"thinking": {"type": "adaptive"}},
        {"thinking": THINKING},
        {"output_config": {"effort": "medium"}},
        {"tools": examples},
        {"tools": TOOLS[:1]},
        {"tools": TOOLS, "tool_choice": CLOCK},
        {"tools": TOOLS, "tool_choice": {"type": "none"}},
    ]
    with connect(puppet) as client:
        counts = [client.messages.count_tokens(model="puppet", messages=HELLO, **v).input_tokens for v in variants]
    assert counts == [num_read(create(puppet, max_tokens=1, **variant).usage) for variant in variants]
    assert counts[-1] == counts[0] and len(set(counts)) == len(counts) - 1


def test_each_field_of_anthropic_is_honoured_harmless_or_refused(server, greeting):
    fields = message_create_params.MessageCreateParamsStreaming.__annotations__.keys()
    assert fields - MessagesRequest.model_fields.keys() - HARMLESS.keys() - REFUSED.keys() == set()
    nulls = dict.fromkeys([*fields, *MessagesRequest.model_fields]) | BASE
    for given in (nulls, HARMLESS | {"a_later_option": 1}, {"temperature": 2, "top_k": 1}):
        assert create(server, **given).content[0].text == greeting


def user_says(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        *(({name: value}, f"{name} is not supported") for name, value in REFUSED.items()),
        (user_says(IMAGE), "takes only text"),
        (user_says({"type": "document"}), "'document' is not supported"),
        (user_says({"type": "tool_result", "tool_use_id": "a", "content": [{"type": "song"}]}), "'song' is not"),
        (user_says({"type": "tool_use", "id": "a", "name": "a", "input": {}}), "tool_use block"),
        (user_says({"type": "text"}), "messages[0].content[0].text"),
        ({"messages": []}, "messages"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"temperature": "warm"}, "temperature"),
        ({"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124' is not supported"),
        ({"tool_choice": CLOCK}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        ({"output_format": {"type": "json_schema", "schema": {"type": "string", "pattern": "("}}}, "("),
    ],
)
def test_a_refusal_names_its_cause_before_any_event(server, fields, named):
    error = failure(server.http.post(PATH, json=BASE | fields | {"stream": True}))
    assert error.type == "invalid_request_error" and named in error.message


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
def test_every_failure_has_anthropics_shape(puppet, path):
    http = puppet.http
    assert failure(http.post(path, content="{")).type == "invalid_request_error"
    assert failure(http.post(path, json=BASE, headers={"Authorization": "no"}), 401).type == "authentication_error"
    assert failure(http.post(path, json=BASE, headers={"Sec-Fetch-Site": "cross-site"}), 403).type == "permission_error"
    assert failure(http.post(path, json=BASE | {"model": "claude"}), 404).type == "not_found_error"
    assert failure(http.post(f"{path}/batches", json=BASE), 404).type == "not_found_error"
    assert failure(http.get(path), 405).type == "invalid_request_error"


@pytest.mark.parametrize(
    ("status", "kind"),
    [(413, "invalid_request_error"), (429, "rate_limit_error"), (503, "overloaded_error"), (504, "timeout_error")],
)
def test_the_servers_troubles_have_anthropics_names(status, kind):
    assert strictly(ErrorResponse, ERRORS.body(Failure(status, "a", "Trouble."))).error.type == kind


def test_a_wrong_key_raises(puppet):
    with connect(puppet, "wrong") as stranger, pytest.raises(anthropic.AuthenticationError):
        stranger.messages.create(model="puppet", messages=HELLO, max_tokens=1)


def test_a_reply_that_fails_is_an_api_error(puppet):
    fields = failing_after("Sure")
    assert failure(puppet.http.post(PATH, json=BASE | fields), 500).type == "api_error"
    texts = []
    with (
        connect(puppet) as client,
        client.messages.stream(model="puppet", messages=HELLO, max_tokens=6, extra_body=fields) as stream,
        pytest.raises(anthropic.APIStatusError) as raised,
    ):
        texts.extend(stream.text_stream)
    assert (texts, raised.value.type) == (["Sure"], "api_error")
