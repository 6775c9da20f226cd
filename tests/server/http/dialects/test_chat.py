import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk, completion_create_params

from openllm.server.http.dialects.chat import ChatRequest
from tests.support.models import SMOLLM
from tests.support.puppet import CONTEXT_LENGTH
from tests.support.wire import HELLO, events, refusal, strictly

PATH = "/v1/chat/completions"
BASE = {"model": SMOLLM, "messages": HELLO, "max_tokens": 6, "temperature": 0}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "clock")]
CLOCK = {"type": "function", "function": {"name": "clock"}}

HARMLESS = {
    "metadata": {"a": "b"},
    "prediction": {"type": "content", "content": "Hi"},
    "prompt_cache_key": "a",
    "prompt_cache_options": {},
    "prompt_cache_retention": "24h",
    "safety_identifier": "a",
    "service_tier": "auto",
    "store": True,
    "user": "a",
}
REFUSED = {
    "audio": {"voice": "alloy", "format": "wav"},
    "chat_template": "{{ messages }}",
    "function_call": {"name": "clock"},
    "functions": [{"name": "clock"}],
    "guided_json": CITY,
    "include_stop_str_in_output": True,
    "modalities": ["text", "audio"],
    "moderation": {"model": "a"},
    "truncate_prompt_tokens": 5,
    "web_search_options": {},
}


def chat(server, **fields):
    response = server.http.post(PATH, json=BASE | fields)
    assert response.status_code == 200, response.text
    return strictly(ChatCompletion, response.json())


def chunks(server, **fields):
    response = server.http.post(PATH, json=BASE | fields | {"stream": True})
    return [strictly(ChatCompletionChunk, event) for event in events(response)]


def text_of(stream, index=0):
    return "".join(choice.delta.content or "" for chunk in stream for choice in chunk.choices if choice.index == index)


@pytest.fixture(scope="module")
def greeting(server):
    return chat(server).choices[0].message.content


def test_streamed_and_plain_agree(server):
    plain = chat(server)
    *stream, last = chunks(server, stream_options={"include_usage": True})
    assert text_of(stream) == plain.choices[0].message.content != ""
    assert stream[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in stream] == [None] * (len(stream) - 1) + ["length"]
    assert plain.choices[0].finish_reason == "length"
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (plain.usage.prompt_tokens, 6)
    assert plain.usage.total_tokens == plain.usage.prompt_tokens + 6
    assert len({chunk.id for chunk in [*stream, last]}) == 1


def test_a_stream_has_no_usage_unless_asked(server):
    assert all(chunk.usage is None and chunk.choices for chunk in chunks(server))


def test_with_usage_every_other_chunk_has_a_null_one(server):
    *stream, _ = events(server.http.post(PATH, json=BASE | {"stream": True, "stream_options": {"include_usage": True}}))
    assert {chunk["usage"] for chunk in stream} == {None}


def test_an_earlier_refusal_is_what_the_assistant_said(server):
    messages = [*HELLO, {"role": "assistant", "content": None, "refusal": "I will not."}, *HELLO]
    assert "assistant\nI will not." in server.http.post("/v1/helpers/messages", json={"messages": messages}).text


def test_the_openai_package_streams_with_its_helper(client, greeting):
    with client.chat.completions.stream(**BASE) as stream:
        assert "".join(event.delta for event in stream if event.type == "content.delta") == greeting


def test_each_field_of_openai_is_honoured_harmless_or_refused():
    fields = completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
    assert fields - ChatRequest.model_fields.keys() - HARMLESS.keys() - REFUSED.keys() == set()


def test_null_is_absent_and_extras_are_harmless(server, greeting):
    nulls = dict.fromkeys([*ChatRequest.model_fields, *REFUSED, *HARMLESS])
    neutral = {"modalities": ["text"], "verbosity": "low", "tools": [], "stop": [], "top_k": -1, "n": 1.0}
    for fields in (nulls | BASE, HARMLESS | {"a_later_option": 1, "model_dump": 1, "refused": 1}, neutral):
        assert chat(server, **fields).choices[0].message.content == greeting


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_honoured_is_refused_by_name(server, name):
    error = refusal(server.http.post(PATH, json=BASE | {name: REFUSED[name]}))
    assert (error.param, error.code) == (name, "unsupported_parameter")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": "warm"}, "temperature"),
        ({"temperature": 2.5}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": -2}, "max_tokens"),
        ({"n_predict": 0}, "n_predict"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "json_schema"),
        ({"response_format": {"type": "json_object", "schema": 7}}, "response_format"),
        ({"n": 0}, "n"),
        ({"n": True}, "n"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"stop": ["a", 1]}, "stop[1]"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"content": "Hi"}]}, "messages[0].role"),
        ({"messages": [*HELLO, {"role": "wizard", "content": "Hi"}]}, "messages[1].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}]}, "messages"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools"),
        ({"tool_choice": CLOCK}, "tool_choice"),
        ({"response_format": {"type": "poem"}}, "response_format"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs"),
        ({"structured_outputs": {"regex": "a"}, "response_format": {"type": "json_object"}}, "structured_outputs"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_value_is_named(server, fields, param, stream):
    assert refusal(server.http.post(PATH, json=BASE | fields | {"stream": stream})).param == param


def test_an_unknown_model_is_not_found(client):
    with pytest.raises(openai.NotFoundError, match=SMOLLM):
        client.chat.completions.create(**BASE | {"model": "gpt-4"})


def test_text_parts_equal_a_string(server, greeting):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    assert chat(server, messages=[{"role": "user", "content": parts}]).choices[0].message.content == greeting


def test_seeded_choices_differ_and_repeat(server):
    fields = {"n": 4, "seed": 7, "temperature": 1}
    plain, stream = chat(server, **fields), chunks(server, **fields)
    texts = [choice.message.content for choice in plain.choices]
    assert [choice.index for choice in plain.choices] == [0, 1, 2, 3]
    assert len(set(texts)) > 1
    assert [text_of(stream, index) for index in range(4)] == texts
    assert plain.usage.prompt_tokens == chat(server).usage.prompt_tokens


def test_max_completion_tokens_wins_and_our_own_fields_are_heard(server, greeting):
    assert chat(server, max_completion_tokens=2).usage.completion_tokens == 2
    first = server.http.post("/tokenize", json={"prompt": greeting}).json()["tokens"][0]
    assert chat(server, suppress_tokens=[first]).choices[0].message.content != greeting


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        (PATH, {"max_tokens": 32000}),
        (PATH, {"max_completion_tokens": -1}),
        (PATH, {"n_predict": -1, "n": 2}),
        ("/v1/completions", {"n_predict": -1}),
        ("/v1/responses", {"max_output_tokens": 32000}),
        ("/v1/responses", {"max_output_tokens": -1}),
    ],
)
def test_a_large_limit_or_none_fills_the_context(puppet, path, limit):
    text = " cat" * (CONTEXT_LENGTH - 60)
    body = {"messages": [{"role": "user", "content": text}], "prompt": text, "ignore_eos": True, "stop": []}
    if path == "/v1/responses":
        body["input"] = body.pop("prompt")
    usage = puppet.http.post(path, json=body | limit).raise_for_status().json()["usage"]
    num_read = usage.get("prompt_tokens") or usage["input_tokens"]
    assert usage["total_tokens"] == num_read + (CONTEXT_LENGTH - num_read) * limit.get("n", 1)


def test_our_own_name_for_the_limit_must_fit_as_in_the_library(puppet):
    error = refusal(puppet.http.post(PATH, json={"messages": HELLO, "max_new_tokens": 32000}))
    assert error.code == "context_length_exceeded"


def test_a_seed_of_minus_one_is_random(puppet):
    def texts(seed):
        fields = {"model": None, "seed": seed, "temperature": 2, "ignore_eos": True, "max_tokens": 20}
        return {chat(puppet, **fields).choices[0].message.content for _ in range(3)}

    assert len(texts(-2)) == 1 < len(texts(-1))


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"grammar": 'root ::= "up"'}, "up"),
        ({"json_schema": {"const": 7}, "grammar": ""}, "7"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, "7"),
        ({"response_format": {"type": "json_schema", "schema": {"const": 7}}}, "7"),
    ],
)
def test_llama_servers_constraints(server, fields, text):
    assert chat(server, **fields).choices[0].message.content == text


def test_llama_servers_names_for_the_limit_and_the_penalty(server, greeting):
    assert chat(server, max_tokens=None, n_predict=2).usage.completion_tokens == 2
    theirs, ours = (chat(server, **{name: 9}).choices[0].message for name in ("repeat_penalty", "repetition_penalty"))
    assert theirs.content == ours.content != greeting


@pytest.mark.parametrize("num_top", [0, 3])
def test_logprobs_spell_the_text(server, greeting, num_top):
    fields = {"logprobs": True, "top_logprobs": num_top}
    plain = chat(server, **fields).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in plain).decode() == greeting
    for entry in plain:
        assert len(entry.top_logprobs) == num_top
        assert all(top.logprob <= entry.logprob <= 0 for top in entry.top_logprobs)
    streamed = [entry for chunk in chunks(server, **fields)[1:] for entry in chunk.choices[0].logprobs.content]
    assert [entry.token for entry in streamed] == [entry.token for entry in plain]


def test_a_second_turn_reports_its_cached_tokens(server):
    messages = [{"role": "user", "content": "Tell me of the sea, " * 10}]
    first, second = (chat(server, messages=messages, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 48 <= second.prompt_tokens_details.cached_tokens


def test_parse_gives_an_instance(client):
    class Verdict(pydantic.BaseModel):
        is_friendly: bool

    reply = client.chat.completions.parse(**BASE | {"max_tokens": 60}, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("structure", "allowed"),
    [
        ({"choice": ["a.b", "c+d"]}, ["a.b", "c+d"]),
        ({"regex": "x[12]"}, ["x1", "x2"]),
        ({"grammar": 'start: "up" | "down"'}, ["up", "down"]),
        ({"json": {"const": 7}}, ["7"]),
        ({"json": '{"const": 7}'}, ["7"]),
    ],
)
def test_structured_outputs(server, structure, allowed):
    assert chat(server, structured_outputs=structure, max_tokens=20).choices[0].message.content in allowed


@pytest.mark.parametrize("schema", [{"type": "string", "pattern": "("}, "{not json"])
def test_a_schema_that_cannot_be_enforced_is_refused(server, schema):
    refusal(server.http.post(PATH, json=BASE | {"structured_outputs": {"json": schema}, "stream": True}))


def test_a_named_tool_is_called_and_its_result_taken(client, server):
    choice = chat(server, tools=TOOLS, tool_choice=CLOCK, max_tokens=60).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "clock")
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "noon"}]
    assert client.chat.completions.create(**BASE | {"messages": history}, tools=TOOLS, tool_choice="none").choices


def test_a_streamed_call_gives_its_id_and_name_once(server):
    stream = chunks(server, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_tokens=60)
    first, *rest = [piece for chunk in stream for piece in chunk.choices[0].delta.tool_calls or ()]
    assert (first.index, first.type) == (0, "function")
    assert first.id and first.function.name in ("weather", "clock")
    assert rest and all((piece.index, piece.id, piece.function.name) == (0, None, None) for piece in rest)
    assert json.loads("".join(piece.function.arguments for piece in [first, *rest])).keys() == {"city"}
    assert stream[-1].choices[0].finish_reason == "tool_calls"
