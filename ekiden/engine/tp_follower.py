"""The process of a TP follower, which runs the leader's steps and transfers its own shard of the KV cache.

All ranks have the same logits and sample the same tokens, so no step waits for a message about the one before.
"""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch

from ekiden.cache.budget import Budget
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError, StartupError
from ekiden.core.logs import start_logging
from ekiden.core.network import confine_nixl, find_interface
from ekiden.core.rpc import join_address
from ekiden.engine.draft_plan import with_drafter
from ekiden.engine.engine import Engine
from ekiden.engine.memory import limit_memory
from ekiden.engine.plan import Plan
from ekiden.engine.shapes import StepShapes
from ekiden.engine.shared_weights import SharedWeights
from ekiden.engine.tp_leader import JOIN_SECONDS, SECRET_VARIABLE, TpTopology, gpu_id, rank_fingerprint
from ekiden.kv_transfer.transport import Connection, Piece, RemotePool, TransferError, Transport
from ekiden.models.registry import build_model
from ekiden.models.tensor_files import digest_weights
from ekiden.models.weights import SizedWeights
from ekiden.parallel.channel import Channel, ChannelClosedError
from ekiden.parallel.handshake import WrongSecretError, connect
from ekiden.parallel.ranks import Ranks
from ekiden.parallel.store import join_store
from ekiden.scheduler.step import Step

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60


class TpFollower:
    """The leader calls each public method by name, through `TpFollowers.ask`."""

    def __init__(
        self, checkpoint: Checkpoint, topology: TpTopology, address: str, position: Ranks, device: torch.device
    ) -> None:
        self._checkpoint, self._topology, self._address = checkpoint, topology, address
        self._position, self._device = position, device  # Its rank and the TP size, with no process group yet.
        self._transports: dict[str, Transport] = {}
        self._connections: dict[tuple[str, int], Connection] = {}

    async def start(
        self,
        store_port: int,
        nccl: bool,
        dtype: str,
        fp8_cache: bool,
        tp_slices: int,
        expert_parallel: bool,
        draft: str,
        draft_weights_bytes: int,
        sizes: dict[str, Any],
        shapes: dict[str, Any],
        shared: list[Any],
    ) -> str:
        position = replace(self._position, tp_slices=tp_slices, expert_parallel=expert_parallel)
        torch_dtype = getattr(torch, dtype)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # UCX copies in the context of the calling thread.
        store = join_store(self._topology.host, store_port, self._topology.secret)
        ranks = Ranks.connect(position.rank, position.size, store, self._address, nccl)
        target = build_model(self._checkpoint, SizedWeights(torch_dtype, position), fp8_cache)
        budget = Budget(with_drafter(target, self._checkpoint, draft).layout, **sizes)
        plan = Plan(
            self._device, torch_dtype, budget, StepShapes(**shapes), False, position, draft,
            draft_weights_bytes=draft_weights_bytes,
        )  # fmt: skip
        weights = [SharedWeights(bytes.fromhex(handle), *rest) for handle, *rest in shared]
        self._engine = Engine(self._checkpoint, plan, weights, ranks=ranks)
        self._engine.preload_grammar_tokenizer()
        limit_memory(plan, bool(shared))
        gc.freeze()
        return self._engine.numerics

    async def digest_weights(self) -> str | None:
        """Hash this host's copy of the checkpoint, if this is the host's first rank."""
        is_first = self._position.rank % (self._position.size // self._topology.hosts) == 0
        return digest_weights(self._checkpoint) if is_first else None

    async def step(self, **fields: Any) -> None:
        await asyncio.wrap_future(self._engine.submit(Step.from_message(fields)))

    async def bitmasks(self, call: str, arguments: list[Any]) -> None:
        if started := await asyncio.wrap_future(self._engine.call_bitmasks(call, arguments)):
            with suppress(InvalidRequestError):  # The leader finds the same, and ends the sequence.
                await asyncio.wrap_future(started)

    async def zero_embeddings(self, pages: list[int]) -> None:
        await asyncio.wrap_future(self._engine.zero_embeddings(pages))

    async def copy_with_host(self, to_host: bool, moves: list[Any]) -> None:
        await asyncio.wrap_future(self._engine.host_copier.submit(to_host, moves))

    async def open(self, pool: str, name: str) -> RemotePool:
        rank, storage = self._position.rank, getattr(self._engine.runner, pool)
        self._transports[pool] = Transport(f"{name}-{rank}", storage, rank, self._position.size)
        return self._transports[pool].pools[0]

    async def connect(self, pool: str, peer: list[Any], number: int) -> None:
        pools = [RemotePool(*fields) for fields in peer]
        self._connections[pool, number] = await asyncio.to_thread(self._transports[pool].connect, pools)

    async def disconnect(self, pool: str, number: int) -> None:
        if connection := self._connections.pop((pool, number), None):
            connection.close()

    async def read(self, pool: str, number: int, piece: list[Any]) -> None:
        await (connection := self._connections[pool, number]).read(Piece(*piece)).wait()
        connection.keep_mapped()


def main(model: str, commit: str, hosts: str, host: str, port: str, rank: str, size: str, device_name: str) -> None:
    start_logging(f"rank {rank}")
    topology = TpTopology(int(hosts), host, int(port), os.environ[SECRET_VARIABLE])
    checkpoint = Checkpoint(model, revision=commit)
    position, device = Ranks(int(rank), int(size)), torch.device(device_name)
    on_first_host = position.rank < position.size // topology.hosts
    channel = Channel(_connect(topology, 0 if on_first_host else JOIN_SECONDS))
    if not on_first_host:  # There it has inherited the first rank's interface.
        confine_nixl(find_interface(channel.local_address))
    channel.send(
        {"rank": position.rank, "terms": rank_fingerprint(checkpoint, position.size, device), "gpu": gpu_id(device)}
    )
    follower, loop = TpFollower(checkpoint, topology, channel.local_address, position, device), asyncio.new_event_loop()

    async def handle_call(message: dict[str, Any]) -> None:
        try:
            result = await getattr(follower, message["order"])(**message["arguments"])
            if message["order"] == "start":  # From now on the worker may have work, which its end would cut off.
                loop.add_signal_handler(signal.SIGTERM, channel.send, {"drain": True})
            channel.send({"id": message["id"], "result": result})
        except TransferError as error:
            channel.send({"id": message["id"], "error": str(error)})
        except Exception as error:
            channel.send({"fatal": str(error) if isinstance(error, StartupError) else traceback.format_exc()})
            os._exit(1)

    def listen() -> NoReturn:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(handle_call(channel.receive()), loop)
        except ChannelClosedError:
            os._exit(1)  # Other threads may be waiting in a collective.

    threading.Thread(target=listen, daemon=True).start()
    loop.run_forever()


def _connect(topology: TpTopology, retry_seconds: float) -> socket.socket:
    deadline, next_warning = time.monotonic() + retry_seconds, time.monotonic() + _WARNING_SECONDS
    address = join_address(topology.host, topology.port)
    while True:
        try:
            return connect(topology.host, topology.port, topology.secret)
        except WrongSecretError as error:
            sys.exit(f"ekiden: cannot join the first rank at {address}: {error}")
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(f"ekiden: the first rank does not answer at {address}: {error}")
            if time.monotonic() > next_warning:
                next_warning += _WARNING_SECONDS
                log.warning("still waiting for the first rank at %s: %s", address, error)
            time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
