"""How a call's end reaches its client, the log and the metrics."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import grpc
from grpc import StatusCode

from openllm.server.access import Record, report
from openllm.server.errors import Failure
from openllm_client.proto import ERROR_CODE_KEY, ERROR_PARAM_KEY, SERVICE

if TYPE_CHECKING:
    Context = grpc.aio.ServicerContext[bytes, bytes]
else:
    Context = Any

_PATHS = frozenset(f"/{SERVICE.full_name}/{method.name}" for method in SERVICE.methods)
_CODES: Mapping[int, StatusCode] = {
    400: StatusCode.INVALID_ARGUMENT,
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.DEADLINE_EXCEEDED,
    413: StatusCode.INVALID_ARGUMENT,  # Not RESOURCE_EXHAUSTED, which clients try again.
    429: StatusCode.RESOURCE_EXHAUSTED,
    499: StatusCode.CANCELLED,
    501: StatusCode.UNIMPLEMENTED,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
_PUSHBACK_MILLISECONDS = {429: "1000", 503: "5000"}
"""gRPC's `Retry-After`."""

# Clients drop trailers of over 8 KiB, the status with them, and percent-encoding may triple these.
_MAX_MESSAGE_BYTES = 2000
_MAX_PARAM_BYTES = 200


def conclude(context: Context, path: str, record: Record, seconds: float) -> None:
    """The log and the metrics count by HTTP's statuses, so that one dashboard fits both servers."""
    trailers = {"x-request-id": record.id}
    if record.failure is not None:
        context.set_code(_CODES.get(record.failure.status, StatusCode.INTERNAL))
        context.set_details(_cut(record.failure.message, _MAX_MESSAGE_BYTES))
        trailers |= _describe(record.failure)
    context.set_trailing_metadata(tuple(trailers.items()))
    report(record, "gRPC", path, path if path in _PATHS else "other", seconds)


def _describe(failure: Failure) -> dict[str, str]:
    trailers = {ERROR_CODE_KEY: failure.code}
    if failure.param:
        trailers[ERROR_PARAM_KEY] = quote(_cut(failure.param, _MAX_PARAM_BYTES), safe="[]")
    if failure.status in _PUSHBACK_MILLISECONDS:
        trailers["grpc-retry-pushback-ms"] = _PUSHBACK_MILLISECONDS[failure.status]
    return trailers


def _cut(text: str, num_bytes: int) -> str:
    return text.encode(errors="replace")[:num_bytes].decode(errors="ignore")
