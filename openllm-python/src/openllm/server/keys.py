"""API keys, for any transport."""

import hashlib
import hmac
from collections.abc import Iterable

from openllm.server.errors import Failure

ANYONE = "anyone"


class ApiKeys:
    """With no key at all, everyone is let in."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key.strip().encode()) for key in keys]  # A secret's file often ends in a newline.

    def identify(self, authorization: bytes, api_key: bytes) -> str | None:
        """Who offers these values of `Authorization` and `X-API-Key`, each empty if absent. None is a stranger."""
        if not self._digests:
            return ANYONE
        scheme, _, token = authorization.partition(b" ")
        offers = (_digest(token.strip() if scheme.lower() == b"bearer" else b""), _digest(api_key))
        # Every pair is compared, and as digests, so that the time tells neither which key nor how long it is.
        matches = [known for offer in offers for known in self._digests if hmac.compare_digest(offer, known)]
        return matches[0].hex() if matches else None


def wrong_key() -> Failure:
    return Failure(401, "invalid_api_key", "The API key is missing or wrong: send it as 'Authorization: Bearer KEY'.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
