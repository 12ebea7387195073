"""Checks API keys."""

import hashlib
import hmac
from collections.abc import Iterable

from gaudi_serve.cluster.api.errors import ApiError


class Keys:
    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key.encode()) for key in keys]

    def account_of(self, authorization: str) -> str:
        """A name for the key in this header, from which the key cannot be read."""
        if not self._digests:
            return ""
        scheme, _, key = authorization.partition(" ")
        # Digests have one length and all are compared, so the time taken says nothing of the keys.
        given = _digest(key.encode("latin-1").strip())
        num_matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        if scheme.lower() != "bearer" or not num_matches:
            raise ApiError(
                401,
                "send a valid API key in the header 'Authorization: Bearer KEY'",
                code="invalid_api_key",
                headers={"www-authenticate": "Bearer"},
            )
        return given[:32]


def _digest(key: bytes) -> str:
    return hashlib.sha256(b"gaudi-serve account " + key).hexdigest()
