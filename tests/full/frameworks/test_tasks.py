"""Agent frameworks, with models that were trained to call tools."""

import asyncio
import json

import agents
import openai
import pydantic
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.models import GRANITE, SMOLLM3, checkpoint
from tests.support.server import ServerProcess

TASK = "What is the weather in Oslo right now?"
INSTRUCTIONS = "Use your tools to find things out, and then tell the user what you found."


class Capital(pydantic.BaseModel):
    city: str
    is_in_europe: bool


def serve(model_id, **settings):
    return ServerProcess(checkpoint(model_id), served_model_name="model", max_model_len=4096, **settings)


@pytest.fixture(scope="module")
def smollm3():
    with serve(SMOLLM3, quantize="int4") as server:
        yield f"{server.address}/v1"


@pytest.fixture(scope="module")
def granite():
    with serve(GRANITE) as server:
        yield f"{server.address}/v1"


@pytest.fixture(params=["smollm3", "granite"])
def base_url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def loop():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def client(base_url, loop):
    client = openai.AsyncOpenAI(base_url=base_url, api_key="none", max_retries=0)
    yield client
    loop.run(client.close())


@pytest.fixture
def weather():
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        get_weather.asked.append(city)
        return "Sleet, 37 degrees Fahrenheit."

    get_weather.asked = []
    return get_weather


def assert_done(weather, answer):
    assert weather.asked == ["Oslo"]
    assert "37" in answer
    assert "get_weather" not in answer


def test_pydantic_ai_finishes_a_task(loop, client, weather):
    model = OpenAIChatModel("model", provider=OpenAIProvider(openai_client=client))
    agent = pydantic_ai.Agent(model, instructions=INSTRUCTIONS, tools=[weather], model_settings={"temperature": 0})
    assert_done(weather, loop.run(agent.run(TASK)).output)


@pytest.mark.parametrize("dialect", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_openai_agents_finishes_a_task(loop, client, weather, dialect):
    agents.set_trace_processors([])  # By default it sends each run to OpenAI.
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        "forecaster",
        instructions=INSTRUCTIONS,
        model=dialect("model", client),
        tools=[agents.function_tool(weather)],
        model_settings=agents.ModelSettings(temperature=0),
    )
    assert_done(weather, loop.run(agents.Runner.run(agent, TASK, max_turns=3)).final_output)


def test_smollm3_thinks_and_then_gives_valid_json(smollm3):
    with openai.OpenAI(base_url=smollm3, api_key="none") as client:
        question = [{"role": "user", "content": "What is the capital of Norway? Answer in JSON."}]
        reply = client.chat.completions.parse(model="model", messages=question, response_format=Capital, temperature=0)
    message = reply.choices[0].message
    assert "Oslo" in message.reasoning_content
    assert json.loads(message.content) == {"city": "Oslo", "is_in_europe": True}
