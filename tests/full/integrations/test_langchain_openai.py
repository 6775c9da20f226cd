"""LangChain's OpenAI classes, unchanged, against our server."""

import functools
import operator

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

from tests.support.frameworks import QUESTION, Weather
from tests.support.models import MINILM, STORY_PROMPT


@pytest.fixture(scope="module")
def keywords(remote):
    return {"base_url": f"{remote['address']}/v1", "api_key": remote["api_key"], "model": "smol"}


@pytest.fixture(params=["chat completions", "responses"])
def chat(request, keywords):
    # The default async client is shared, and would keep a connection past its event loop.
    http = openai.DefaultAsyncHttpxClient()
    responses = request.param == "responses"
    return ChatOpenAI(**keywords, temperature=0, stream_usage=True, use_responses_api=responses, http_async_client=http)


def joined(chunks):
    return functools.reduce(operator.add, chunks)


async def test_chat_plain_and_streamed(chat, llm):
    expected = llm.chat(QUESTION, temperature=0)
    assert "Paris" in expected.text
    for reply in (chat.invoke(QUESTION), await chat.ainvoke(QUESTION), joined(chat.stream(QUESTION))):
        assert reply.text == expected.text
        assert reply.usage_metadata["total_tokens"] == expected.usage.total_tokens
    await chat.http_async_client.aclose()


def test_tools(chat):
    model, asked = chat.bind_tools([Weather], tool_choice="Weather"), HumanMessage("Is it raining in Oslo?")
    for reply in (model.invoke([asked]), joined(model.stream([asked]))):
        [call] = reply.tool_calls
        assert (call["name"], call["args"]) == ("Weather", {"city": "Oslo"})
    result = ToolMessage("Heavy rain, 7 degrees", tool_call_id=call["id"])
    assert "rain" in chat.bind_tools([Weather], tool_choice="none").invoke([asked, reply, result]).text.lower()


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # On the `parsed` field of openai's own class.
@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_structured_output(chat, method):
    model = chat.with_structured_output(Weather, method=method)
    assert model.invoke("Is it raining in Oslo?") == Weather(city="Oslo")
    assert list(model.stream("Is it raining in Oslo?"))[-1] == Weather(city="Oslo")


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai says so of the whole route.
def test_completions(keywords, llm):
    model = OpenAI(**keywords, temperature=0, max_tokens=8)
    expected = llm(STORY_PROMPT, temperature=0, max_tokens=8)
    assert model.batch([STORY_PROMPT] * 2) == [expected] * 2
    assert "".join(model.stream(STORY_PROMPT)) == expected


def test_embeddings(keywords, llm):
    # Without this option it downloads tiktoken's vocabulary, and sends that one's token ids.
    embeddings = OpenAIEmbeddings(**keywords | {"model": MINILM}, check_embedding_ctx_length=False)
    texts = [QUESTION, STORY_PROMPT]
    expected = [pytest.approx(vector, abs=1e-5) for vector in llm.embeddings(texts).embeddings]
    assert embeddings.embed_documents(texts) == expected
    assert embeddings.embed_query(QUESTION) == expected[0]


def test_a_wrong_key(keywords):
    with pytest.raises(openai.AuthenticationError):
        ChatOpenAI(**keywords | {"api_key": "wrong"}).invoke(QUESTION)
