"""No tool that is not strict fails a request, whatever its schema holds."""

import openai
import pytest

from tests.full.schemas import tool_sources
from tests.support.llama_cpp_source import chat_templates
from tests.support.server import ServerProcess
from tests.support.tiny import chatting_checkpoint

TEMPLATES = ["Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder"]
"""One writes arguments as JSON, and the other one by one."""


@pytest.fixture(scope="module", params=TEMPLATES)
def client(request, tmp_path_factory):
    model = chatting_checkpoint(tmp_path_factory.mktemp("model"), chat_templates()[request.param])
    with (
        ServerProcess(model, served_model_name="model") as server,
        openai.OpenAI(base_url=f"{server.address}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="module", params=["pydantic", "zod", *tool_sources.SERVERS])
def tools(request, tmp_path_factory):
    if request.param in tool_sources.SERVERS:
        schemas = tool_sources.from_server(request.param, tmp_path_factory.mktemp("home"))
    else:
        schemas = getattr(tool_sources, f"from_{request.param}")()
    assert schemas
    return [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()]


def called(client, tools, choice):
    """A random model wanders through the grammar, and finds any dead end in it."""
    question = [{"role": "user", "content": "Hi"}]
    reply = client.chat.completions.create(
        model="model", messages=question, tools=tools, tool_choice=choice, max_tokens=120, seed=0
    )
    return {call.function.name for call in reply.choices[0].message.tool_calls or ()}


def test_each_tool_can_be_forced(client, tools):
    for tool in tools:
        assert called(client, [tool], "required") == {tool["function"]["name"]}


def test_all_can_be_offered_at_once(client, tools):
    names = {tool["function"]["name"] for tool in tools}
    assert set() < called(client, tools, "required") <= names
    assert called(client, tools, "auto") <= names
