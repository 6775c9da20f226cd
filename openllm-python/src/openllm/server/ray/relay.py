"""The front's ASGI application. It answers for health and metrics, and hands all else to Ray Serve's router."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from openllm.server import metrics
from openllm.server.access import record_of
from openllm.server.errors import Failure, describe
from openllm.server.http.body import read_body
from openllm.server.http.dialects import ROUTES
from openllm.server.http.route import LAST_WORDS_SECONDS, error_style
from openllm.server.http.sse import EventWriter
from openllm.server.http.watch import STALL_SECONDS, timed_out, watch
from openllm.server.ray.ledger import Ledger
from openllm.server.ray.messages import Call, Ending, Report

_TIMEOUT_MARGIN = 5
"""A replica's own timeout comes first, as it knows how to end a stream of each dialect."""
_SURVEY_SECONDS = 5
"""Less than Prometheus waits for a scrape."""
_SCOPE_KEYS = ("type", "method", "scheme", "path", "root_path", "query_string")
_KEY_HEADERS = (b"authorization", b"x-api-key")


class Relay:
    """It stands behind a `Gate`."""

    def __init__(
        self, replicas: DeploymentHandle, is_ready: Callable[[], bool], timeout: float, image_room: int
    ) -> None:
        self._replicas = replicas
        self._answers = replicas.options(method_name="answer", stream=True)
        self._is_ready = is_ready
        self._timeout = timeout
        self._image_rooms = {route.path: image_room for route in ROUTES if route.takes_images}
        self._ledger = Ledger()
        self._open_replies: set[Any] = set()
        self._living: list[Report] = []
        self._own_routes = {"/livez": _live, "/healthz": _live, "/readyz": self._ready, "/metrics": self._scrape}
        self._own_routes |= {"/health": self._health, "/v1/health": self._health}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await Router().lifespan(scope, receive, send)
            return
        style = error_style(ROUTES, scope["path"])
        record, writer = record_of(scope), EventWriter(send, style.stream_format)
        try:
            if scope["method"] in ("GET", "HEAD") and scope["path"] in self._own_routes:
                reply = await self._own_routes[scope["path"]]()
            else:
                reply = await self._forward(Request(scope, receive), writer)
        except Exception as error:
            record.failure = self._describe(error, record.id)
            reply = Response(style.event(record.failure)) if writer.started else style.response(record.failure)
        if not writer.started:
            await reply(scope, receive, send)
            return
        # If the client does not read, the response is left unfinished, and the server drops the connection.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS if record.failure is None else LAST_WORDS_SECONDS):
                await writer.write(bytes(reply.body), last=True)

    def abandon(self) -> None:
        """Cancel every request, from any thread."""
        for reply in self._open_replies.copy():
            reply.cancel()

    async def _forward(self, request: Request, writer: EventWriter) -> Response:
        record = record_of(request.scope)
        scope = {key: request.scope[key] for key in _SCOPE_KEYS}
        scope["headers"] = [header for header in request.scope["headers"] if header[0] not in _KEY_HEADERS]
        call = Call(record.id, record.caller, scope, await read_body(request, self._image_rooms.get(scope["path"], 0)))
        async with watch(request.receive, writer, self._timeout + _TIMEOUT_MARGIN), self._ask(call) as parts:
            while not isinstance(part := await anext(parts), Ending):
                if not writer.started:
                    await writer.start()
                await writer.write(part)
            await anext(parts, None)
        self._ledger.enter(part.report)
        record.model, record.usage = part.model, part.usage
        record.failure = None if part.failure is None else Failure(*part.failure)
        response = Response(part.body, part.status)
        response.raw_headers = list(part.headers)
        return response

    @contextlib.asynccontextmanager
    async def _ask(self, call: Call) -> AsyncIterator[AsyncIterator[bytes | Ending]]:
        reply = self._answers.remote(call)
        self._open_replies.add(reply)
        try:
            yield reply
        except BaseException:
            reply.cancel()
            raise
        finally:
            self._open_replies.remove(reply)

    def _describe(self, error: Exception, request_id: str) -> Failure:
        if isinstance(error, BackPressureError):
            return Failure(429, "overloaded", "Too many requests are waiting for a replica: try again shortly.")
        if isinstance(error, RayActorError | DeploymentUnavailableError):
            return Failure(503, "not_ready", "The replica that had this request has ended: send it again.")
        failure = describe(error, request_id)
        return timed_out(self._timeout) if failure.code == "timeout" else failure

    async def _ready(self) -> Response:
        if not self._is_ready():
            raise Failure(503, "not_ready", "No replica is ready: Ray is starting others.")
        return PlainTextResponse("\n")

    async def _health(self) -> Response:
        await self._ready()
        return JSONResponse({"status": "ok"})

    async def _scrape(self) -> Response:
        with contextlib.suppress(TimeoutError):  # A replica hangs. Until Ray removes it, the last gauges stand.
            self._living = await self._survey()
        for report in self._living:
            self._ledger.enter(report)
        return Response(self._ledger.render(self._living), media_type=metrics.CONTENT_TYPE)

    async def _survey(self) -> list[Report]:
        try:
            answers = self._replicas.broadcast("report")
            results = await answers.results_async(timeout_s=_SURVEY_SECONDS, return_exceptions=True)
        except DeploymentUnavailableError:
            return []
        return [result for result in results if isinstance(result, Report)]


async def _live() -> Response:
    return PlainTextResponse("\n")
