"""JSON messages between a worker's TP leader (its first rank) and one follower."""

import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import orjson

SILENCE_SECONDS = 30
_HEARTBEAT_SECONDS = 1
_MAX_MESSAGE_BYTES = 2**30


class ChannelClosedError(Exception):
    pass


class Channel:
    """Messages and heartbeats over a connection that has passed the handshake. Any thread may send; one receives."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_address: str = connected.getsockname()[0]
        self._socket, self._messages = connected, Connection(connected.dup().detach())
        self._send_lock = threading.Lock()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, message: object) -> bool:
        """Send a message, and return whether that worked. The receiving thread also sees a failure, and reports it."""
        with self._send_lock, suppress(OSError):
            self._messages.send_bytes(orjson.dumps(message, default=list))
            return True
        return False

    def receive(self) -> dict[str, Any]:
        """Wait for the next message. Raises `ChannelClosedError` if the peer has ended or sends no heartbeat."""
        try:
            while self._messages.poll(SILENCE_SECONDS):
                if isinstance(message := orjson.loads(self._messages.recv_bytes(_MAX_MESSAGE_BYTES)), dict):
                    return message
        except (EOFError, OSError, ValueError):
            raise ChannelClosedError("has ended") from None
        raise ChannelClosedError(f"has been silent for {SILENCE_SECONDS} s")

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _send_heartbeats(self) -> None:
        while self.send(None):
            time.sleep(_HEARTBEAT_SECONDS)
