"""API keys: which clients a router admits, and whose prefix cache each may use."""

import hashlib
from collections.abc import Iterable, Mapping

from ekiden.core.errors import EkidenError


class UnauthorizedError(EkidenError):
    cause = "unauthorized"


class ForbiddenError(EkidenError):
    """The client's key is not enough for what it asks."""

    cause = "unauthorized"


class ApiKeys:
    """The keys that admit clients. It compares digests, so the time that a check takes says nothing about a key."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = frozenset(map(_digest, keys))

    @property
    def required(self) -> bool:
        return bool(self._digests)

    def authenticate(self, headers: Mapping[str, str]) -> str:
        """Check OpenAI's header and Anthropic's, and return the client's tenant.

        The tenant follows from the keys that admitted the client or, if none is required, from all that it presented.
        """
        authorization, api_key = headers.get("authorization", ""), headers.get("x-api-key", "")
        scheme, _, bearer = authorization.strip().partition(" ")
        if scheme.lower() != "bearer":  # Such as the password that a proxy has checked.
            bearer = "" if self.required else authorization
        presented = {_digest(key) for key in (bearer.strip(), api_key.strip()) if key}
        if self.required and not (presented := presented & self._digests):
            raise UnauthorizedError("send the API key in the header 'Authorization: Bearer KEY'")
        return ",".join(sorted(presented))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
