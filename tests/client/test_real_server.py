"""The contract of every client, against a real server. A new transport adds its clients to `SERVER_FIXTURES`."""

import asyncio
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from openllm_client import AsyncGrpcClient, AsyncHTTPClient, GrpcClient, HTTPClient
from openllm_core import AutoConfig
from openllm_core.exceptions import ContextLengthError, GenerationError, NotFoundError, ValidationError
from tests.support.clients import open_client
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT

SERVER_FIXTURES = {
    HTTPClient: "server",
    AsyncHTTPClient: "server",
    GrpcClient: "grpc_server",
    AsyncGrpcClient: "grpc_server",
}

GREEDY = {"temperature": 0, "max_new_tokens": 12}
HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture(params=SERVER_FIXTURES)
def client(request):
    server = request.getfixturevalue(SERVER_FIXTURES[request.param])
    with ExitStack() as stack:
        yield open_client(stack, request.param, server.address)


def test_health_and_metadata(client):
    client.wait_until_server_ready()
    assert client.health() is True
    assert (client.model_id, client.backend) == (SMOLLM, "pt")
    assert AutoConfig.for_model(client.model_name)["start_name"] == "smollm"
    assert client.configuration == json.loads(client.metadata.configuration)
    assert "temperature" in client.configuration["generation_config"]


def test_a_stream_joins_to_the_plain_reply(client):
    whole = client.generate(STORY_PROMPT, **GREEDY).outputs[0]
    deltas = list(client.generate_iterator(STORY_PROMPT, **GREEDY))
    assert whole.text == client.query(STORY_PROMPT, **GREEDY) == STORY_GREEDY
    assert "".join(chunk.text for chunk in client.generate_stream(STORY_PROMPT, **GREEDY)) == STORY_GREEDY
    assert [token_id for delta in deltas for token_id in delta.outputs[0].token_ids] == whole.token_ids
    assert (deltas[-1].finished, deltas[-1].outputs[0].finish_reason, whole.finish_reason) == (True, "length", "length")


@pytest.mark.parametrize(
    "llm_config", [GREEDY, {"generation_config": GREEDY}, AutoConfig.for_model("smollm", **GREEDY)], ids=type
)
def test_a_config_in_any_form_applies_and_keywords_win(client, llm_config):
    assert client.generate(STORY_PROMPT, llm_config, stop="young man, a y").outputs[0].text == ", I was a "
    assert client.generate(STORY_PROMPT, llm_config, max_tokens=3).outputs[0].text == ", I was"


def test_a_keyword_wins_over_its_alias_in_a_config(client):
    assert client.query(STORY_PROMPT, llm_config={"max_tokens": 12}, max_new_tokens=3, temperature=0) == ", I was"


def test_choices_and_logprobs_by_token_id(client):
    outputs = client.generate(STORY_PROMPT, n=2, seed=7, temperature=1, max_new_tokens=3, logprobs=1).outputs
    assert [output.index for output in outputs] == [0, 1]
    for output in outputs:
        chosen = [row[token_id] for token_id, row in zip(output.token_ids, output.logprobs, strict=True)]
        assert sum(chosen) == pytest.approx(output.cumulative_logprob, abs=1e-4)


def test_chat_is_the_template_then_generation(client):
    prompt = client.helpers.messages(HI, add_generation_prompt=True)
    assert prompt.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n")
    assert client.helpers.messages(HI, add_generation_prompt=False).endswith("Hi<|im_end|>\n")
    fields = {"max_new_tokens": 6, "min_new_tokens": 6, "temperature": 1, "seed": 1, "typical_p": 0.2}
    generated, reply = client.generate(prompt, **fields), client.chat(HI, **fields)
    deltas = list(client.chat_iterator(HI, **fields))
    assert reply.text == "".join(delta.text for delta in deltas) == generated.outputs[0].text
    assert reply.finish_reason == "length"
    for usage in (reply.usage, deltas[-1].usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(generated.prompt_token_ids), 6)
    assert deltas[-1].usage.cached_tokens > 0


class Choice(BaseModel, extra="forbid"):
    colour: Literal["red", "blue"]


def test_a_pydantic_class_in_and_an_instance_out(client):
    reply = client.chat(HI, response_format=Choice, temperature=0, max_new_tokens=40)
    assert reply.parsed == Choice(**json.loads(reply.text))
    assert Choice.model_validate_json(client.query("JSON: ", response_format=Choice, temperature=0, max_tokens=40))
    assert client.chat(HI, response_format=Choice, max_new_tokens=1).parsed is None


class Picky(Choice):
    @field_validator("colour")
    @classmethod
    def refuse(cls, colour):
        raise ValueError("no colour will do")


def test_a_reply_that_a_stop_cuts_is_not_parsed_and_a_validators_refusal_is_our_error(client):
    for response_format in (Choice, {"type": "json_object"}):
        cut = client.chat(HI, response_format=response_format, stop=['"', "}"], temperature=0)
        assert (cut.text.strip(), cut.parsed) == ("{", None)
    with pytest.raises(GenerationError, match="no colour will do"):
        client.chat(HI, response_format=Picky, temperature=0, max_new_tokens=40)


def test_a_tool_call(client):
    arguments = {
        "tools": [{"type": "function", "function": {"name": "paint", "parameters": Choice.model_json_schema()}}],
        "tool_choice": {"type": "function", "function": {"name": "paint"}},
        "temperature": 0,
        "max_new_tokens": 60,
    }
    [call] = client.chat(HI, **arguments).tool_calls
    pieces = [piece for delta in client.chat_iterator(HI, **arguments) for piece in delta.tool_calls]
    assert (call.index, call.name, pieces[0].name) == (0, "paint", "paint")
    assert Choice.model_validate_json(call.arguments)
    assert "".join(piece.arguments for piece in pieces) == call.arguments


def test_embeddings(client):
    cat, kitten, tax = client.embed(["a cat", "a kitten", "income tax"]).embeddings
    assert math.dist(cat, kitten) < math.dist(cat, tax)
    assert client.embed("a cat").embeddings == [pytest.approx(cat, abs=1e-5)]


def test_the_servers_refusals_are_cores_errors(client):
    with pytest.raises(ContextLengthError, match="8192"):
        next(client.generate_stream("word " * 9000))
    with pytest.raises(ValidationError, match="Did you mean 'temperature'"):
        client.query("Hi", temprature=0)
    with pytest.raises(ValidationError, match="warm") as raised:
        client.query("Hi", temperature="warm")
    assert raised.value.param == "temperature"
    with pytest.raises(NotFoundError, match="poet"):
        client.query("Hi", adapter_name="poet")
    with pytest.raises(NotFoundError, match="poet"):
        client.chat(HI, adapter_name="poet")


@pytest.mark.parametrize(("sync_class", "async_class"), [(HTTPClient, AsyncHTTPClient), (GrpcClient, AsyncGrpcClient)])
def test_one_client_serves_many_threads_or_tasks(request, sync_class, async_class):
    server = request.getfixturevalue(SERVER_FIXTURES[sync_class])
    lengths = range(1, 5)

    async def together():
        async with async_class(server.address) as client:
            return await asyncio.gather(*(client.query(STORY_PROMPT, temperature=0, max_tokens=n) for n in lengths))

    with sync_class(server.address) as client, ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda n: client.query(STORY_PROMPT, temperature=0, max_tokens=n), lengths))
    assert texts == asyncio.run(together()) == [",", ", I", ", I was", ", I was a"]


def test_the_calls_that_langchain_community_makes(server):
    with HTTPClient(server.address, 600) as client:
        config = AutoConfig.for_model(client._metadata.model_dump()["model_name"], **client._config | GREEDY)
        assert client.generate(STORY_PROMPT, **config.model_dump(flatten=True)).outputs[0].text == STORY_GREEDY


def test_the_examples_in_the_docs_run(server, capsys):
    page = (Path(__file__).parents[2] / "docs/reference/client.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for example in examples:
        exec(example.replace("localhost:3000", server.address), {})
    printed = capsys.readouterr().out
    assert printed.startswith(STORY_GREEDY + "\n")
    assert SMOLLM in printed
