"""Who may name workers: a holder of the cluster secret or, if none was given, the user who runs the router."""

import asyncio
import hmac
import os
import secrets
import socket
import struct
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, closing, contextmanager

from ekiden.core.errors import OverloadedError
from ekiden.router.gateways.auth import ForbiddenError
from ekiden.router.verify.order import key_socket, sign

# A challenge is a time and a nonce, and no router keeps it: a load balancer may send the order to another.
CHALLENGE_SECONDS = 60
_CREDENTIALS = struct.Struct("iII")  # A pid, a uid and a gid.


class VerifyGate:
    def __init__(self, secret: str) -> None:
        self._key = secret or secrets.token_hex()
        self._socket_name = None if secret else secrets.token_hex(16)
        self._used: dict[str, int] = {}  # With their times.
        self._is_busy = False

    def challenge(self) -> dict[str, str | None]:
        return {"challenge": f"{int(time.time())}.{secrets.token_hex(16)}", "key_socket": self._socket_name}

    @contextmanager
    def admit(self, challenge: str, order: str, proof: str) -> Iterator[None]:
        """Let one run go on during the `with`, if its proof is right, fresh and new."""
        if not hmac.compare_digest(proof.encode(), sign(self._key, challenge, order).encode()):
            raise ForbiddenError("only a holder of this router's --cluster-secret may verify")
        now, issued = time.time(), challenge.partition(".")[0]
        self._used = {used: at for used, at in self._used.items() if now - at <= CHALLENGE_SECONDS}
        if challenge in self._used or not issued.isdecimal() or abs(now - int(issued)) > CHALLENGE_SECONDS:
            raise ForbiddenError(f"the challenge was used, or is over {CHALLENGE_SECONDS} s from this router's clock")
        self._used[challenge] = int(issued)
        if self._is_busy:
            raise OverloadedError("this router is already verifying")
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    @asynccontextmanager
    async def sharing_key(self) -> AsyncIterator[None]:
        """Without a secret, tell the key to this user's processes on this machine. A file would outlive a crash."""
        if not self._socket_name:
            yield
            return
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(key_socket(self._socket_name))
        with closing(await asyncio.start_unix_server(self._tell_key, sock=listener)):
            yield

    def _tell_key(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
            writer.write(self._key.encode())
        writer.close()
