"""`connect`. That the agents take what it prints is tested in tests/full/agents."""

import json
import tomllib

import pytest

from tests.support.models import SMOLLM
from tests.support.program import on_terminal, openllm, until_exit
from tests.support.scripted_server import closed_port, reply, scripted

ODD_NAME = 'a "b" \\ é😀'
MODELS = {"data": [{"id": "base", "max_model_len": 262144}, {"id": ODD_NAME, "max_model_len": 262144}]}


def test_each_agent_gets_the_address_the_model_and_the_context_length(server):
    codex, claude, opencode = (
        openllm("connect", agent, OPENLLM_ENDPOINT=f"{server.address}/v1").ok
        for agent in ("codex", "claude", "opencode")
    )
    codex = tomllib.loads(codex)
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], codex["model_context_window"], provider["base_url"]) == (
        SMOLLM,
        8192,
        f"{server.address}/v1",
    )
    assert "env_key" not in provider

    variables = json.loads(claude)["env"]
    assert (variables["ANTHROPIC_BASE_URL"], variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == (server.address, "8192")
    assert {value for name, value in variables.items() if name.endswith("_MODEL")} == {SMOLLM}

    provider = json.loads(opencode)["provider"]["openllm"]
    assert provider["options"] == {"baseURL": f"{server.address}/v1"}
    assert provider["models"] == {SMOLLM: {"limit": {"context": 8192, "output": 2048}}}


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
def test_a_key_is_named_and_not_printed_and_any_name_is_quoted(agent):
    with scripted(reply(MODELS)) as server:
        text = openllm("connect", agent, "--endpoint", server.address, "--api-key", "sesame", "--model", ODD_NAME).ok
    assert "OPENLLM_API_KEY" in text and "sesame" not in text
    settings = tomllib.loads(text) if agent == "codex" else json.loads(text)
    assert (settings.get("model") or settings["env"]["ANTHROPIC_MODEL"]).endswith(ODD_NAME)


def test_a_person_is_told_where_it_goes_and_that_the_context_is_short(server):
    with on_terminal("connect", "codex", "--endpoint", server.address) as terminal:
        status, output = until_exit(terminal)
    assert status == 0
    assert "--profile openllm" in output and "The context has 8192 tokens" in output


def test_failures_are_one_line(server):
    assert SMOLLM in openllm("connect", "codex", "--endpoint", server.address, "--model", "gpt-5").error
    assert "opencode" in openllm("connect", "cursor").error
    with closed_port() as port:
        assert "openllm start" in openllm("connect", "codex", "--endpoint", f"127.0.0.1:{port}").error
    with scripted(reply({"data": [{"id": "a"}]})) as other:
        assert "no context length" in openllm("connect", "codex", "--endpoint", other.address).error
