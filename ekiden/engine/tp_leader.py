"""The TP leader, a worker's first rank: it starts the followers on its host, and sends every follower its plan."""

import logging
import os
import queue
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import torch

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.network import nixl_backend
from ekiden.core.rpc import PROTOCOL_VERSION, differences, join_address, listen
from ekiden.engine.devices import device_kind
from ekiden.engine.numerics import library_versions
from ekiden.engine.plan import Plan
from ekiden.engine.shared_weights import SharedWeights
from ekiden.parallel.channel import Channel, ChannelClosedError
from ekiden.parallel.followers import TpFollowers
from ekiden.parallel.handshake import Acceptor
from ekiden.parallel.ranks import WAIT_FOR_RANKS, Ranks
from ekiden.parallel.store import host_store

log = logging.getLogger(__name__)

JOIN_SECONDS = int(WAIT_FOR_RANKS.total_seconds())
SECRET_VARIABLE = "EKIDEN_RANKS_SECRET"  # Not an argument, which other users could read.


@dataclass(frozen=True)
class TpTopology:
    """How many hosts a worker's ranks are on, the leader's address, and the secret that they prove there."""

    hosts: int = 1
    host: str = "127.0.0.1"
    port: int = 0
    secret: str = field(default_factory=secrets.token_hex, repr=False, compare=False)


class TpGroup(NamedTuple):
    ranks: Ranks
    followers: TpFollowers
    started: list[Any]  # For each follower, a future of its numerics.
    processes: list[subprocess.Popen[bytes]]


def rank_fingerprint(checkpoint: Checkpoint, size: int, device: torch.device) -> dict[str, str]:
    """What all ranks of a worker must have in common."""
    versions = {"protocol": str(PROTOCOL_VERSION), "libraries": library_versions(), "NIXL backend": nixl_backend()}
    return {"config": checkpoint.config_digest, "tp": str(size), "device": device_kind(device), **versions}


def gpu_id(device: torch.device) -> str | None:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def host_devices(first: torch.device, count: int) -> list[torch.device]:
    if first.type == "cpu":
        return [first] * count
    if first.index + count > (gpus := torch.cuda.device_count()):
        raise StartupError(f"--tp needs {count} GPUs on this host from {first} on, and PyTorch sees {gpus}")
    return [torch.device("cuda", first.index + offset) for offset in range(count)]


def start_rank(
    checkpoint: Checkpoint, topology: TpTopology, rank: int, size: int, device: torch.device
) -> subprocess.Popen[bytes]:
    arguments = checkpoint.name, checkpoint.commit, topology.hosts, topology.host, topology.port, rank, size, device
    command = [sys.executable, "-P", "-m", "ekiden.engine.tp_follower", *map(str, arguments)]
    environment = os.environ | {SECRET_VARIABLE: topology.secret}
    # In its own group it does not see the terminal's Ctrl-C, and ends with the first rank instead.
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, process_group=0)


def start_tp_group(
    checkpoint: Checkpoint, plan: Plan, topology: TpTopology, shared: Sequence[SharedWeights]
) -> TpGroup:
    """Start this host's followers, wait for all to join, and connect the process group."""
    devices = host_devices(plan.device, plan.tp // topology.hosts)
    with ExitStack() as undo:
        connections: queue.SimpleQueue[socket.socket] = queue.SimpleQueue()
        with closing(
            Acceptor(listen(topology.host, topology.port, "--tp-leader"), topology.secret, connections.put)
        ) as acceptor:
            bound = TpTopology(topology.hosts, acceptor.host, acceptor.port, topology.secret)
            processes = [start_rank(checkpoint, bound, *follower) for follower in _local_followers(devices, plan.tp)]
            for process in processes:
                undo.callback(process.wait)
                undo.callback(process.kill)
            if topology.hosts > 1:
                log.info("waiting at %s for the ranks of other hosts", join_address(bound.host, bound.port))
            fingerprint = rank_fingerprint(checkpoint, plan.tp, plan.device)
            channels, gpus = _accept_followers(connections, processes, fingerprint, plan.tp, undo)

        nccl = len({gpu_id(plan.device), *gpus}) == plan.tp
        if plan.device.type == "cuda" and not nccl:
            if not plan.shapes.eager:
                raise StartupError(
                    "ranks share a GPU, which NCCL refuses. To try that slowly through gloo, give --eager"
                )
            log.warning("ranks share a GPU, so they use gloo, which is slow, in place of NCCL")
        followers, (store, tunnel) = TpFollowers(channels), host_store(bound.host, bound.secret)
        followers.lost.add_done_callback(lambda _: tunnel.close())
        started = followers.ask(
            "start",
            store_port=tunnel.port,
            nccl=nccl,
            dtype=str(plan.dtype).removeprefix("torch."),
            fp8_cache=plan.fp8_cache,
            tp_slices=plan.ranks.tp_slices,
            expert_parallel=plan.ranks.expert_parallel,
            draft=plan.draft,
            draft_weights_bytes=plan.draft_weights_bytes,
            sizes={name: value for name, value in asdict(plan.budget).items() if name != "layout"},
            shapes=asdict(plan.shapes),
            shared=[(weights.handle.hex(), weights.offset, weights.size) for weights in shared],
        )
        ranks = Ranks.connect(0, plan.tp, store, channels[plan.tp - 1].local_address, nccl)
        if nccl:  # Its kernels would wait for ever.
            followers.lost.add_done_callback(lambda _: ranks.backend.abort())
        undo.pop_all()
    return TpGroup(ranks, followers, started, processes)


def _local_followers(devices: Sequence[torch.device], size: int) -> list[tuple[int, int, torch.device]]:
    """The rank, TP size and device of each follower on the leader's host."""
    return [(rank, size, device) for rank, device in enumerate(devices) if rank]


def _accept_followers(
    connections: queue.SimpleQueue[socket.socket],
    processes: Sequence[subprocess.Popen[bytes]],
    fingerprint: dict[str, str],
    size: int,
    undo: ExitStack,
) -> tuple[dict[int, Channel], list[str | None]]:
    channels: dict[int, Channel] = {}
    gpus, deadline = [], time.monotonic() + JOIN_SECONDS
    while missing := sorted(set(range(1, size)) - channels.keys()):
        if any(process.poll() is not None for process in processes):
            raise StartupError("one of this host's ranks ended before it had joined")
        if time.monotonic() > deadline:
            raise StartupError(f"rank {missing[0]} did not join within {JOIN_SECONDS} s. Is its host started?")
        with suppress(queue.Empty, ChannelClosedError):
            undo.callback((channel := Channel(connections.get(timeout=0.1))).close)
            hello = channel.receive()
            if problem := differences(fingerprint, hello.get("terms", {})):
                raise StartupError(f"rank {hello.get('rank')} does not match the first: {problem}")
            if hello["rank"] in channels:
                raise StartupError(f"rank {hello['rank']} has joined twice. Give each host its own --tp-host-index")
            channels[hello["rank"]] = channel
            gpus.append(hello["gpu"])
    return channels, gpus
