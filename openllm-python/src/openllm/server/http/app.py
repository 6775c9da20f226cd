"""The ASGI application."""

from collections.abc import Callable

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from openllm.llm.llm import LLM
from openllm.server.access import record_of
from openllm.server.catalog.catalog import Catalog
from openllm.server.errors import no_such_route
from openllm.server.http.dialects import ROUTES
from openllm.server.http.gate import Gate
from openllm.server.http.route import Endpoint, error_style
from openllm.settings import ServerSettings


def create_app(llm: LLM, settings: ServerSettings) -> ASGIApp:
    """Every route with every guard, for any ASGI server. The caller loads the model, and closes it."""
    catalog = Catalog.of_one(llm, settings)
    return Gate(create_router(lambda: catalog), settings=settings, routes=ROUTES)


def create_router(catalog: Callable[[], Catalog]) -> ASGIApp:
    """The routes alone, to stand behind a `Gate`. The catalog is asked for with each request, so it may come later."""
    routes = [routing.Route(route.path, Endpoint(route, catalog), methods=route.methods) for route in ROUTES]
    app = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    app.router.redirect_slashes = False
    # BentoML answers by itself for any path that a mounted Starlette lacks, so it is given a plain callable.
    return app.__call__


async def _no_such_route(request: Request, error: Exception) -> Response:
    status, headers = (error.status_code, error.headers) if isinstance(error, HTTPException) else (404, None)
    failure = record_of(request.scope).failure = no_such_route(request.method, request.scope["path"], status)
    response = error_style(ROUTES, request.scope["path"]).response(failure)
    response.headers.update(headers or {})
    return response
