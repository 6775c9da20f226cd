"""A subclass's hooks hold on every route of a served process."""

from pathlib import Path

import openai
import pytest

from openllm_client import HTTPClient
from tests.support.server import PATIENCE, ServerProcess

HI = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def address(tiny):
    with ServerProcess(tiny, llm_class="hooked_llm:Cat", cwd=Path(__file__).parent) as process:
        yield process.address


def test_on_the_native_routes(address):
    with HTTPClient(address, PATIENCE) as client:
        assert client.query("hi") == "custom HI cat cat cat!"
        streamed = client.generate_stream("hi", max_new_tokens=1, mark="?")
        assert [chunk.text for chunk in streamed] == ["custom HI cat?"]


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # The openai package says so of completions.
@pytest.mark.parametrize(("limit", "cats"), [({}, 3), ({"max_tokens": 2}, 2), ({"max_tokens": 9}, 3)])
def test_on_openais_routes_whatever_they_call_the_limit(address, tiny, limit, cats):
    with openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0, timeout=PATIENCE) as client:
        completion = client.completions.create(model=tiny, prompt="hi", **limit)
        reply = client.chat.completions.create(model=tiny, messages=HI, **limit)
        chunks = list(client.chat.completions.create(model=tiny, messages=HI, stream=True, **limit))
    assert completion.choices[0].text == f"custom HI{' cat' * cats}!"
    assert reply.choices[0].message.content == f"custom <HI>{' cat' * cats}!"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
    assert reply.usage.completion_tokens == cats
