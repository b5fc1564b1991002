"""Authenticates calls to workers, by the cluster's secret and, with mutual TLS, by a certificate of its CA."""

import asyncio
import hmac
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import grpc

from ekiden.core.errors import StartupError
from ekiden.core.rpc import make_server, open_channel

log = logging.getLogger(__name__)

# Workers are called by addresses that no certificate could list.
WORKER_NAME = "ekiden-worker"
_HEADER = "ekiden-secret"
_REFUSED_SECONDS = 5


class Identity(NamedTuple):
    """The TLS files: a certificate chain, its key, and the CA that must have signed peers' certificates."""

    certificate: Path
    key: Path
    authority: Path | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> "Identity":
        """Return the files in a folder, under the names that a Kubernetes Secret gives them."""
        return cls(folder / "tls.crt", folder / "tls.key", folder / "ca.crt")

    def check(self, flags: str) -> "Identity":
        """Return it, or raise a StartupError that names `flags` if its files do not load together."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.certificate, self.key, password="")
            if self.authority:
                context.load_verify_locations(self.authority)
        except OSError as error:
            files = ", ".join(map(str, filter(None, self)))
            raise StartupError(
                f"{flags} must give PEM files that belong together, with no password ({files}): {error}"
            ) from None
        return self

    def for_server(self) -> grpc.ServerCredentials:
        pair, roots = (self.key.read_bytes(), self.certificate.read_bytes()), self._roots()
        return grpc.ssl_server_credentials([pair], roots, require_client_auth=bool(roots))

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self._roots(), self.key.read_bytes(), self.certificate.read_bytes())

    def _roots(self) -> bytes | None:
        return self.authority.read_bytes() if self.authority else None


@dataclass(frozen=True)
class Access:
    """The cluster's credentials, with which workers listen and their callers connect."""

    secret: str = field(default="", repr=False)
    identity: Identity | None = None

    def make_server(self, address: str) -> tuple[grpc.aio.Server, int]:
        guards = [_AuthInterceptor(self._token)] if self.secret else []
        return make_server(address, credentials=self.identity.for_server() if self.identity else None, guards=guards)

    @asynccontextmanager
    async def connect(self, address: str) -> AsyncIterator[grpc.aio.Channel]:
        """Open a channel to a worker.

        A failed call ends the `with`. Unless it was a refusal, that only means that the worker is gone.
        """
        credentials = self.identity.for_client() if self.identity else None
        async with open_channel(address, credentials, WORKER_NAME) as channel:
            try:
                yield cast(grpc.aio.Channel, _AuthenticatedChannel(channel, self._token)) if self.secret else channel
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNAUTHENTICATED or "handshake" in str(error.details()).lower():
                    log.warning("cannot use the worker at %s: %s", address, error.details())
                    await asyncio.sleep(_REFUSED_SECONDS)

    def sign(self, text: str) -> str:
        """Return an HMAC of the text, which only those who know the secret can make."""
        return hmac.new(self.secret.encode(errors="surrogateescape"), text.encode(), "sha256").hexdigest()

    @property
    def _token(self) -> str:
        """The token that calls carry. It is a valid header whatever the secret, and does not let its reader sign."""
        return self.sign("calls")


class _AuthenticatedChannel:
    """A channel whose calls carry the token. An interceptor would put a task in the way of each message."""

    def __init__(self, channel: grpc.aio.Channel, token: str) -> None:
        self._channel, self._metadata = channel, ((_HEADER, token),)

    def __getattr__(self, call_type: str) -> Callable[..., Any]:
        make = getattr(self._channel, call_type)
        return lambda *arguments, **options: partial(make(*arguments, **options), metadata=self._metadata)


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        if hmac.compare_digest(str(dict(details.invocation_metadata).get(_HEADER)).encode(), self._token):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(messages: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "it has another --cluster-secret")
