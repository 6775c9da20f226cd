"""Ollama's API, under /api."""

from openllm.server.http.dialects.ollama import embeddings, generation, models

ROUTES = (*generation.ROUTES, *embeddings.ROUTES, *models.ROUTES)
