"""What LangChain's standard suites, in tests/full/integrations, do not check."""

import asyncio
import base64
import functools
import operator

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import OutputParserException
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.vectorstores import InMemoryVectorStore

from openllm.integrations.langchain import ChatOpenLLM, OpenLLM, OpenLLMEmbeddings
from openllm.integrations.langchain.messages import to_chunk, to_conversation, to_message
from openllm_core.exceptions import ContextLengthError, NotFoundError, UnsupportedError, ValidationError
from openllm_core.schemas import ChatOutput
from tests.support.frameworks import ANSWER, NOTES, NOTES_QUESTION, QUESTION, Weather
from tests.support.library import is_idle, wait_until
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.pictures import shade


class Tokens(BaseCallbackHandler):
    def __init__(self):
        self.seen = []

    def on_llm_new_token(self, token, **kwargs):
        self.seen.append(token)


@pytest.fixture
def chat(place):
    return ChatOpenLLM(**place, temperature=0, max_tokens=40)


def joined(chunks):
    return functools.reduce(operator.add, chunks)


def listed(stream):
    async def read():
        return [item async for item in stream]

    return asyncio.run(read())


def test_every_way_of_chatting_gives_the_librarys_reply(chat, llm):
    expected = llm.chat(QUESTION, temperature=0)
    replies = [chat.invoke(QUESTION), asyncio.run(chat.ainvoke(QUESTION))]
    replies += [joined(chat.stream(QUESTION)), joined(listed(chat.astream(QUESTION)))]
    for reply in replies:
        assert reply.text == expected.text == ANSWER
        assert reply.response_metadata == {"finish_reason": "stop", "model_name": SMOLLM}
        usage = reply.usage_metadata
        assert usage["input_tokens"] == expected.usage.prompt_tokens
        assert usage["output_tokens"] == expected.usage.completion_tokens
    assert usage["input_token_details"]["cache_read"] > 0


def test_every_way_of_continuing_gives_the_same_text(place):
    model, tokens = OpenLLM(**place, temperature=0, max_tokens=12), Tokens()
    pieces = list(model.stream(STORY_PROMPT, {"callbacks": [tokens]}))
    assert "".join(pieces) == "".join(listed(model.astream(STORY_PROMPT))) == STORY_GREEDY
    assert len(pieces) > 1
    assert tokens.seen == pieces
    assert asyncio.run(model.ainvoke(STORY_PROMPT, stop=["young man"])) == ", I was a "

    [story], [shorter] = model.generate([STORY_PROMPT, STORY_PROMPT + ", I was"]).generations
    assert story.text == STORY_GREEDY
    assert shorter.text.startswith(" a young man")
    usage = {"prompt_tokens": 4, "completion_tokens": 12, "cached_tokens": 0}
    assert story.generation_info == {"finish_reason": "length", "model_name": SMOLLM, "usage": usage}


def test_a_call_overrides_the_fields_under_any_name(place):
    model = OpenLLM(**place, max_tokens=12, stop=["young"], options={"temperature": 0})
    assert model.invoke(STORY_PROMPT) == ", I was a "
    assert model.invoke(STORY_PROMPT, max_new_tokens=3) == ", I was"
    assert model.invoke(STORY_PROMPT, stop=[], model=SMOLLM) == STORY_GREEDY


def test_streaming_tells_the_callbacks_of_an_invoke(llm):
    tokens = Tokens()
    ChatOpenLLM(llm=llm, temperature=0, streaming=True, callbacks=[tokens]).invoke(QUESTION)
    assert len(tokens.seen) > 1
    assert "".join(tokens.seen) == ANSWER


def test_a_forced_call_and_its_result(chat):
    model = chat.bind_tools([Weather], tool_choice="any", parallel_tool_calls=False)
    asked = HumanMessage("Is it raining in Oslo?")
    reply, streamed = model.invoke([asked]), joined(model.stream([asked]))
    [call], [streamed_call] = reply.tool_calls, streamed.tool_calls
    assert (
        (call["name"], call["args"]) == (streamed_call["name"], streamed_call["args"]) == ("Weather", {"city": "Oslo"})
    )
    assert len(call["id"]) == len(streamed_call["id"])
    assert reply.response_metadata["finish_reason"] == "tool_calls"

    history = [asked, reply, ToolMessage("Rain", tool_call_id=call["id"])]
    answer = chat.bind_tools([Weather]).invoke(history, max_tokens=1)
    assert answer.usage_metadata["input_tokens"] == chat.get_num_tokens_from_messages(history, tools=[Weather])


def test_a_cut_call_is_invalid(chat):
    model = chat.bind_tools([Weather], tool_choice="Weather")
    length = model.invoke("Oslo").usage_metadata["output_tokens"]
    reply = model.invoke("Oslo", max_tokens=length - 10)  # Before the closing tag and braces.
    assert reply.tool_calls == []
    assert [call["name"] for call in reply.invalid_tool_calls] == ["Weather"]


@pytest.mark.parametrize("method", ["function_calling", "json_schema", "json_mode"])
def test_structured_output_is_whole_or_an_error(place, method):
    chat = ChatOpenLLM(**place, temperature=0, stop=["city"])
    assert chat.with_structured_output(Weather, method=method).invoke("Oslo") in [
        Weather(city="Oslo"),
        Weather(city="Paris"),
    ]

    untitled = {"type": "object", "properties": {"story": {"type": "string", "minLength": 200}}, "required": ["story"]}
    cut = chat.with_structured_output(untitled, method=method, max_tokens=24)
    with pytest.raises(OutputParserException, match="raise max_tokens"):
        list(cut.stream("Tell a story."))


def test_include_raw(llm):
    chat = ChatOpenLLM(llm=llm, temperature=0)
    whole = chat.with_structured_output(Weather, include_raw=True).invoke("Is it raining in Oslo?")
    assert (whole["parsed"], whole["parsing_error"]) == (Weather(city="Oslo"), None)
    cut = chat.with_structured_output(Weather, include_raw=True, max_tokens=2).invoke("Is it raining in Oslo?")
    assert cut["parsed"] is None
    assert isinstance(cut["parsing_error"], OutputParserException)
    assert cut["raw"].response_metadata["finish_reason"] == "length"


def test_schemas_that_are_not_objects_and_unknown_methods(llm):
    chat = ChatOpenLLM(llm=llm, temperature=0)
    pair = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    assert [*map(type, chat.with_structured_output(pair, method="json_schema").invoke("Two."))] == [bool, bool]
    for arguments, cure in [({"schema": pair}, "json_schema"), ({}, "json_mode"), ({"method": "xml"}, "one of")]:
        with pytest.raises(ValidationError, match=cure):
            chat.with_structured_output(**arguments)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"temprature": 0}, ValidationError, "temperature"),
        ({"n": 2}, UnsupportedError, "one reply"),
        ({"logprobs": 1}, UnsupportedError, "logprobs"),
        ({"model": "gpt-4"}, NotFoundError, SMOLLM),
        ({"adapter_name": "pirate"}, NotFoundError, "pirate"),
        ({"max_tokens": 9000}, ContextLengthError, "8192"),
    ],
)
def test_bad_calls_are_refused(place, keywords, error, message):
    for model in (ChatOpenLLM(**place), OpenLLM(**place)):
        with pytest.raises(error, match=message):
            model.batch([QUESTION] * 2, **keywords)


def test_a_model_that_cannot_see_refuses_an_image(chat):
    with pytest.raises(UnsupportedError, match="only text"):
        chat.invoke(
            [HumanMessage([{"type": "image", "base64": base64.b64encode(shade(0)).decode(), "mime_type": "image/png"}])]
        )


def test_leaving_a_stream_stops_the_work(llm):
    stream = ChatOpenLLM(llm=llm, options={"ignore_eos": True}).stream(QUESTION)
    next(stream)
    assert not is_idle(llm)
    stream.close()
    wait_until(lambda: is_idle(llm))


def test_tokens_are_the_models_own(chat, llm):
    assert chat.get_token_ids(STORY_PROMPT) == llm.tokenize(STORY_PROMPT)
    assert chat.get_num_tokens_from_messages([]) == 0


def test_the_cache_tells_settings_apart(llm):
    cache = InMemoryCache()
    short, long = (OpenLLM(llm=llm, temperature=0, max_tokens=limit, cache=cache) for limit in (3, 12))
    assert (short.invoke(STORY_PROMPT), long.invoke(STORY_PROMPT)) == (", I was", STORY_GREEDY)


def test_thinking_and_invalid_calls_go_back_into_the_history():
    thinking = ChatOutput(text="Yes.", reasoning="Let me see.")
    expected = [{"role": "assistant", "content": "Yes.", "reasoning_content": "Let me see."}]
    assert to_conversation([to_message(thinking, {})]) == to_conversation([to_chunk(thinking, {})]) == expected

    [as_blocks] = to_conversation([AIMessage(content_blocks=to_message(thinking, {}).content_blocks)])
    assert as_blocks == {**expected[0], "content": [{"type": "text", "text": "Yes."}]}

    [failed] = to_conversation([AIMessage("", invalid_tool_calls=[{"name": "f", "args": "{", "id": "1"}])])
    assert failed["tool_calls"] == [{"type": "function", "id": "1", "function": {"name": "f", "arguments": "{"}}]


def test_embeddings(place, llm):
    embeddings, texts = OpenLLMEmbeddings(**place), [*NOTES.values()]
    [found] = InMemoryVectorStore.from_texts(texts, embeddings).similarity_search(NOTES_QUESTION, k=1)
    assert found.page_content == NOTES["ferry.txt"]
    [expected] = llm.embeddings(QUESTION).embeddings
    assert asyncio.run(embeddings.aembed_query(QUESTION)) == pytest.approx(expected, abs=1e-5)
    assert embeddings.embed_documents([]) == []

    many = embeddings.embed_documents(["a"] * 256 + [QUESTION])
    assert len(many) == 257
    assert many[-1] == pytest.approx(expected, abs=1e-5)

    with pytest.raises(ValidationError, match="256"):
        embeddings.embed_query("word " * 300)
    assert len(OpenLLMEmbeddings(**place, truncate=True, dimensions=8).embed_query("word " * 300)) == 8
    with pytest.raises(ValidationError, match="no prompt 'search'"):
        OpenLLMEmbeddings(**place, query_prompt_name="search").embed_query(QUESTION)
    with pytest.raises(ValidationError, match="list of strings"):
        embeddings.embed_documents(QUESTION)
