"""One log line and one count for each request. Neither holds any of its text."""

import logging
import time
import uuid
from collections.abc import Callable
from urllib.parse import quote

import attrs
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from openllm.server import metrics
from openllm.server.errors import Failure
from openllm.server.keys import ANYONE
from openllm_core.schemas import Usage

logger = logging.getLogger("openllm.access")

POLLED_PATHS = frozenset({"/livez", "/healthz", "/health", "/v1/health", "/readyz", "/metrics"})
_SCOPE_KEY = "openllm.record"


@attrs.define
class Record:
    """What the layers below learn about a request."""

    id: str
    caller: str = ANYONE
    """Stands for the API key that it carried."""
    status: int = 500
    model: str = ""
    """Its own name, whichever the request used. A name that means no model is left out, as a client chose it."""
    failure: Failure | None = None
    usage: Usage | None = None


def new_record(scope: Scope, request_id: str) -> Record:
    record = scope[_SCOPE_KEY] = Record(request_id)
    return record


def record_of(scope: Scope) -> Record:
    record: Record = scope[_SCOPE_KEY]
    return record


class AccessLog:
    """Gives each request an id, sent back as `X-Request-ID`, and reports how the request ended."""

    def __init__(self, app: ASGIApp, route_name: Callable[[str], str]) -> None:
        self._app = app
        self._route_name = route_name

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = new_record(scope, uuid.uuid4().hex)
        start = time.monotonic()

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        finally:
            if scope["path"] not in POLLED_PATHS or record.failure is not None:
                path = scope["path"]
                report(record, scope["method"], path, self._route_name(path), time.monotonic() - start)


def report(record: Record, method: str, path: str, route: str, seconds: float) -> None:
    """For any transport. `route` is the metrics' label, so a client must not be able to multiply it."""
    status = record.status if record.failure is None else record.failure.status
    metrics.count_request(route, status, seconds, record.model)
    details = f"id={record.id}"
    if record.model:
        details += f" model={quote(record.model, safe='/:', errors='replace')}"
    if (usage := record.usage) is not None and usage.prompt_tokens:
        details += f" prompt_tokens={usage.prompt_tokens} cached_tokens={usage.cached_tokens}"
        details += f" completion_tokens={usage.completion_tokens}"
    if record.failure is not None:
        metrics.ERRORS.labels(record.failure.code, record.model).inc()
        details += f" error={record.failure.code}"
    logger.info("%s %s %d %.3fs %s", method, quote(path[:200]), status, seconds, details)
