import json
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent, response_create_params

from openllm.server.http.dialects.responses_input import History
from openllm.server.http.dialects.responses_request import ResponseRequest
from tests.support.models import SMOLLM
from tests.support.puppet import (
    CITY,
    CLOCK_CALL,
    END,
    PATCH_CALL,
    SEARCH_CALL,
    THOUGHT,
    WEATHER_CALL,
    failing_after,
    named_events,
    saying,
)
from tests.support.server import PATIENCE
from tests.support.wire import HELLO, KEY, refusal, strictly

PATH = "/v1/responses"
BASE = {"input": "Hello", "max_output_tokens": 6, "temperature": 0}
TOOLS = [{"type": "function", "name": name, "parameters": CITY} for name in ("weather", "clock")]
CLOCK = {"type": "function", "name": "clock"}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)

HARMLESS = {
    "access_programs": {"cyber": "standard"},
    "background_options": {"completion_window": "soonest"},
    "image": {"context_compression": "auto"},
    "max_tool_calls": 1,
    "prompt_cache_key": "a",
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "service_tier": "auto",
    "storage_routing": {"routing_key": "a"},
    "user": "a",
}
REFUSED = {
    "background": True,
    "context_management": [{"type": "compaction"}],
    "conversation": "conv_1",
    "moderation": {"model": "a"},
    "n": 2,
    "prompt": {"id": "pmpt_1"},
    "truncation": "auto",
}


class Verdict(pydantic.BaseModel):
    mood: Literal["warm", "cold"]


def connect(server):
    return openai.OpenAI(base_url=f"{server.address}/v1", api_key=KEY, max_retries=0, timeout=PATIENCE)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def greeting(server):
    body = {"messages": HELLO, "max_tokens": 6, "temperature": 0}
    return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]


def respond(server, **fields):
    response = server.http.post(PATH, json=BASE | fields)
    assert response.status_code == 200, response.text
    return strictly(Response, response.json())


def stream(server, **fields):
    events = named_events(server.http.post(PATH, json=BASE | fields | {"stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    return [EVENT.validate_json(json.dumps(event), strict=True) for event in events]


def gist(item):
    if item.type == "function_call":
        return item.name, item.arguments, item.status
    if item.type == "custom_tool_call":
        return item.name, item.input, item.status
    return item.type, "".join(part.text for part in item.content), item.status


def both_ways(server, **fields):
    """The plain response, after checking that each telling of it in a stream agrees."""
    plain, events = respond(server, **fields), stream(server, **fields)
    final = events[-1].response
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    assert events[-1].type == f"response.{plain.status}"
    assert list(map(gist, final.output)) == list(map(gist, plain.output))
    assert final.usage.total_tokens == plain.usage.total_tokens
    assert [event.item for event in events if event.type == "response.output_item.done"] == final.output
    for index, item in enumerate(final.output):
        own = [event for event in events if getattr(event, "item_id", None) == item.id]
        assert {event.output_index for event in own} == {index}
        assert "".join(event.delta for event in own if event.type.endswith(".delta")) == gist(item)[1]
    return plain


def test_a_cut_reply_equals_the_chats_and_is_incomplete(server, greeting):
    response = both_ways(server)
    assert (response.output_text, response.model, response.usage.output_tokens) == (greeting, SMOLLM, 6)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_the_events_of_thinking_text_and_a_call_come_in_openais_order(puppet):
    events = stream(puppet, tools=TOOLS, **saying(*THOUGHT, "Sure", *CLOCK_CALL, END))
    assert [event.type.removeprefix("response.") for event in events] == [
        *["created", "in_progress"],
        *["output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "content_part.added", "output_text.delta", "output_text.done"],
        *["content_part.done", "output_item.done"],
        *["output_item.added", "function_call_arguments.delta", "function_call_arguments.done", "output_item.done"],
        "completed",
    ]
    assert (events[8].item.content, events[9].part.text, events[14].item.arguments) == ([], "", "")


def test_thinking_text_and_parallel_calls_are_items_of_their_own(puppet):
    fields = {"tools": TOOLS, "max_output_tokens": 9, **saying(*THOUGHT, "Sure", *WEATHER_CALL, *CLOCK_CALL, END)}
    response = both_ways(puppet, **fields)
    assert list(map(gist, response.output)) == [
        ("reasoning", "Hmm", "completed"),
        ("message", "Sure", "completed"),
        ("weather", '{"days":2,"city":"Oslo"}', "completed"),
        ("clock", "{}", "completed"),
    ]
    assert (response.usage.output_tokens, response.usage.output_tokens_details.reasoning_tokens) == (8, 3)
    assert len({item.id for item in response.output}) == 4
    assert len(respond(puppet, **fields, parallel_tool_calls=False).output) == 3
    assert gist(both_ways(puppet, **fields | {"max_output_tokens": 5}).output[-1])[::2] == ("weather", "incomplete")
    with connect(puppet) as client, client.responses.stream(model="puppet", input="Hello", extra_body=fields) as events:
        assert list(map(gist, events.get_final_response().output)) == list(map(gist, response.output))


def test_an_empty_reply_is_an_empty_message(puppet):
    assert list(map(gist, both_ways(puppet, **saying(END)).output)) == [("message", "", "completed")]


def test_parse_and_the_stream_helper_give_an_instance(client):
    request = BASE | {"model": SMOLLM, "max_output_tokens": 30, "text_format": Verdict}
    parsed = client.responses.parse(**request).output_parsed
    with client.responses.stream(**request) as events:
        snapshots = [event.snapshot for event in events if event.type == "response.output_text.delta"]
        assert events.get_final_response().output_parsed == parsed == Verdict.model_validate_json(snapshots[-1])


def test_json_object(server):
    assert respond(server, text={"format": {"type": "json_object"}}, max_output_tokens=1).output_text.startswith("{")


def test_a_forced_call_is_parsed_and_its_result_taken(client):
    request = {"model": SMOLLM, "temperature": 0, "tools": [openai.pydantic_function_tool(Verdict)]}
    first = client.responses.parse(**request, input=HELLO, tool_choice={"type": "function", "name": "Verdict"})
    (call,) = first.output
    assert isinstance(call.parsed_arguments, Verdict)
    history = [*HELLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": "Noted."}]
    second = client.responses.parse(**request, input=history, max_output_tokens=1)
    assert second.usage.input_tokens > first.usage.total_tokens
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_allowed_tools_narrow_the_choice(server):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}
    response = respond(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=40)
    assert [item.name for item in response.output] == ["clock"]
    assert response.tool_choice.model_dump() == choice


def messages_of(body):
    request = ResponseRequest.model_validate(body)
    return request.messages(request.history(History()))


def test_items_become_the_turns_of_a_chat():
    def thought(text):
        return {"type": "reasoning", "id": "rs_1", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}

    def call(call_id):
        return {"id": call_id, "type": "function", "function": {"name": "clock", "arguments": "{}"}}

    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "Hel"}, {"type": "input_text", "text": "lo"}]},
        thought("Old"),
        {"type": "message", "role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        {"type": None, "role": "user", "content": "Please"},
        thought("New"),
        {"role": "assistant", "content": [{"type": "output_text", "text": "Yes.", "annotations": []}]},
        *({"type": "function_call", "call_id": name, "name": "clock", "arguments": "{}"} for name in "ab"),
        {"type": "function_call_output", "call_id": "a", "output": "noon"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "night"}]},
    ]
    body = {"instructions": "Be brief.", "input": items}
    assert messages_of(body) == [
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "No.", "reasoning_content": "Old"},
        {"role": "user", "content": "Please"},
        {"role": "assistant", "content": "Yes.", "reasoning_content": "New", "tool_calls": [call("a"), call("b")]},
        {"role": "tool", "content": "noon", "tool_call_id": "a"},
        {"role": "tool", "content": "night", "tool_call_id": "b"},
    ]
    recent = messages_of(body | {"reasoning": {"context": "current_turn"}})
    assert [message["reasoning_content"] for message in recent if "reasoning_content" in message] == ["New"]


PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "a+"}}
FILES = {"type": "namespace", "name": "files", "description": "They act on files.", "tools": [PATCH, TOOLS[0]]}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find a tool.", "parameters": CITY}


def tools_of(body):
    request = ResponseRequest.model_validate(BASE | body)
    offers = request.offers(request.history(History()))
    return {tool["function"]["name"]: tool["function"] for tool in request.conversation_options(offers)["tools"]}


def test_every_callable_tool_becomes_a_function_and_hosted_ones_are_left_out(puppet):
    tools = [CLOCK | {"strict": True}, PATCH, FILES, SEARCH, {"type": "web_search"}]
    functions = tools_of({"tools": tools})
    assert list(functions) == ["clock", "patch", "files__patch", "files__weather", "tool_search"]
    assert functions["clock"]["strict"] is True
    assert "a+" in functions["patch"]["parameters"]["properties"]["input"]["description"]
    assert FILES["description"] in functions["files__patch"]["description"]
    response = respond(
        puppet, tools=[PATCH, {"type": "web_search"}, {"type": "tool_search"}], text={"verbosity": "low"}
    )
    assert ([tool.type for tool in response.tools], response.text.verbosity) == (["custom"], "low")


def test_a_custom_call_goes_back_as_one_and_is_taken_again(puppet):
    response = both_ways(puppet, tools=[PATCH], **saying(*PATCH_CALL, END))
    (call,) = response.output
    assert (call.type, call.input) == ("custom_tool_call", 'a\n"b"')
    assert gist(both_ways(puppet, tools=[PATCH], max_output_tokens=1, **saying(*PATCH_CALL)).output[0]) == (
        "patch",
        "a\n",
        "incomplete",
    )
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": [{"type": "input_file"}]}
    said, heard = messages_of({"input": [call.to_dict(), result]})
    assert said["tool_calls"][0]["function"] == {"name": "patch", "arguments": {"input": call.input}}
    assert heard["tool_call_id"] == call.call_id and "left out" in heard["content"]


@pytest.mark.parametrize("choice", [{"type": "function", "name": "weather"}, {"type": "custom", "name": "patch"}])
def test_a_call_in_a_namespace_names_it_apart(server, choice):
    fields = {"tools": [FILES], "tool_choice": choice | {"namespace": "files"}, "max_output_tokens": 40}
    (call,) = both_ways(server, **fields).output
    assert (call.name, call.namespace) == (choice["name"], "files")
    (said,) = messages_of({"input": [call.to_dict()]})
    assert said["tool_calls"][0]["function"]["name"] == f"files__{call.name}"


def test_the_clients_tool_search_is_called_and_what_it_finds_is_offered(puppet):
    fields = {"tools": [SEARCH], **saying(*SEARCH_CALL, END)}
    first = respond(puppet, **fields)
    (call,) = first.output
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"city": "Oslo"})
    assert stream(puppet, **fields)[-2].item.arguments == call.arguments
    found = {"type": "tool_search_output", "call_id": call.call_id, "tools": [PATCH]}
    assert list(tools_of({"tools": [SEARCH], "input": [call.to_dict(), found, found]})) == ["tool_search", "patch"]
    second = respond(puppet, input=[found], previous_response_id=first.id)
    third = respond(puppet, previous_response_id=second.id, **saying(*PATCH_CALL, END))
    assert third.output[0].type == "custom_tool_call"


@pytest.mark.parametrize("tokens", [[END], [*THOUGHT, END], WEATHER_CALL[:1], [*THOUGHT, "Sure", *CLOCK_CALL, END]])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_previous_response_stands_for_its_input_and_output(puppet, tokens, is_streamed):
    fields = {"tools": TOOLS, "instructions": "Be very kind.", "max_output_tokens": len(tokens), **saying(*tokens)}
    first = stream(puppet, **fields)[-1].response if is_streamed else respond(puppet, **fields)
    second = respond(puppet, previous_response_id=first.id)
    third = respond(puppet, previous_response_id=second.id)
    history = [*HELLO]
    for earlier, later in [(first, second), (second, third)]:
        history += [*(item.to_dict() for item in earlier.output), *HELLO]
        assert later.previous_response_id == earlier.id
        assert later.usage.input_tokens == respond(puppet, input=history).usage.input_tokens


def test_a_response_is_kept_only_for_its_key_and_only_if_it_may_be(guarded):
    def go_on(response, key=KEY):
        body = BASE | {"previous_response_id": response.id}
        return guarded.http.post(PATH, json=body, headers={"Authorization": f"Bearer {key}"})

    kept, unkept = respond(guarded), respond(guarded, store=False)
    assert (kept.store, unkept.store, go_on(kept).status_code) == (True, False, 200)
    for answer in (go_on(kept, "second-key"), go_on(unkept)):
        assert refusal(answer).code == "previous_response_not_found"


def test_the_effort_reaches_the_template_as_a_chats_does(puppet):
    counts = []
    for effort in (None, "none", "medium"):
        chat = puppet.http.post("/v1/chat/completions", json={"messages": HELLO, "reasoning_effort": effort}).json()
        counts.append(respond(puppet, reasoning={"effort": effort, "summary": "auto"}).usage.input_tokens)
        assert counts[-1] == chat["usage"]["prompt_tokens"]
    assert len(set(counts)) == 3


def test_logprobs_spell_the_text_and_not_the_thinking(puppet):
    fields = {"max_output_tokens": 9, **saying(*THOUGHT, "Sure", "<0xC3>", "<0xA9>", END)}
    assert respond(puppet, **fields).output[1].content[0].logprobs == []
    for asking, num_top in [({"include": ["message.output_text.logprobs"]}, 0), ({"top_logprobs": 2}, 2)]:
        (part,) = respond(puppet, **fields, **asking).output[1].content
        assert b"".join(bytes(entry.bytes) for entry in part.logprobs).decode() == part.text == "Sureé"
        assert {len(entry.top_logprobs) for entry in part.logprobs} == {num_top}
        deltas = [event for event in stream(puppet, **fields, **asking) if event.type == "response.output_text.delta"]
        assert [len(event.logprobs) for event in deltas] == [1, 2]


def test_the_servers_defaults_apply_and_the_request_is_repeated(puppet):
    response = respond(puppet, max_output_tokens=None, ignore_eos=True, metadata={"a": "b"}, instructions="Hm.")
    assert (response.usage.output_tokens, response.max_output_tokens, response.model) == (9, 9, "puppet")
    assert (response.temperature, response.top_p, response.metadata, response.instructions) == (0, 1, {"a": "b"}, "Hm.")


def test_each_field_of_openai_is_honoured_harmless_or_refused(server, greeting):
    fields = response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    assert fields - ResponseRequest.model_fields.keys() - HARMLESS.keys() - REFUSED.keys() == set()
    neutral = {"background": False, "truncation": "disabled", "include": ["reasoning.encrypted_content"], "tools": []}
    nulls = dict.fromkeys([*fields, *ResponseRequest.model_fields]) | BASE
    for given in (nulls, HARMLESS | neutral | {"a_later_option": 1, "messages": 1, "options": 1}):
        assert respond(server, **given).output_text == greeting


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({name: value}, name) for name, value in REFUSED.items()),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "a"}]}]}, "input"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input"),
        ({"tools": [*TOOLS, {"type": "local_shell"}]}, "tools"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"reasoning": {"mode": "pro"}}, "mode"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, fields, param):
    error = refusal(server.http.post(PATH, json=BASE | fields))
    assert (error.param, error.code) == (param, "unsupported_parameter")
    assert param in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": "word " * 9000}, "input"),
        ({"input": [{"role": "wizard", "content": "Hi"}]}, "input[0].role"),
        ({"input": [{"type": "function_call", "name": "a", "arguments": ""}]}, "input[0].call_id"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"temperature": "warm"}, "temperature"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0].name"),
        ({"tool_choice": CLOCK}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "namespace", "name": "a" * 257, "tools": TOOLS}]}, "tools[0].name"),
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "json_object"}}, "grammar": 'root ::= "a"'}, "text.format"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "string", "pattern": "("}}}}, "text.format"),
    ],
)
def test_a_bad_value_is_named_before_any_event(server, fields, param):
    assert refusal(server.http.post(PATH, json=BASE | fields | {"stream": True})).param == param


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        client.responses.create(**BASE, model="gpt-5")


def test_a_stream_that_fails_ends_with_an_error_and_what_it_had(puppet):
    *_, error, failed = stream(puppet, **failing_after("Sure"))
    assert (error.type, error.code, failed.type) == ("error", "generation_failed", "response.failed")
    assert (failed.response.status, failed.response.error.message) == ("failed", error.message)
    assert failed.response.output_text == "Sure"
    with connect(puppet) as client, pytest.raises(openai.APIError) as raised:
        list(client.responses.create(model="puppet", input="Hello", stream=True, extra_body=failing_after("Sure")))
    assert raised.value.code == "generation_failed"


def test_the_deepest_schema_that_a_body_may_hold_is_no_server_error(puppet):
    parameters = json.loads('{"a":' * 195 + "1" + "}" * 195)
    response = puppet.http.post(
        PATH, json=BASE | {"tools": [CLOCK | {"parameters": parameters}], "tool_choice": "none"}
    )
    assert response.json()["tools"][0]["parameters"] == parameters
