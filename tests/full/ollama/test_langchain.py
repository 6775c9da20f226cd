"""langchain-ollama."""

import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

QUESTION = "What is the capital of France?"


def at(server):
    """Its classes never close their clients, so no connection is kept."""
    return {"base_url": server.address, "client_kwargs": {"trust_env": False, "headers": {"Connection": "close"}}}


@pytest.mark.parametrize("name", ["chat", "chat:latest"])
def test_the_chat_and_the_text_model(server, name):
    chat = ChatOllama(model=name, validate_model_on_init=True, num_ctx=4096, seed=1, **at(server))
    reply = chat.invoke(QUESTION)
    assert "Paris" in reply.content
    assert reply.usage_metadata["output_tokens"] > 0
    assert "".join(chunk.content for chunk in chat.stream(QUESTION)) == reply.content
    assert OllamaLLM(model=name, **at(server)).invoke(QUESTION, stop=["Paris"]) == reply.content.partition("Paris")[0]


def test_structured_output(server):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)

    assert "Paris" in ChatOllama(model="chat", **at(server)).with_structured_output(Capital).invoke(QUESTION).city


def test_a_search(server, embedder):
    texts = ["Taxes are due in April.", "The kitten sleeps on the sofa."]
    store = InMemoryVectorStore.from_texts(texts, OllamaEmbeddings(model=embedder, **at(server)))
    assert store.similarity_search("Where is the cat?", k=1)[0].page_content == texts[1]


def test_granite_uses_a_tool(served):
    @tool
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city."""
        return f"It is 23 degrees in {city}."

    chat = ChatOllama(model="granite", num_predict=60, **at(served)).bind_tools([get_temperature])
    messages = [question := HumanMessage("What is the temperature in Oslo now?"), chat.invoke([question])]
    [call] = messages[-1].tool_calls
    assert call["args"] == {"city": "Oslo"}
    assert "23" in chat.invoke([*messages, get_temperature.invoke(call)]).content
