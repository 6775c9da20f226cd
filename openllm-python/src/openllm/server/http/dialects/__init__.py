"""One module for each dialect. Each only translates, and lists its `ROUTES`."""

from openllm.server.http.dialects import (
    anthropic,
    chat,
    completions,
    embeddings,
    infill,
    models,
    native,
    ollama,
    page,
    rerank,
    responses,
    tokens,
)
from openllm.server.http.dialects.system import system_routes

_API = (
    *native.ROUTES,
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *anthropic.ROUTES,
    *embeddings.ROUTES,
    *models.ROUTES,
    *rerank.ROUTES,
    *tokens.ROUTES,
    *infill.ROUTES,
    *ollama.ROUTES,
    *page.ROUTES,
)
ROUTES = (*_API, *system_routes(_API))
