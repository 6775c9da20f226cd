"""API keys, for any transport."""

import hashlib
import hmac
from collections.abc import Iterable

from openllm.server.errors import Failure


class ApiKeys:
    """With no key at all, everyone is let in."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key.strip().encode()) for key in keys]  # A secret's file often ends in a newline.

    def admit(self, authorization: bytes, api_key: bytes) -> bool:
        """Judge the values of the headers `Authorization` and `X-API-Key`, each empty if absent."""
        if not self._digests:
            return True
        scheme, _, token = authorization.partition(b" ")
        offers = (_digest(token.strip() if scheme.lower() == b"bearer" else b""), _digest(api_key))
        # Every pair is compared, and as digests, so that the time tells neither which key nor how long it is.
        return sum(hmac.compare_digest(offer, known) for offer in offers for known in self._digests) > 0


def wrong_key() -> Failure:
    return Failure(401, "invalid_api_key", "The API key is missing or wrong: send it as 'Authorization: Bearer KEY'.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
