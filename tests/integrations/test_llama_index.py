import asyncio

import llama_index.core
import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock, ThinkingBlock
from llama_index.core.callbacks import CallbackManager, TokenCountingHandler
from llama_index.core.llms import CustomLLM
from llama_index.core.prompts import PromptTemplate
from llama_index.core.tools import FunctionTool

from openllm import LLM
from openllm.integrations.llama_index import OpenLLM, OpenLLMEmbedding
from openllm.integrations.llama_index.messages import Responses, to_dict
from openllm_core.exceptions import GenerationError, UnsupportedError
from openllm_core.schemas import ChatOutput, ToolCall, Usage
from tests.support.frameworks import ANSWER, QUESTION, Weather
from tests.support.models import MINILM, PYTHIA, SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.pictures import shade
from tests.support.tiny import tiny_checkpoint

WEATHER = FunctionTool.from_defaults(lambda city: f"Rain in {city}", "weather", "Get the weather.", fn_schema=Weather)


@pytest.fixture
def model(place):
    return OpenLLM(**place, temperature=0, max_tokens=40)


def listed(opening):
    async def read():
        return [item async for item in await opening]

    return asyncio.run(read())


def test_metadata_is_the_models_own(place):
    model = OpenLLM(**place)
    assert isinstance(model, CustomLLM)
    facts = model.metadata
    assert (facts.model_name, facts.context_window, facts.num_output) == (SMOLLM, 8192, -1)
    assert facts.is_chat_model
    assert OpenLLM(**place, max_tokens=7).metadata.num_output == 7


def test_a_model_without_a_template_is_not_a_chat_model(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", tokenizer=PYTHIA)
    with LLM(folder, max_model_len=100, max_new_tokens=5, temperature=0) as llm:
        model = OpenLLM(llm=llm)
        facts = model.metadata
        assert (facts.context_window, facts.num_output, facts.is_chat_model) == (100, 5, False)
        assert model.complete(STORY_PROMPT).text == llm(STORY_PROMPT)


def test_complete(model):
    assert model.complete(QUESTION).text == asyncio.run(model.acomplete(QUESTION)).text == ANSWER
    assert model.complete(STORY_PROMPT, formatted=True, max_tokens=12).text == STORY_GREEDY
    for responses in (
        list(model.stream_complete(STORY_PROMPT, formatted=True, max_tokens=12)),
        listed(model.astream_complete(STORY_PROMPT, formatted=True, max_tokens=12)),
    ):
        assert len(responses) > 2
        assert responses[-1].text == "".join(response.delta for response in responses) == STORY_GREEDY
        assert responses[-1].raw["finish_reason"] == "length"


def test_chat(model):
    messages = [ChatMessage(QUESTION)]
    assert model.chat(messages).message == asyncio.run(model.achat(messages)).message
    assert str(model.chat(messages)) == f"assistant: {ANSWER}"
    for responses in (list(model.stream_chat(messages)), listed(model.astream_chat(messages))):
        assert len(responses) > 2
        assert responses[-1].message.content == "".join(response.delta for response in responses) == ANSWER


def test_a_users_own_prompt_functions_replace_the_template(llm):
    model = OpenLLM(
        llm=llm,
        temperature=0,
        max_tokens=12,
        completion_to_prompt=lambda prompt: f"Once upon a {prompt}",
        messages_to_prompt=lambda messages: f"Once upon a {messages[0].content}",
    )
    assert model.complete("time").text == model.chat([ChatMessage("time")]).message.content == STORY_GREEDY


def test_the_token_counter_gets_true_counts(place, llm):
    counter = TokenCountingHandler(tokenizer=lambda text: [])
    model = OpenLLM(**place, temperature=0, callback_manager=CallbackManager([counter]))
    list(model.stream_chat([ChatMessage(QUESTION)]))
    usage = llm.chat(QUESTION, temperature=0).usage
    assert counter.prompt_llm_token_count == usage.prompt_tokens
    assert counter.completion_llm_token_count == usage.completion_tokens


def test_tools(model):
    assert model.predict_and_call([WEATHER], "Is it raining in Oslo?", tool_required=True).response == "Rain in Oslo"

    *_, whole = model.stream_chat_with_tools([WEATHER], "Is it raining in Oslo?", tool_choice="weather")
    [call] = model.get_tool_calls_from_response(whole)
    assert (call.tool_name, call.tool_kwargs) == ("weather", {"city": "Oslo"})

    limit = whole.raw["usage"]["completion_tokens"] - 10  # Before the closing tag and braces.
    with pytest.raises(GenerationError, match="raise max_tokens"):
        model.predict_and_call([WEATHER], "Is it raining in Oslo?", tool_required=True, max_tokens=limit)


def test_arguments_that_are_no_object_never_reach_a_tool(llm):
    response = Responses().chat(ChatOutput(tool_calls=[ToolCall(0, "a", "weather", '["Oslo"]')], usage=Usage()))
    with pytest.raises(GenerationError, match="no whole JSON object"):
        OpenLLM(llm=llm).get_tool_calls_from_response(response)


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecationWarning")  # An agent inspects all its own members.
def test_an_agent_runs_a_tool_and_hands_its_result_back(llm, monkeypatch):
    model = OpenLLM(llm=llm, temperature=0, max_tokens=40)
    monkeypatch.setattr(llama_index.core, "global_tokenizer", model.tokenize)
    agent = FunctionAgent(tools=[WEATHER], llm=model, initial_tool_choice="weather")

    async def run():
        return await agent.run("Is it raining in Oslo?")

    result = asyncio.run(run())
    assert [call.tool_output.content for call in result.tool_calls] == ["Rain in Oslo"]
    assert result.response.content


def test_structured_output(model):
    prompt, oslo = PromptTemplate("Is it raining in {city}?"), Weather(city="Oslo")
    assert model.structured_predict(Weather, prompt, city="Oslo") == oslo
    assert list(model.stream_structured_predict(Weather, prompt, city="Oslo"))[-1] == oslo
    assert listed(model.astream_structured_predict(Weather, prompt, city="Oslo"))[-1] == oslo


def test_thinking_has_its_own_block_and_goes_back_into_the_history():
    responses = Responses()
    assert responses.chat(ChatOutput(reasoning="Hm.")).additional_kwargs == {"thinking_delta": "Hm."}
    message = responses.chat(ChatOutput(text="Yes.")).message
    assert message.blocks == [ThinkingBlock(content="Hm."), TextBlock(text="Yes.")]
    assert to_dict(message) == {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}


def test_a_model_that_cannot_see_refuses_an_image(llm):
    with pytest.raises(UnsupportedError, match="only text"):
        OpenLLM(llm=llm).chat([ChatMessage(blocks=[ImageBlock(image=shade(0))])])


def test_embeddings(place, llm):
    embedder, texts = OpenLLMEmbedding(**place), [QUESTION, ANSWER]
    assert embedder.model_name == MINILM
    expected = [pytest.approx(vector, abs=1e-5) for vector in llm.embeddings(texts).embeddings]
    assert embedder.get_text_embedding_batch(texts) == expected
    assert asyncio.run(embedder.aget_text_embedding_batch(texts)) == expected
    assert [embedder.get_query_embedding(QUESTION), embedder.get_text_embedding(ANSWER)] == expected
    assert asyncio.run(embedder.aget_query_embedding(QUESTION)) == expected[0]


def test_an_embedding_model_alone():
    with LLM(checkpoint(MINILM)) as llm:
        assert len(OpenLLMEmbedding(llm=llm).get_query_embedding(QUESTION)) == 384
