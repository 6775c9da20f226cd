"""Every way to render or count a chat uses the template of the adapter that it names."""

import pytest
from langchain_core.messages import HumanMessage

from openllm import LLM
from openllm.integrations import langchain, llama_index
from openllm_client import GrpcClient, HTTPClient
from tests.support.grpc_server import GrpcServerProcess
from tests.support.server import ServerProcess
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tests.support.vocabularies import save_tokenizer, sentencepiece_bpe

MESSAGES = [{"role": "user", "content": "a cat"}]
PROMPTS = {"own": "a cat</s>", None: "User: a cat\nAssistant:"}
TOKEN_IDS = sentencepiece_bpe().encode("a cat</s>", add_special_tokens=False).ids


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """A base model without a template, and an adapter with one."""
    tokenizer = sentencepiece_bpe()
    base = save_tokenizer(tmp_path_factory.mktemp("base"), tokenizer, eos_token="</s>")
    tiny_checkpoint(base, "mistral", vocab_size=tokenizer.get_vocab_size())
    adapter = tiny_adapter(tmp_path_factory.mktemp("adapter"), base)
    (adapter / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}")
    return {"model_id": str(base), "adapter_map": {str(adapter): "own"}, "max_new_tokens": 1, "threads": 1}


@pytest.fixture(scope="module")
def served(settings):
    with ServerProcess(**settings) as process:
        yield process


def test_over_http(served):
    def post(path):
        return served.http.post(path, json={"model": "own", "messages": MESSAGES}).raise_for_status()

    assert post("/tokenize").json()["tokens"] == TOKEN_IDS
    assert post("/v1/messages/count_tokens").json()["input_tokens"] == len(TOKEN_IDS)
    assert post("/v1/chat/completions").json()["usage"]["prompt_tokens"] == len(TOKEN_IDS)
    assert post("/v1/helpers/messages").text == PROMPTS["own"]
    with HTTPClient(served.address) as client:
        assert {name: client.helpers.messages(MESSAGES, adapter_name=name) for name in PROMPTS} == PROMPTS


def test_over_grpc(settings):
    with GrpcServerProcess(**settings) as process, GrpcClient(process.address) as client:
        assert {name: client.helpers.messages(MESSAGES, adapter_name=name) for name in PROMPTS} == PROMPTS
        assert client.chat(MESSAGES, adapter_name="own").usage.prompt_tokens == len(TOKEN_IDS)


def test_in_the_integrations(settings, served):
    with LLM(**settings) as llm:
        for place in ({"llm": llm}, {"address": served.address}):
            chat_model = langchain.ChatOpenLLM(**place, model="own")
            assert chat_model.get_num_tokens_from_messages([HumanMessage("a cat")]) == len(TOKEN_IDS)
            assert llama_index.OpenLLM(**place, model="own").metadata.is_chat_model
            assert not llama_index.OpenLLM(**place).metadata.is_chat_model
