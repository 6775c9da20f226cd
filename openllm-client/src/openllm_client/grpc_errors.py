"""gRPC's failures, as core's errors."""

from collections.abc import Iterable, Mapping
from typing import cast
from urllib.parse import unquote

import grpc
from grpc import StatusCode

from openllm_client.errors import ServerConnectionError, ServerTimeoutError
from openllm_client.http_errors import RETRIED_STATUSES, read_error
from openllm_client.proto import ERROR_CODE_KEY, ERROR_PARAM_KEY
from openllm_client.transport import TryAgain
from openllm_core.exceptions import OpenLLMException, ValidationError

_HTTP_STATUSES: Mapping[StatusCode, int] = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}
_NO_SUCH_SERVICE = "Is it an OpenLLM server, started with `openllm start-grpc`?"


def silence(address: str, timeout: float) -> ServerTimeoutError:
    return ServerTimeoutError(f"{address} sent nothing for {timeout:g} s. Raise the timeout.")


def translate(error: grpc.RpcError, address: str, timeout: float) -> Exception:
    """One of core's errors, or `TryAgain`."""
    trailers = dict(iter(cast("Iterable[tuple[str, str]]", error.trailing_metadata() or ())))
    if ERROR_CODE_KEY not in trailers:
        return _from_grpc_itself(error.code(), " ".join((error.details() or "").split()), address, timeout)
    status = _HTTP_STATUSES.get(error.code(), 500)
    param = unquote(trailers.get(ERROR_PARAM_KEY, "")) or None
    refusal = read_error({"message": error.details(), "code": trailers[ERROR_CODE_KEY], "param": param}, status)
    if status not in RETRIED_STATUSES:
        return refusal
    pushback = trailers.get("grpc-retry-pushback-ms", "")
    return TryAgain(refusal, int(pushback) / 1000 if pushback.isdecimal() else None)


def _from_grpc_itself(code: StatusCode, details: str, address: str, timeout: float) -> Exception:
    match code:
        case StatusCode.DEADLINE_EXCEEDED:
            return silence(address, timeout)
        case StatusCode.RESOURCE_EXHAUSTED if "larger than max" in details:
            return ValidationError(f"The request is over the server's limit: {details}.")
        case StatusCode.UNIMPLEMENTED:
            return OpenLLMException(f"{address} does not have this method. {_NO_SUCH_SERVICE}")
        case StatusCode.UNAVAILABLE:
            return _from_connection(details, address)
        case StatusCode.CANCELLED:
            return ServerConnectionError(f"The connection to {address} broke ({details}).")
    return OpenLLMException(f"{address} answered {code.name} ({details}). {_NO_SUCH_SERVICE}")


def _from_connection(details: str, address: str) -> Exception:
    # gRPC has one code for all of these, and tells them apart only in words.
    reason = details.rpartition("last error: ")[2]
    if "CERTIFICATE_VERIFY_FAILED" in details or "verification" in details.lower():
        cure = "For a private one, set SSL_CERT_FILE to its authority's file."
        return ServerConnectionError(f"The certificate of {address} is not trusted ({reason}). {cure}")
    if "SSL_ERROR_SSL" in details:
        return ServerConnectionError(f"TLS with {address} failed. If the server has no certificate, use http://.")
    if "failed to connect" in details or "resol" in details:
        cure = "Start a server with `openllm start-grpc`, or check the address, and whether it needs https://."
        return TryAgain(ServerConnectionError(f"Cannot connect to {address} over gRPC. {cure}"))
    return TryAgain(ServerConnectionError(f"The connection to {address} broke ({reason})."))
