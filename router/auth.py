"""Which clients a router admits, and whose cache each may use."""

import hmac

from ekiden.core.errors import EkidenError


class UnauthorizedError(EkidenError):
    pass


class ApiKeys:
    def __init__(self, key: str | None) -> None:
        self._key = key

    def authenticate(self, authorization: str, api_key: str = "") -> str:
        """Check the values of OpenAI's header and of Anthropic's, and return the client's tenant."""
        scheme, _, bearer = authorization.partition(" ")
        keys = bearer.strip() if scheme.lower() == "bearer" else "", api_key
        if self._key and not any(hmac.compare_digest(key.encode(), self._key.encode()) for key in keys):
            raise UnauthorizedError("send the API key in the header 'Authorization: Bearer KEY'")
        return ""
