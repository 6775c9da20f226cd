"""The methods, called with plain grpcio."""

import json
import math
import re

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from openllm.server import limits
from tests.support.checkout import ROOT
from tests.support.grpc_server import SHORT, pb, refusal
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.program import openllm
from tests.support.wire import HELLO

GREEDY = {"temperature": 0, "max_new_tokens": 12}
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red"]}}, "required": ["colour"]}
TOOLS = json.dumps([{"type": "function", "function": {"name": "paint", "parameters": COLOUR}}])


def test_a_stream_joins_to_the_plain_reply_and_says_the_prompt_once(grpc_server):
    request = pb.GenerateRequest(prompt=STORY_PROMPT, config=GREEDY | {"logprobs": 2, "prompt_logprobs": 0})
    whole = grpc_server.stub.Generate(request)
    first, *rest = deltas = list(grpc_server.stub.GenerateStream(request))
    assert whole.outputs[0].text == "".join(delta.outputs[0].text for delta in deltas) == STORY_GREEDY
    assert [delta.finished for delta in deltas] == [False] * len(rest) + [True]
    assert (first.prompt, first.prompt_token_ids) == (STORY_PROMPT, whole.prompt_token_ids)
    assert not any(delta.prompt or delta.prompt_token_ids for delta in rest)
    assert [list(row.token_ids) for row in whole.prompt_logprobs] == [[], *([i] for i in whole.prompt_token_ids[1:])]
    best = [max(zip(row.logprobs, row.token_ids, strict=True))[1] for row in whole.outputs[0].logprobs]
    assert best == whole.outputs[0].token_ids


def test_a_chat_has_choices_logprobs_and_one_usage(grpc_server):
    config = {"n": 2, "seed": 7, "temperature": 1, "max_new_tokens": 3, "ignore_eos": True, "logprobs": 0}
    request = pb.ChatRequest(conversation={"messages": HELLO}, config=config)
    whole, deltas = grpc_server.stub.Chat(request), list(grpc_server.stub.ChatStream(request))
    assert [(choice.index, len(choice.logprobs)) for choice in whole.choices] == [(0, 3), (1, 3)]
    for choice in whole.choices:
        assert "".join(d.choices[0].text for d in deltas if d.choices[0].index == choice.index) == choice.text
    assert [delta.usage.completion_tokens for delta in deltas if delta.HasField("usage")] == [6]
    assert (whole.usage.completion_tokens, whole.usage.prompt_tokens) == (6, deltas[-1].usage.prompt_tokens)


def test_a_tool_call_goes_back_into_the_conversation_as_it_came(grpc_server):
    conversation = pb.Conversation(messages=HELLO, tools_json=TOOLS)
    config = {"temperature": 0, "max_new_tokens": 60}
    request = pb.ChatRequest(
        conversation=conversation, config=config, tool_choice="required", parallel_tool_calls=False
    )
    first, *rest = [call for delta in grpc_server.stub.ChatStream(request) for call in delta.choices[0].tool_calls]
    assert (first.name, {call.name + call.id for call in rest}) == ("paint", {""})
    first.arguments += "".join(call.arguments for call in rest)
    conversation.messages.add(role="assistant", tool_calls=[first])
    conversation.messages.add(role="tool", content="It is dry.", tool_call_id=first.id)
    assert re.search(r'paint.*"colour": "red".*It is dry', grpc_server.stub.RenderChat(conversation).prompt, re.DOTALL)


def test_embed_and_rerank(grpc_server):
    [vector] = grpc_server.stub.Embed(pb.EmbedRequest(texts=["cat " * 900], truncate=True, dimensions=8)).embeddings
    assert (len(vector.values), math.hypot(*vector.values)) == (8, pytest.approx(1))
    request = pb.RerankRequest(query="What do cats eat?", documents=["Tax is due in May.", "Cats eat fish."])
    assert [result.index for result in grpc_server.stub.Rerank(request).results] == [1, 0]


def test_health_and_reflection(grpc_server):
    check = health_pb2_grpc.HealthStub(grpc_server.channel()).Check
    for name in ("", "openllm.v1.OpenLLM"):
        assert check(health_pb2.HealthCheckRequest(service=name)).status == health_pb2.HealthCheckResponse.SERVING
    refusal(check, health_pb2.HealthCheckRequest(service="other"), StatusCode.NOT_FOUND)
    database = ProtoReflectionDescriptorDatabase(grpc_server.channel())
    pool = DescriptorPool(database)
    methods = {name: list(pool.FindServiceByName(name).methods_by_name) for name in database.get_services()}
    assert methods["openllm.v1.OpenLLM"] == list(pb.DESCRIPTOR.services_by_name["OpenLLM"].methods_by_name)
    assert "Check" in methods["grpc.health.v1.Health"]


def generation(prompt="a", **config):
    return "GenerateStream", pb.GenerateRequest(prompt=prompt, config=config)


def chat(messages, **fields):
    return "ChatStream", pb.ChatRequest(conversation={"messages": messages}, **fields)


IMAGE = json.dumps({"content": [{"type": "image_url"}]})
BAD_REQUESTS = {
    "a prompt beyond the context": (*generation("word " * 9000), "context_length_exceeded", "prompt"),
    "a 5 MB prompt": (*generation("a" * 5_000_000), "context_length_exceeded", "prompt"),
    "NaN": (*generation(temperature=math.nan), "invalid_value", "temperature"),
    "a million choices": (*generation(n=10**6), "invalid_value", "n"),
    "too many logprobs": (*generation(logprobs=21), "invalid_value", "logprobs"),
    "too many stops": (*generation(stop=["a"] * 65), "invalid_value", "stop"),
    "a token beyond the vocabulary": (*generation(logit_bias={49152: 1}), "invalid_value", "logit_bias"),
    "deep JSON": (*generation(extra_json="[" * 10_000), "invalid_value", "extra_json"),
    "JSON of another kind": (*generation(extra_json="[]"), "invalid_value", "extra_json"),
    "a setting given twice": (*generation(n=1, extra_json='{"n": 2}'), "invalid_value", "n"),
    "a keyword of the library": (*generation(extra_json='{"request_id": "x"}'), "invalid_value", "request_id"),
    "a name that is not ASCII": (*generation(extra_json='{"é\\n": 1}'), "invalid_value", "%C3%A9%0A"),
    "a retired setting": (*generation(extra_json='{"use_cache": false}'), "unsupported_parameter", "use_cache"),
    "a huge schema": (*generation(response_format_json=json.dumps("a" * 2**19)), "invalid_value", "response_format"),
    "no messages": (*chat([]), "invalid_value", "messages"),
    "too many messages": (*chat([{}] * 9000), "invalid_value", "messages"),
    "JSON of too many parts": (*chat([{"extra_json": json.dumps([[]] * 2**17)}] * 2), "invalid_value", "messages"),
    "no role": (*chat([{"content": "a"}]), "invalid_value", "messages[0].role"),
    "an image": (*chat([{"role": "user", "extra_json": IMAGE}]), "unsupported_parameter", "messages"),
    "an unknown tool choice": (*chat(HELLO, tool_choice="maybe"), "invalid_value", "tool_choice"),
    "nothing to embed": ("Embed", pb.EmbedRequest(), "invalid_value", "texts"),
    "too much to embed": ("Embed", pb.EmbedRequest(texts=["a"] * 3000), "invalid_value", "texts"),
    "no dimensions": ("Embed", pb.EmbedRequest(texts=["a"], dimensions=0), "invalid_value", "dimensions"),
    "nothing to rank": ("Rerank", pb.RerankRequest(query="a"), "invalid_value", "documents"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_refused_by_name_before_any_message(grpc_server, case):
    method, request, code, param = BAD_REQUESTS[case]
    message, trailers = refusal(getattr(grpc_server.stub, method), request, StatusCode.INVALID_ARGUMENT)
    assert (trailers["openllm-error-code"], trailers["openllm-error-param"]) == (code, param)
    assert "\n" not in message


def test_an_error_that_quotes_much_text_keeps_its_status(grpc_server):
    request = pb.GenerateRequest(prompt="a", adapter_name="猫" * 20_000)
    assert "猫猫" in refusal(grpc_server.stub.Generate, request, StatusCode.NOT_FOUND)[0]


def test_what_is_no_request_is_refused(grpc_server):
    channel, path = grpc_server.channel(), "/openllm.v1.OpenLLM/Generate"
    assert "GenerateRequest" in refusal(channel.unary_unary(path), b"\x0a\x01\xff", StatusCode.INVALID_ARGUMENT)[0]
    assert "no message" in refusal(channel.stream_unary(path), iter([]), StatusCode.INVALID_ARGUMENT)[0]
    refusal(channel.unary_unary(f"{path}Twice"), b"", StatusCode.UNIMPLEMENTED)
    too_large = pb.GenerateRequest(prompt="a" * limits.MAX_BODY_BYTES)
    assert str(limits.MAX_BODY_BYTES) in refusal(grpc_server.stub.Generate, too_large, StatusCode.RESOURCE_EXHAUSTED)[0]
    assert grpc_server.stub.Generate(SHORT).finished
    assert "Traceback" not in grpc_server.log()


def test_a_call_is_one_line_in_the_log_with_its_id_and_without_its_text(grpc_server):
    labels = {"route": "/openllm.v1.OpenLLM/Generate", "status": "200"}
    before = grpc_server.metric("openllm_requests_total", **labels)
    reply, call = grpc_server.stub.Generate.with_call(pb.GenerateRequest(prompt="a secret", config=SHORT.config))
    assert dict(call.trailing_metadata())["x-request-id"] == reply.request_id
    [line] = [line for line in grpc_server.log().splitlines() if reply.request_id in line]
    assert re.search(r"gRPC /openllm.v1.OpenLLM/Generate 200 .* completion_tokens=2$", line)
    assert "secret" not in grpc_server.log()
    assert grpc_server.metric("openllm_requests_total", **labels) == before + 1


def test_the_commands_call_it(grpc_server):
    server = ["--server-type", "grpc", "--endpoint", grpc_server.address]
    settings = ["--sampling-params", "temperature=0", "--sampling-params", "max-tokens=12"]
    assert openllm("query", STORY_PROMPT, *settings, *server).ok == STORY_GREEDY + "\n"
    assert len(json.loads(openllm("embed", "a cat", "--output", "json", *server).ok)["embeddings"][0]) == 384


def test_the_examples_in_the_docs_run(grpc_server, capsys):
    page = (ROOT / "docs/reference/grpc.md").read_text(encoding="utf-8")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("localhost:3000", grpc_server.address.removeprefix("http://")), {})
    assert capsys.readouterr().out.splitlines() == [SMOLLM, STORY_GREEDY, STORY_GREEDY]
