"""Tensor parallelism over several hosts. The first host's process is the worker."""

import logging
import os
import re
import signal
import sys
from typing import NoReturn

from yarl import URL

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import EkidenError, StartupError
from ekiden.core.network import confine_nixl, find_interface, is_wildcard
from ekiden.core.rpc import is_loopback, join_address
from ekiden.core.settings import EngineSettings
from ekiden.engine.devices import choose_device
from ekiden.engine.tp_leader import TpTopology, host_devices, start_rank

log = logging.getLogger(__name__)


def parse_topology(tp: int, hosts: int, index: int, leader: str, secret: str = "", own_host: str = "") -> TpTopology:
    """On host 0, `leader` may be :PORT, for that port of `own_host`."""
    if tp % hosts:
        raise StartupError(f"--tp-hosts is {hosts}, and must divide this worker's {tp} ranks")
    if index >= hosts:
        raise StartupError(f"--tp-host-index is {index}, and must be below --tp-hosts, which is {hosts}")
    if hosts == 1:
        return TpTopology()
    if not index and re.fullmatch(r":\d+", leader.strip()) and not is_wildcard(own_host):
        leader = join_address(own_host, int(leader.strip()[1:]))
    try:
        url = URL(f"//{leader.strip()}")
        host, port = url.raw_host, None if url.raw_path.strip("/") else url.explicit_port
    except ValueError:
        host = port = None
    if not (host and port):
        raise StartupError(f"--tp-leader is {leader!r}, and must be the HOST:PORT at which host 0 awaits the others")
    if not (secret or is_loopback(host)):
        raise StartupError(
            f"--tp-leader is {leader!r}, where any machine could join as a rank. "
            "Give every host the same --cluster-secret"
        )
    return TpTopology(hosts, host, port, secret)


def run_other_host(
    checkpoint: Checkpoint, settings: EngineSettings, topology: TpTopology, index: int, host: str
) -> NoReturn:
    """Run this host's TP followers until one ends. They get all other settings from the leader.

    A signal has the leader drain the whole worker, and a second one ends it at once.
    """
    if not (is_loopback(host) or is_wildcard(host)):  # Otherwise they use the interface on which they meet.
        confine_nixl(find_interface(host))
    count = settings.tp // topology.hosts
    devices = enumerate(host_devices(choose_device(settings.device), count), index * count)
    ranks = [start_rank(checkpoint, topology, rank, settings.tp, device) for rank, device in devices]
    is_stopping = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        if is_stopping:
            sys.exit(0)
        is_stopping = True
        os.kill(ranks[0].pid, signal.SIGTERM)  # Popen would reap a rank that has ended, and hide that from the wait.

    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, stop)
    log.info("running ranks %d to %d for the worker at %s", index * count, (index + 1) * count - 1, topology.host)
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    finally:
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, signal.SIG_IGN)
        for rank in ranks:
            rank.kill()
            rank.wait()
    if is_stopping:
        sys.exit(0)
    raise EkidenError("a rank has ended, and with it the worker. The log of host 0 says why")
