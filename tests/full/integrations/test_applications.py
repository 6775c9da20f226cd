"""Adapters, keys, an agent and the RAG example."""

import re
import subprocess
import sys

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy

from openllm.integrations import langchain, llama_index
from openllm_client import AuthenticationError
from tests.support.checkout import ROOT
from tests.support.frameworks import NOTES_QUESTION, QUESTION, Weather, write_notes
from tests.support.models import STORY_PROMPT


def test_model_picks_an_adapter(place, llm):
    settings = {"temperature": 0, "max_tokens": 12}
    story = llm(STORY_PROMPT, adapter_name="noisy", **settings)
    assert story != llm(STORY_PROMPT, **settings)
    assert langchain.OpenLLM(**place, **settings, model="noisy").invoke(STORY_PROMPT) == story

    answer = llm.chat(STORY_PROMPT, adapter_name="noisy", **settings).text
    assert answer != llm.chat(STORY_PROMPT, **settings).text
    model = llama_index.OpenLLM(**place, **settings, model="noisy")
    assert (model.complete(STORY_PROMPT).text, model.metadata.model_name) == (answer, "noisy")


def test_a_servers_name_and_default_limit_are_in_the_metadata(remote):
    facts = llama_index.OpenLLM(**remote).metadata
    assert (facts.model_name, facts.num_output) == ("smol", 100)


def test_a_wrong_key(remote):
    with pytest.raises(AuthenticationError):
        langchain.ChatOpenLLM(**remote | {"api_key": "wrong"}).invoke(QUESTION)


@pytest.mark.parametrize("strategy", [ToolStrategy, ProviderStrategy])
def test_an_agent_gives_a_structured_response(place, strategy):
    model = langchain.ChatOpenLLM(**place, temperature=0)
    agent = create_agent(model, response_format=strategy(Weather))
    result = agent.invoke({"messages": ["Is it raining in Oslo?"]}, {"recursion_limit": 4})
    assert result["structured_response"] == Weather(city="Oslo")


def test_the_rag_example_with_its_defaults(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENLLM_PROMPT_LOOKUP", "false")  # So that every drafted token is the draft model's.
    command = [sys.executable, ROOT / "examples" / "rag.py", write_notes(tmp_path), NOTES_QUESTION]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    answer, _, report = done.stdout.partition("Sources: ")
    assert "pier 9" in answer.lower()
    assert re.fullmatch(r"ferry.txt, .*\nDrafted tokens: [1-9]\d*, accepted: \d+\n", report)
