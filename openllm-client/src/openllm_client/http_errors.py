"""HTTP's failures, as core's errors."""

import json
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import httpx

from openllm_client.errors import AuthenticationError, ServerConnectionError, ServerTimeoutError
from openllm_client.transport import TryAgain
from openllm_core.exceptions import (
    ContextLengthError,
    GenerationError,
    MissingDependencyError,
    NotFoundError,
    OpenLLMException,
    OverloadedError,
    UnsupportedError,
    ValidationError,
)

RETRIED_STATUSES = frozenset({408, 429, 503})

_ERROR_BY_CODE: Mapping[str, type[OpenLLMException]] = {
    "context_length_exceeded": ContextLengthError,
    "unsupported_parameter": UnsupportedError,
    "missing_dependency": MissingDependencyError,
    "timeout": ServerTimeoutError,
}
_ERROR_BY_STATUS: Mapping[int, type[OpenLLMException]] = {
    400: ValidationError,
    401: AuthenticationError,
    404: NotFoundError,
    408: ServerTimeoutError,
    413: ValidationError,
    422: ValidationError,
    429: OverloadedError,
    500: GenerationError,
    502: ServerConnectionError,
    503: OverloadedError,
    504: ServerTimeoutError,
}


def read_error(error: Any, status: int = 500) -> OpenLLMException:
    """The exception for what stands under `error` in a reply or an event."""
    fields = error if isinstance(error, dict) else {"message": error}
    kind = _ERROR_BY_CODE.get(str(fields.get("code"))) or _ERROR_BY_STATUS.get(status, OpenLLMException)
    message = str(fields.get("message") or error)
    return kind(message, param=fields.get("param")) if issubclass(kind, ValidationError) else kind(message)


def refusal(response: httpx.Response, content: bytes) -> Exception:
    """The exception for a reply that is not a success."""
    status = response.status_code
    try:
        described = json.loads(content)["error"]
    except (ValueError, LookupError, TypeError):
        url = response.url.copy_with(userinfo=b"")
        cure = f"Use {response.headers['location']}." if response.has_redirect_location else "Is it an OpenLLM server?"
        described = f"{url} answered {status} {response.reason_phrase}." + (f" {cure}" if status < 408 else "")
    error = read_error(described, status)
    return TryAgain(error, _retry_after(response)) if status in RETRIED_STATUSES else error


def _retry_after(response: httpx.Response) -> float | None:
    value = response.headers.get("retry-after", "")
    try:
        return max(0.0, float(value))
    except ValueError:
        date = parsedate_tz(value)
        return max(0.0, mktime_tz(date) - time.time()) if date else None


@contextmanager
def network_errors(address: str, timeout: float, *, has_begun: bool) -> Iterator[None]:
    """Translate httpx's errors. Once a reply has begun, or was waited for in vain, the server has done the work."""
    try:
        yield
    except (httpx.ConnectError, httpx.ConnectTimeout) as error:
        if tls_error := _tls_cause(error):
            raise ServerConnectionError(_describe_tls_error(address, tls_error)) from error
        message = f"Cannot connect to {address}. Start a server with `openllm start`, or check the address."
        raise TryAgain(ServerConnectionError(message)) from error
    except httpx.TimeoutException as error:
        raise ServerTimeoutError(f"{address} sent nothing for {timeout:g} s. Raise the timeout.") from error
    except httpx.RequestError as error:
        reason = str(error).rstrip(".") or type(error).__name__
        broken = ServerConnectionError(f"The connection to {address} broke ({reason}).")
        raise (broken if has_begun else TryAgain(broken)) from error


def _tls_cause(error: BaseException | None) -> ssl.SSLError | None:
    while error is not None and not isinstance(error, ssl.SSLError):
        error = error.__cause__ or error.__context__
    return error


def _describe_tls_error(address: str, error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"The certificate of {address} is not trusted ({error.verify_message}). "
            "For a private one, set SSL_CERT_FILE to its authority's file."
        )
    return f"TLS with {address} failed ({error.reason}). If the server has no certificate, use http://."
