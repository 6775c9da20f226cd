"""How an error reaches a client: `describe` gives it a status and a code, and a dialect's `ErrorStyle` its shape."""

import logging
from collections.abc import Callable, Mapping

import attrs
from pydantic_core import to_json
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.server.http import sse
from openllm_core.exceptions import (
    ContextLengthError,
    MissingDependencyError,
    NotFoundError,
    OpenLLMException,
    OverloadedError,
    UnsupportedError,
    ValidationError,
)

logger = logging.getLogger("openllm.server")

_STATUSES: tuple[tuple[type[Exception], int, str], ...] = (
    (ContextLengthError, 400, "context_length_exceeded"),
    (UnsupportedError, 400, "unsupported_parameter"),
    (ValidationError, 400, "invalid_value"),
    (NotFoundError, 404, "model_not_found"),
    (OverloadedError, 429, "overloaded"),
    (MissingDependencyError, 501, "missing_dependency"),
    (OpenLLMException, 500, "generation_failed"),
)
_HEADERS: Mapping[int, Mapping[str, str]] = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


class Failure(Exception):
    """An error as HTTP tells it."""

    def __init__(self, status: int, code: str, message: str, *, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.message = message
        self.param = param


def no_such_route(method: str, path: str, status: int = 404) -> Failure:
    return Failure(status, "unknown_route", f"There is no route {method} {path[:200]!r}: /docs.json lists them.")


def describe(error: Exception, request_id: str) -> Failure:
    """An error that was not raised on purpose is logged, and its text stays on the server."""
    if isinstance(error, Failure):
        return error
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            return Failure(status, code, str(error), param=getattr(error, "param", None))
    logger.error("request %s failed", request_id, exc_info=error)
    return Failure(500, "internal_error", f"The server failed: its log has the cause, under request {request_id}.")


@attrs.frozen
class ErrorStyle:
    """One dialect's way to write an error."""

    schema: type
    body: Callable[[Failure], object]
    event_name: str | None = None
    stream_format: sse.StreamFormat = sse.FORMAT
    """That of the dialect's streams, which an error may end."""

    def response(self, failure: Failure) -> Response:
        return Response(to_json(self.body(failure)), failure.status, _HEADERS.get(failure.status), "application/json")

    def event(self, failure: Failure) -> bytes:
        return self.stream_format.event(self.body(failure), self.event_name)


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str


class ErrorReply(TypedDict):
    error: Error


def openai_body(failure: Failure) -> ErrorReply:
    usual = "server_error" if failure.status >= 500 else "invalid_request_error"
    kind = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}.get(failure.status, usual)
    return {"error": {"message": failure.message, "type": kind, "param": failure.param, "code": failure.code}}


OPENAI_ERRORS = ErrorStyle(ErrorReply, openai_body)
"""The style of the native routes too."""
