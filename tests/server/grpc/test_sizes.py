import pytest
from grpc import StatusCode

from tests.support.grpc_server import pb, refusal


def test_a_reply_over_the_cap_is_refused(grpc_server):
    request = pb.GenerateRequest(prompt="a", config={"n": 128, "logprobs": 20, "max_new_tokens": 400})
    assert (
        "Keep max_tokens to 390 tokens" in refusal(grpc_server.stub.Generate, request, StatusCode.INVALID_ARGUMENT)[0]
    )


def test_a_long_prompts_logprobs_arrive_plain_and_streamed(grpc_server):
    request = pb.GenerateRequest(prompt="one two " * 20, config={"prompt_logprobs": 2, "max_new_tokens": 1})
    (streamed,), plain = grpc_server.stub.GenerateStream(request), grpc_server.stub.Generate(request)
    assert streamed.prompt_logprobs == plain.prompt_logprobs
    assert len(plain.prompt_logprobs) == len(plain.prompt_token_ids) > 40


@pytest.mark.parametrize(("text", "cause"), [('{"stop": "\\ud83d"}', "half an emoji"), ("{,}", "is not JSON")])
def test_json_in_a_field_is_refused_by_its_cause(grpc_server, text, cause):
    request = pb.GenerateRequest(prompt="a", config={"extra_json": text})
    message, _ = refusal(grpc_server.stub.Generate, request, StatusCode.INVALID_ARGUMENT)
    assert message.startswith("extra_json") and cause in message and "levels" not in message
