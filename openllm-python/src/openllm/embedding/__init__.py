"""Embeddings and reranking, from sentence-transformers checkpoints. Nothing heavy is imported before one loads."""

from openllm.embedding.embedder import Embedder
from openllm.embedding.recipe import Kind, is_embedding_model, kind_of
from openllm.embedding.reranker import Reranker

__all__ = ["Embedder", "Kind", "Reranker", "is_embedding_model", "kind_of"]
