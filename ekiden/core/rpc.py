"""gRPC channels and servers, and the addresses they use."""

import asyncio
import ipaddress
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import grpc

from ekiden.core.errors import StartupError

# Raise it with any change to what internal.proto means.
PROTOCOL_VERSION = 15
_PENDING_CALLS = 2**14
_INTERNAL_MESSAGE_BYTES = 256 * 2**20
# A closed channel keeps its connection until the last of its calls is garbage. A connection in use always has a call.
_IDLE_SECONDS = 10


def open_channel(address: str, credentials: grpc.ChannelCredentials | None = None, name: str = "") -> grpc.aio.Channel:
    """Open a channel to a worker.

    Its calls fail within 8 s of the worker freezing. With TLS, the worker's certificate must be for `name`.
    """
    options = {
        "grpc.max_receive_message_length": _INTERNAL_MESSAGE_BYTES,
        "grpc.keepalive_time_ms": 2000,
        "grpc.keepalive_timeout_ms": 6000,
        "grpc.http2.ping_timeout_ms": 6000,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.use_local_subchannel_pool": 1,  # A new channel does not inherit an old one's back-off.
        "grpc.enable_http_proxy": 0,
    }
    if credentials:
        return grpc.aio.secure_channel(
            address, credentials, [*options.items(), ("grpc.ssl_target_name_override", name)]
        )
    return grpc.aio.insecure_channel(address, list(options.items()))


def make_server(
    address: str,
    credentials: grpc.ServerCredentials | None = None,
    guards: Sequence[grpc.aio.ServerInterceptor] = (),
    options: Mapping[str, int] | None = None,
) -> tuple[grpc.aio.Server, int]:
    """Return a server that is bound but not yet started, and its port."""
    defaults = {
        "grpc.max_receive_message_length": _INTERNAL_MESSAGE_BYTES,
        "grpc.http2.min_ping_interval_without_data_ms": 500,
        "grpc.keepalive_time_ms": 10_000,
        "grpc.max_connection_idle_ms": int(_IDLE_SECONDS * 1000),
        # Past these, gRPC cancels calls that the event loop has yet to take, with no reason given.
        "grpc.server.max_pending_requests": _PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _PENDING_CALLS,
        "grpc.so_reuseport": 0,  # Or a second server would quietly share the port.
    }
    server = grpc.aio.server(interceptors=guards, options=list({**defaults, **(options or {})}.items()))
    try:
        return server, server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(
            address
        )
    except RuntimeError:
        raise StartupError(f"cannot listen on {address}") from None


async def begin_reply(context: "grpc.aio.ServicerContext[Any, Any]") -> None:
    """Send the reply's headers.

    Call it before a first write that may be cancelled, or gRPC would send the headers twice and never end the call.
    """
    await context.send_initial_metadata(())


def cancelled_by_grpc() -> bool:
    """Whether the CancelledError being handled came from gRPC, and not from cancelling this task.

    A call also raises it when its channel closes or a write fails.
    """
    task = asyncio.current_task()
    return not (task and task.cancelling())


def differences(ours: Mapping[str, str], theirs: Mapping[str, str]) -> str:
    """Describe the keys in which two fingerprints differ. The result is empty if they match."""
    differing = [key for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)]
    # The numerics come from a forward pass, so other weights or another dtype change them too. Name the cause.
    causes = [key for key in differing if key != "numerics"] or differing
    return "; ".join(f"{key} is {theirs.get(key)} there and {ours.get(key)} here" for key in causes)


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Return a listening socket, or raise an error that names the flag to change."""
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=4096
        )
    except (OSError, OverflowError) as error:
        cause = str(error).partition(" (while")[0]
        raise StartupError(f"cannot listen on {join_address(host, port)}: {cause}. Change {flag} or --host") from None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
