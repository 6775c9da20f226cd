"""OpenLLM in LangChain."""

from importlib.util import find_spec

from openllm.integrations.extras import missing

if find_spec("langchain_core") is None:
    raise missing("langchain-core")

from openllm.integrations.langchain.chat import ChatOpenLLM
from openllm.integrations.langchain.embeddings import OpenLLMEmbeddings
from openllm.integrations.langchain.text import OpenLLM

__all__ = ["ChatOpenLLM", "OpenLLM", "OpenLLMEmbeddings"]
