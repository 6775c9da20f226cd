"""LlamaIndex's embedding model."""

from typing import Self

from llama_index.core.base.embeddings.base import BaseEmbedding
from pydantic import Field, model_validator

from openllm.integrations.fields import STRICT, Embedding


class OpenLLMEmbedding(Embedding, BaseEmbedding):
    """Vectors from the embedding model of `llm`, or of the server at `address`, whose name it asks for at once."""

    model_config = STRICT

    embed_batch_size: int = Field(default=256, gt=0, le=2048)
    """More than LlamaIndex's 10, so that texts of like length can share a batch."""

    @model_validator(mode="after")
    def _name_the_model(self) -> Self:
        # It is part of the key under which an ingestion pipeline caches vectors.
        if "model_name" not in self.model_fields_set:
            self.model_name = self.model or self._connection.endpoint.embedding_model_id()
        return self

    @classmethod
    def class_name(cls) -> str:
        return "OpenLLMEmbedding"

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._vectors([query], self.query_prompt_name)[0]

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return (await self._avectors([query], self.query_prompt_name))[0]

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    async def _aget_text_embedding(self, text: str) -> list[float]:
        return (await self._aget_text_embeddings([text]))[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return self._vectors(texts, self.document_prompt_name)

    async def _aget_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return await self._avectors(texts, self.document_prompt_name)
