"""A small HTTP client for a running router."""

import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from ekiden.core.errors import EkidenError

_ERROR_LENGTH = 500


@dataclass(frozen=True)
class Remote:
    host: str
    port: int
    tls: bool
    api_key: str | None

    @property
    def url(self) -> str:
        from ekiden.core.rpc import join_address  # Here, so that --help loads no gRPC.

        return f"{'https' if self.tls else 'http'}://{join_address(self.host, self.port)}"

    def get(self, route: str) -> Any:
        with self.open(route, None, 10) as reply:
            return json.load(reply)

    @contextmanager
    def open(self, route: str, body: object, seconds: float) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {(self.api_key or '').strip()}"}
        content = None if body is None else json.dumps(body).encode()
        try:
            with urllib.request.urlopen(
                urllib.request.Request(self.url + route, content, headers), timeout=seconds
            ) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            reason = error.reason
            with suppress(ValueError, LookupError, TypeError):
                reason = "give the right --api-key" if error.code == 401 else json.load(error)["error"]["message"]
            raise EkidenError(f"{self.url} answered {error.code}: {reason[:_ERROR_LENGTH]}") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise EkidenError(
                f"no router answers at {self.url}: {getattr(error, 'reason', type(error).__name__)}"
            ) from None
