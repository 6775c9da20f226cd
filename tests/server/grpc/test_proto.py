"""The .proto file, what is made of it, and what must keep in step with it."""

import pytest

from openllm.server.grpc.methods import METHODS
from openllm.server.grpc.parsing import parse
from openllm.server.grpc.requests import read_conversation, read_fields
from openllm.server.limits import MAX_JSON_NODES
from openllm_client import grpc_requests
from openllm_client.proto import SERVICE, messages
from openllm_core import GenerationConfig
from openllm_core.exceptions import ValidationError
from openllm_core.settings import fields_of
from tools import proto


def test_the_generated_files_are_current():
    for name, content in proto.render().items():
        assert (proto.FOLDER / name).read_bytes() == content, "run `python tools/proto.py`"


def test_every_method_is_served_and_every_generation_setting_is_a_field():
    assert METHODS.keys() == set(SERVICE.methods_by_name)
    fields = set(messages.GenerationConfig.DESCRIPTOR.fields_by_name)
    assert fields == {*fields_of(GenerationConfig), "response_format_json", "extra_json"}


@pytest.mark.parametrize(
    "settings",
    [
        GenerationConfig().model_dump(),
        {"temperature": 0, "top_k": 0, "seed": 0, "logprobs": 0, "skip_special_tokens": False, "stop_token_ids": []},
        {"top_p": 0.1, "max_time": 1e-3, "logit_bias": {"7": -0.1}, "bad_words_ids": [[1, 2], [3]], "stop": "ab"},
        {"seed": 2**64 - 1, "top_k": 2**40, "max_tokens": "5", "do_sample": False},
        {"seed": -(2**63), "eos_token_id": 2},
    ],
)
def test_settings_arrive_exactly_as_they_were_given(settings):
    sent = grpc_requests.generate({"prompt": "", "llm_config": settings})
    arrived = read_fields(messages.GenerateRequest.FromString(sent.SerializeToString()).config)
    assert GenerationConfig.checked(arrived) == GenerationConfig.checked(settings)


def test_a_conversation_arrives_whole_and_a_schema_in_its_order():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    conversation = [
        {"role": "system", "content": "", "cache": True},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "ada"},
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "\u2028", "tool_call_id": "1"},
    ]
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": dict.fromkeys("zebra", True)}}}
    ]
    arrived = read_conversation(grpc_requests.conversation({"messages": conversation, "tools": tools}))
    conversation[1] |= {"content": "Hi"}
    assert (arrived.message_dicts(), arrived.tools) == (conversation, tools)
    assert list(arrived.tools[0]["function"]["parameters"]["properties"]) == list("zebra")


def test_a_large_message_of_every_wire_type_is_parsed():
    config = {"seed": -1, "top_p": 0.5, "logit_bias": {7: 1}, "bad_words_ids": [{"ids": [1, 300]}], "stop": ["a"]}
    data = messages.GenerateRequest(prompt="\n\0" * MAX_JSON_NODES, config=config).SerializeToString()
    data += b"\x7d1234" + b"\x7a\x01\xff"  # Fields of a later version.
    assert parse(data, messages.GenerateRequest.DESCRIPTOR) == messages.GenerateRequest.FromString(data)
    for ending in (b"\x12\x05\x08", b"\xff" * 11, b"\x0b"):
        with pytest.raises(ValidationError, match="not a valid"):
            parse(data + ending, messages.GenerateRequest.DESCRIPTOR)


@pytest.mark.parametrize(
    "fields",
    [
        {"conversation": {"messages": [{"tool_calls": [{}] * 512}] * 512}},
        {"config": {"bad_words_ids": [{"ids": [1] * 512}] * 512}},
    ],
    ids=["nested", "packed"],
)
def test_a_message_of_too_many_parts_is_refused(fields):
    with pytest.raises(ValidationError, match=f"limit of {MAX_JSON_NODES}"):
        parse(messages.ChatRequest(**fields).SerializeToString(), messages.ChatRequest.DESCRIPTOR)
