"""The HMAC handshake between TP ranks, in which both ends prove that they know the secret without sending it."""

import hmac
import logging
import secrets
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

log = logging.getLogger(__name__)

_HANDSHAKE_SECONDS = 10
_MAX_PENDING = 128  # Further callers wait in the listener's backlog.
_NONCE_BYTES = 32  # A proof is as long.


class WrongSecretError(ConnectionError):
    pass


class Acceptor:
    """Accepts connections on a thread of its own, and passes on those that prove the secret. It owns the listener."""

    def __init__(self, listener: socket.socket, secret: str, on_connection: Callable[[socket.socket], None]) -> None:
        self.host, self.port = listener.getsockname()[:2]
        self._listener, self._secret, self._on_connection = listener, secret, on_connection
        self._pending, self._has_warned = threading.Semaphore(_MAX_PENDING), False
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # Closing alone would not wake `accept`.

    def _accept(self) -> None:
        with suppress(OSError):
            while self._pending.acquire():
                connection, (caller, *_) = self._listener.accept()
                threading.Thread(target=self._admit, args=(connection, caller), daemon=True).start()

    def _admit(self, connection: socket.socket, caller: str) -> None:
        try:
            _check_caller(connection, self._secret)
        except OSError as error:
            connection.close()
            if isinstance(error, WrongSecretError) and not self._has_warned:
                self._has_warned = True
                log.warning("refused %s at the ranks' port: %s", caller, error)
            return
        finally:
            self._pending.release()
        self._on_connection(connection)


def connect(host: str, port: int, secret: str) -> socket.socket:
    """Connect to an `Acceptor`. Raises `WrongSecretError` unless it has the same secret."""
    connection = socket.create_connection((host, port), _HANDSHAKE_SECONDS)
    try:
        nonces = _receive(connection) + (nonce := secrets.token_bytes(_NONCE_BYTES))
        connection.sendall(nonce + _proof(secret, b"caller", nonces))
        if not hmac.compare_digest(_receive(connection), _proof(secret, b"acceptor", nonces)):
            raise WrongSecretError("it has another --cluster-secret")
    except OSError:
        connection.close()
        raise
    connection.settimeout(None)
    return connection


def _check_caller(connection: socket.socket, secret: str) -> None:
    """Run the acceptor's side. The caller proves itself first, so a stranger gets nothing to test guesses against."""
    connection.settimeout(_HANDSHAKE_SECONDS)
    connection.sendall(nonce := secrets.token_bytes(_NONCE_BYTES))
    nonces = nonce + _receive(connection)
    if not hmac.compare_digest(_receive(connection), _proof(secret, b"caller", nonces)):
        connection.sendall(bytes(_NONCE_BYTES))  # So that it can tell a refusal from a broken connection.
        raise WrongSecretError("it has another --cluster-secret")
    connection.sendall(_proof(secret, b"acceptor", nonces))
    connection.settimeout(None)


def _proof(secret: str, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(secret.encode(errors="surrogateescape"), side + nonces, "sha256")


def _receive(connection: socket.socket) -> bytes:
    received = b""
    while len(received) < _NONCE_BYTES:
        if not (piece := connection.recv(_NONCE_BYTES - len(received))):
            raise ConnectionError("the connection was closed")
        received += piece
    return received
