"""What all the adapters have in common."""

import copy
import importlib
import pickle
import socket
import sys

import pydantic
import pytest

from openllm.integrations import langchain, llama_index
from openllm_client import ServerConnectionError
from openllm_core.exceptions import MissingDependencyError, UnsupportedError
from tests.support.frameworks import ANSWER, QUESTION

GENERATING = [langchain.ChatOpenLLM, langchain.OpenLLM, llama_index.OpenLLM]
ADAPTERS = [*GENERATING, langchain.OpenLLMEmbeddings, llama_index.OpenLLMEmbedding]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_wrong_keyword_is_refused(adapter, llm):
    with pytest.raises(pydantic.ValidationError, match="adress"):
        adapter(llm=llm, adress="localhost:1")
    with pytest.raises(pydantic.ValidationError, match="give one"):
        adapter(llm=llm, address="localhost:1")


@pytest.mark.parametrize("adapter", GENERATING)
def test_a_wrong_default_is_refused_at_once(adapter, llm):
    with pytest.raises(pydantic.ValidationError, match="temperature"):
        adapter(llm=llm, temperature=-1)


@pytest.mark.parametrize("adapter", GENERATING)
def test_the_key_is_never_shown(adapter, server):
    model = adapter(address=server.address, api_key="sesame")
    with pytest.raises(pydantic.ValidationError) as refusal:
        adapter(address="not an address", api_key="sesame")
    assert "sesame" not in f"{model!r} {model} {model.model_dump()} {model.to_json()} {refusal.value}"


def test_the_address_comes_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("OPENLLM_ENDPOINT", server.address + "/v1")
    assert langchain.ChatOpenLLM(temperature=0).invoke(QUESTION).text == ANSWER


def test_a_server_that_is_down_is_named():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(ServerConnectionError, match=address):
            langchain.ChatOpenLLM(address=address, max_retries=0).invoke(QUESTION)


def test_copies_talk_to_the_same_model(llm, server):
    local, remote = (llama_index.OpenLLM(temperature=0, **at) for at in ({"llm": llm}, {"address": server.address}))
    with pytest.raises(UnsupportedError, match="pass address"):
        pickle.dumps(local)
    for model in (copy.deepcopy(local), copy.deepcopy(remote), pickle.loads(pickle.dumps(remote))):
        assert model.complete(QUESTION).text == ANSWER


@pytest.mark.parametrize(
    ("name", "package", "distribution"),
    [("langchain", "langchain_core", "langchain-core"), ("llama_index", "llama_index", "llama-index-core")],
)
def test_a_missing_extra_gives_its_install_command(name, package, distribution, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"openllm.integrations.{name}")
    with pytest.raises(MissingDependencyError, match=f"-m pip install {distribution}`"):
        importlib.import_module(f"openllm.integrations.{name}")
