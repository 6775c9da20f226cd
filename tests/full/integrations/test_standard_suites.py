"""langchain-tests' standard suites, in process and against a server. It has none for a text model."""

import pytest
from langchain_tests import integration_tests, unit_tests

from openllm.integrations.langchain import ChatOpenLLM, OpenLLMEmbeddings

FROM_ENVIRONMENT = ({"OPENLLM_ENDPOINT": "127.0.0.1:1234"}, {}, {"location": "http://127.0.0.1:1234"})


class Placed:
    @pytest.fixture(autouse=True)
    def _place(self, place):
        self.place = place


class Chat(Placed):
    chat_model_class = ChatOpenLLM
    supports_json_mode = True
    supports_anthropic_inputs = True
    model_override_value = "noisy"

    @property
    def chat_model_params(self):
        return {**self.place, "temperature": 0}

    @property
    def supported_usage_metadata_details(self):
        return {"invoke": ["cache_read_input"], "stream": ["cache_read_input"]}


class Embeddings(Placed):
    embeddings_class = OpenLLMEmbeddings

    @property
    def embedding_model_params(self):
        return self.place


class TestChatUnit(Chat, unit_tests.ChatModelUnitTests):
    init_from_env_params = FROM_ENVIRONMENT


class TestChatIntegration(Chat, integration_tests.ChatModelIntegrationTests):
    def invoke_with_cache_read_input(self, *, stream=False):
        model = ChatOpenLLM(**self.chat_model_params, max_tokens=1, streaming=stream)
        _, second = (model.invoke("Hello. " * 30) for _ in range(2))
        assert second.usage_metadata["input_token_details"]["cache_read"] > 0
        return second


class TestEmbeddingsUnit(Embeddings, unit_tests.EmbeddingsUnitTests):
    init_from_env_params = FROM_ENVIRONMENT


class TestEmbeddingsIntegration(Embeddings, integration_tests.EmbeddingsIntegrationTests):
    pass
