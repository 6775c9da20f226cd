"""One module for each dialect. Each only translates, and lists its `ROUTES`."""

from openllm.server.dialects import chat, completions, embeddings, models, native, rerank, tokens
from openllm.server.dialects.system import system_routes

_API = (
    *native.ROUTES,
    *chat.ROUTES,
    *completions.ROUTES,
    *embeddings.ROUTES,
    *models.ROUTES,
    *rerank.ROUTES,
    *tokens.ROUTES,
)
ROUTES = (*_API, *system_routes(_API))
