"""OpenLLM in LlamaIndex."""

from importlib.util import find_spec

from openllm.integrations.extras import missing

if find_spec("llama_index") is None:
    raise missing("llama-index-core")

from openllm.integrations.llama_index.embedding import OpenLLMEmbedding
from openllm.integrations.llama_index.llm import OpenLLM

__all__ = ["OpenLLM", "OpenLLMEmbedding"]
