"""JSON messages between a worker's first rank and one of its others."""

import socket
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import orjson

SILENCE_SECONDS = 30
_SIGN_OF_LIFE_SECONDS = 1
_MAX_MESSAGE_BYTES = 2**30


class ChannelClosedError(Exception):
    pass


class Channel:
    """Any thread may send, and one receives."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.own_address: str = connected.getsockname()[0]
        self._socket, self._messages = connected, Connection(connected.dup().detach())
        self._sending = threading.Lock()
        threading.Thread(target=self._show_life, daemon=True).start()

    def send(self, message: object) -> bool:
        """A failure is also seen by whoever receives, and is theirs to report."""
        with self._sending, suppress(OSError):
            self._messages.send_bytes(orjson.dumps(message, default=list))
            return True
        return False

    def receive(self) -> dict[str, Any]:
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

    def _show_life(self) -> None:
        while self.send(None):
            time.sleep(_SIGN_OF_LIFE_SECONDS)
