"""Keeps the sockets of NIXL and NCCL on one network interface. They take no key, and would listen on any.

Both libraries read their variables once, so call these before their first use in a process.
"""

import os
import socket
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

import psutil

from ekiden.core.errors import StartupError

RDMA_PORTS = Path("/sys/class/infiniband")
RDMA_DEVICES = Path("/dev/infiniband")
NIXL_BACKEND_VARIABLE = "EKIDEN_NIXL_BACKEND"  # The flag sets it, so that every child and rank has it.
# Without EFA, NIXL takes the first interface that one of these providers lists.
LIBFABRIC_INTERFACE_VARIABLES = "FI_TCP_IFACE", "FI_SOCKETS_IFACE"
_MAX_UCX_DEVICES = 64  # UCX aborts on a longer list.


class Interface(NamedTuple):
    name: str
    address: IPv4Address | IPv6Address


LOOPBACK_INTERFACE = Interface("lo", IPv4Address("127.0.0.1"))


def nixl_backend() -> str:
    """Return ucx or libfabric."""
    return os.environ.get(NIXL_BACKEND_VARIABLE, "").lower() or "ucx"


def is_wildcard(host: str) -> bool:
    try:
        return ip_address(host).is_unspecified
    except ValueError:
        return not host


def advertised_host(host: str, advertise_host: str | None) -> str:
    return advertise_host or (socket.getfqdn() if is_wildcard(host) else host)


def find_interface(host: str, advertise_host: str | None = None) -> Interface:
    """Return the interface of a host name or address. For a wildcard it is that of the advertised name."""
    addresses, interfaces = (
        _resolve(advertised_host(host, advertise_host) if is_wildcard(host) else host),
        _interfaces(),
    )
    for interface in interfaces:
        if interface.address in addresses:
            return interface
    # A machine's own name often resolves to loopback there, and to its real address everywhere else.
    if (advertise_host or not is_wildcard(host)) and any(address.is_loopback for address in addresses):
        return LOOPBACK_INTERFACE
    routable = [interface for interface in interfaces if not interface.address.is_link_local]
    if len(names := sorted({interface.name for interface in routable})) > 1:
        raise StartupError(
            f"--host is {host!r}, which does not say which of the interfaces {', '.join(names)} is to carry the cache. "
            "Give --host this machine's address on the network that the workers share"
        )
    return routable[0] if routable else LOOPBACK_INTERFACE


def confine_nixl(interface: Interface, rdma: bool | None = None) -> None:
    """Keep the TCP of NIXL's back end on the interface."""
    if nixl_backend() == "ucx":
        confine_ucx(interface, rdma)
        return
    for name in LIBFABRIC_INTERFACE_VARIABLES:
        if interface.address.is_loopback or not os.environ.get(name):
            os.environ[name] = interface.name


def confine_ucx(interface: Interface, rdma: bool | None = None) -> None:
    """Keep UCX's TCP on the interface. RDMA stays in use beyond loopback, unless `rdma` says otherwise.

    Devices that the user has named in UCX_NET_DEVICES are kept, except other interfaces when this one is loopback.
    """
    on_loopback, given = interface.address.is_loopback, os.environ.get("UCX_NET_DEVICES") or "all"
    names = given.removeprefix("^").split(",")
    if given == "all" or given.startswith("^"):
        # One list covers TCP's interfaces and RDMA's ports, so the ports must be named to stay in use.
        ports = usable_rdma_ports() if (not on_loopback if rdma is None else rdma) else []
        devices = [interface.name, *(port for port in ports if not {port, port.partition(":")[0]} & {*names})]
    elif on_loopback:
        devices = [interface.name, *(name for name in names if name not in psutil.net_if_stats())]
    else:
        return
    os.environ["UCX_NET_DEVICES"] = ",".join(devices[:_MAX_UCX_DEVICES])
    if not on_loopback:
        os.environ.setdefault("UCX_TCP_AF_PRIO", "inet" if interface.address.version == 4 else "inet6")
        os.environ.setdefault("UCX_TCP_BRIDGE_ENABLE", "y")  # Or it would skip an interface that is a bridge.


def confine_nccl(interface: Interface) -> None:
    """Keep NCCL's sockets on the interface. Beyond loopback, interfaces that the user has named are kept instead."""
    given = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if interface.address.is_loopback:
        os.environ.update(NCCL_SOCKET_IFNAME="=lo", NCCL_SOCKET_FAMILY="AF_INET")  # NCCL never uses ::1.
    elif not given or given.startswith("^"):
        os.environ["NCCL_SOCKET_IFNAME"] = f"={interface.name}"  # Without the =, eth1 would match eth10.
        os.environ.setdefault("NCCL_SOCKET_FAMILY", "AF_INET" if interface.address.version == 4 else "AF_INET6")


def usable_rdma_ports() -> list[str]:
    """Return the active RDMA ports, as in mlx5_0:1, except those of devices that a container sees and was not given."""
    return [
        f"{device.name}:{state.parent.name}"
        for device in sorted(RDMA_PORTS.glob("*"))
        if any((RDMA_DEVICES / verbs.name).exists() for verbs in device.glob("device/infiniband_verbs/*"))
        or not (device / "device").exists()  # Soft-RoCE has no hardware to look under.
        for state in sorted(device.glob("ports/*/state"))
        if "ACTIVE" in state.read_text()
    ]


def _interfaces() -> list[Interface]:
    """Each address beyond loopback, IPv4 first. A label such as eth0:1 stands for eth0."""
    return [
        Interface(label.partition(":")[0], address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for label, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family and not (address := ip_address(entry.address.partition("%")[0])).is_loopback
    ]


def _resolve(host: str) -> set[IPv4Address | IPv6Address]:
    try:
        return {ip_address(str(address[0]).partition("%")[0]) for *_, address in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()  # An advertised name may be known only to the other machines.
