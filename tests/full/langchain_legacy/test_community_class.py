"""langchain-community 0.0.38's own `OpenLLM` class, unchanged."""

import asyncio

import pytest
from langchain_community.llms.openllm import OpenLLM
from langchain_core.prompts import PromptTemplate

import openllm
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT


@pytest.fixture(scope="module", params=["runner", "client"])
def model(request):
    settings = {"temperature": 0, "max_new_tokens": 12}
    if request.param == "runner":
        model = OpenLLM(model_name="smollm", model_id=SMOLLM, **settings)
        with model.runner.llm:
            yield model
    else:
        with openllm.testing.run_server(SMOLLM, **settings) as client:
            yield OpenLLM(server_url=client.address, timeout=600)


def test_invoke(model):
    assert model.invoke(STORY_PROMPT) == STORY_GREEDY
    assert model.invoke(STORY_PROMPT, max_new_tokens=3) == ", I was"


def test_a_chain(model):
    chain = PromptTemplate.from_template("Once upon a {noun}") | model
    assert chain.batch([{"noun": "time"}] * 2) == [STORY_GREEDY] * 2


def test_ainvoke(model):
    assert asyncio.run(model.ainvoke(STORY_PROMPT)) == STORY_GREEDY
