"""A client's arguments, checked and completed from the environment."""

import json
import os
import re
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

import attrs

from openllm_core.exceptions import ValidationError

DEFAULT_ADDRESS = "localhost:3000"
DEFAULT_TIMEOUT = 600.0
DEFAULT_MAX_RETRIES = 2

_HOST = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?|[0-9a-f:.]+:[0-9a-f.]*")


@attrs.frozen
class Options:
    url: SplitResult = attrs.field(repr=False)
    timeout: float
    api_key: str | None = attrs.field(repr=False)
    max_retries: int
    model: str | None = None

    @property
    def address(self) -> str:
        """The URL without a password that it may hold, fit for messages."""
        return self.url._replace(netloc=self.url.netloc.rpartition("@")[2]).geturl()


def read_options(
    address: str | None, timeout: float, api_key: str | None, max_retries: int, model: str | None = None
) -> Options:
    if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
        raise ValidationError(f"timeout must be a positive number of seconds, not {timeout!r}.", param="timeout")
    if not isinstance(max_retries, int) or max_retries < 0:
        raise ValidationError(f"max_retries must be 0 or more, not {max_retries!r}.", param="max_retries")
    return Options(_read_url(address), timeout, _read_api_key(api_key), max_retries, model)


def _read_url(address: str | None) -> SplitResult:
    text = (address or os.environ.get("OPENLLM_ENDPOINT") or DEFAULT_ADDRESS).strip()
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and _HOST.fullmatch(url.hostname or "") and url.port != 0:
            # People paste the base URL that they gave to an OpenAI client.
            return url._replace(path=url.path.rstrip("/").removesuffix("/v1"), query="", fragment="")
    source = "The address" if address else "OPENLLM_ENDPOINT"
    raise ValidationError(f"{source} must be host:port or an http or https URL, not {text!r}.", param="address")


def _read_api_key(api_key: str | None) -> str | None:
    key = (api_key or _servers_key()).strip()
    if not (key.isascii() and key.isprintable()):
        raise ValidationError("The API key must be one line of ASCII text.", param="api_key")
    return key or None


def _servers_key() -> str:
    """A server reads the same variable, and takes several keys as a JSON list."""
    text = os.environ.get("OPENLLM_API_KEY", "")
    with suppress(ValueError):
        match json.loads(text):
            case [str() as first, *_]:
                return first
    return text
