"""Health, metrics and the OpenAPI document. Within a BentoML service, BentoML answers for health first."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from starlette.responses import PlainTextResponse, Response

from openllm.server import metrics
from openllm.server.errors import Failure
from openllm.server.exchange import Exchange
from openllm.server.http.openapi import openapi_document
from openllm.server.http.route import GET, Route


async def live(exchange: Exchange, body: None) -> Response:
    """Answer while the process runs."""
    return PlainTextResponse("\n")


async def ready(exchange: Exchange, body: None) -> Response:
    """Answer while the model can take requests."""
    if not exchange.catalog.is_ready:
        raise Failure(503, "not_ready", "The engine has failed: restart the server.")
    return PlainTextResponse("\n")


async def health(exchange: Exchange, body: None) -> dict[str, str]:
    """The same as /readyz, in llama-server's shape."""
    await ready(exchange, body)
    return {"status": "ok"}


async def scrape(exchange: Exchange, body: None) -> Response:
    """Prometheus metrics, summed over the workers."""
    exchange.catalog.sample()
    return Response(await asyncio.to_thread(metrics.render), media_type=metrics.CONTENT_TYPE)


def system_routes(others: Sequence[Route]) -> Sequence[Route]:
    @functools.cache
    def document() -> dict[str, Any]:
        return openapi_document([*others, *routes])

    async def describe(exchange: Exchange, body: None) -> dict[str, Any]:
        """This OpenAPI document."""
        return await asyncio.to_thread(document)

    routes: Sequence[Route] = (
        Route("/livez", live, GET, reply=str, public=True),
        Route("/healthz", live, GET, reply=str, public=True),
        Route("/readyz", ready, GET, reply=str, public=True),
        Route("/health", health, GET, reply=dict[str, str], public=True),
        Route("/v1/health", health, GET, reply=dict[str, str], public=True),
        Route("/metrics", scrape, GET, reply=str),
        Route("/docs.json", describe, GET, reply=dict[str, Any]),
    )
    return routes
