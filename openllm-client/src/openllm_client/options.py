"""A client's arguments, checked and completed from the environment."""

import os

import attrs
import httpx

from openllm_core.exceptions import ValidationError

DEFAULT_ADDRESS = "localhost:3000"
DEFAULT_TIMEOUT = 600.0
DEFAULT_MAX_RETRIES = 2


@attrs.frozen
class Options:
    url: httpx.URL
    timeout: float
    api_key: str | None = attrs.field(repr=False)
    max_retries: int


def read_options(address: str | None, timeout: float, api_key: str | None, max_retries: int) -> Options:
    if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
        raise ValidationError(f"timeout must be a positive number of seconds, not {timeout!r}.", param="timeout")
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValidationError(f"max_retries must be 0 or more, not {max_retries!r}.", param="max_retries")
    return Options(_read_url(address), timeout, _read_api_key(api_key), max_retries)


def _read_url(address: str | None) -> httpx.URL:
    source = "The address" if address else "OPENLLM_ENDPOINT"
    text = (address or os.environ.get("OPENLLM_ENDPOINT") or DEFAULT_ADDRESS).strip()
    problem = ValidationError(
        f"{source} {text!r} is not a server's address. Give host:port, or an http or https URL.", param="address"
    )
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
    except httpx.InvalidURL as error:
        raise problem from error
    if url.scheme not in ("http", "https") or not url.host or "%" in url.host or not 0 <= (url.port or 0) < 2**16:
        raise problem
    # People paste the base URL that they gave to an OpenAI client.
    return url.copy_with(path=url.path.rstrip("/").removesuffix("/v1"))


def _read_api_key(api_key: str | None) -> str | None:
    key = (api_key or os.environ.get("OPENLLM_API_KEY") or os.environ.get("OPENLLM_AUTH_TOKEN") or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise ValidationError("The API key must be one line of ASCII text.", param="api_key")
    return key or None
