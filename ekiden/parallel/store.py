"""torch's TCPStore, the rendezvous in which TP ranks tell each other their addresses.

It has no authentication, so it listens only on loopback, and followers reach it through a tunnel that asks for the
secret.
"""

import socket
import threading
from contextlib import suppress
from typing import Any

from torch import distributed

from ekiden.core.rpc import listen
from ekiden.parallel.handshake import Acceptor, connect

dist: Any = distributed  # Its classes are not typed.
_LOOPBACK = "127.0.0.1"


def host_store(host: str, secret: str) -> tuple[Any, Acceptor]:
    """Start the store. Returns it and the end of its tunnel on `host`, which the caller must close."""
    listener = socket.create_server((_LOOPBACK, 0))  # Left to itself, it would listen on every interface.
    address = listener.getsockname()
    store = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, Acceptor(
        listen(host, 0, "--tp-leader"), secret, lambda rank: _splice(rank, socket.create_connection(address))
    )


def join_store(host: str, port: int, secret: str) -> Any:
    """Connect to the store whose tunnel ends at that address. The local end lasts as long as the process."""
    listener = socket.create_server((_LOOPBACK, 0))

    def forward() -> None:
        while True:  # A backend may open further connections.
            _splice(listener.accept()[0], connect(host, port, secret))

    threading.Thread(target=forward, daemon=True).start()
    return dist.TCPStore(*listener.getsockname())


def _splice(first: socket.socket, second: socket.socket) -> None:
    for source, target in (first, second), (second, first):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=_copy, args=(source.dup(), target.dup()), daemon=True).start()
    first.close()
    second.close()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with source, target:
        with suppress(OSError):
            while data := source.recv(2**16):
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
