"""LangChain's embeddings."""

from langchain_core.embeddings import Embeddings

from openllm.integrations.fields import Embedding


class OpenLLMEmbeddings(Embedding, Embeddings):
    """Vectors from the embedding model of `llm`, or of the server at `address`."""

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        return self._vectors(texts, self.document_prompt_name)

    async def aembed_documents(self, texts: list[str]) -> list[list[float]]:
        return await self._avectors(texts, self.document_prompt_name)

    def embed_query(self, text: str) -> list[float]:
        return self._vectors([text], self.query_prompt_name)[0]

    async def aembed_query(self, text: str) -> list[float]:
        return (await self._avectors([text], self.query_prompt_name))[0]
