"""Who may share a cached prefix. A hit shows in `cached_tokens` and in the time, and so tells what another sent."""

import contextlib
import contextvars
import hashlib
from collections.abc import Iterator

from openllm_core.exceptions import ValidationError

_scope: contextvars.ContextVar[bytes] = contextvars.ContextVar("cache_scope", default=b"")


@contextlib.contextmanager
def cache_scope(*salts: object) -> Iterator[None]:
    """Salt every request that is made within, also by a hook that passes no keyword on."""
    token = _scope.set(salted(*salts))
    try:
        yield
    finally:
        _scope.reset(token)


def salted(*salts: object) -> bytes:
    """The current scope, narrowed by each of the salts that is not None."""
    scope = _scope.get()
    for salt in salts:
        if salt is None:
            continue
        if not isinstance(salt, str) or not salt:
            raise ValidationError("cache_salt must be a string that is not empty.", param="cache_salt")
        scope = hashlib.sha256(scope.hex().encode() + b"/" + salt.encode(errors="surrogatepass")).digest()
    return scope
