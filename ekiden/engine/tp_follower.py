"""A worker's rank other than its first, as a process. It runs the first's steps, and moves its own blocks.

All ranks have the same logits and sample the same tokens, so no step waits for a message about the one before.
"""

import asyncio
import gc
import os
import socket
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

import torch

from ekiden.cache.budget import Budget
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.logs import start_logging
from ekiden.core.network import confine_ucx, find_interface
from ekiden.core.rpc import join_address
from ekiden.engine.engine import Engine
from ekiden.engine.memory import limit_memory
from ekiden.engine.plan import Plan
from ekiden.engine.shapes import StepShapes
from ekiden.engine.shared_weights import SharedWeights
from ekiden.engine.tp_leader import JOIN_SECONDS, SECRET_VARIABLE, TpTopology, gpu_id, terms
from ekiden.kv_transfer.transport import RemotePool, TransferError, Transport
from ekiden.models.registry import build_model
from ekiden.models.tensor_files import digest_weights
from ekiden.models.weights import Weights
from ekiden.parallel.channel import Channel, ChannelClosedError
from ekiden.parallel.handshake import WrongSecretError, connect
from ekiden.parallel.ranks import Ranks
from ekiden.parallel.store import join_store
from ekiden.scheduler.step import Step


class TpFollower:
    """Each public method is an order."""

    def __init__(
        self, checkpoint: Checkpoint, topology: TpTopology, address: str, place: Ranks, device: torch.device
    ) -> None:
        self._checkpoint, self._topology, self._address = checkpoint, topology, address
        self._place, self._device = place, device
        self._transports: dict[str, Transport] = {}

    async def start(
        self, store_port: int, nccl: bool, dtype: str, sizes: dict[str, int], shapes: dict[str, Any], shared: list[Any]
    ) -> str:
        place, numbers = self._place, getattr(torch, dtype)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # UCX copies in the context of the calling thread.
        store = join_store(self._topology.host, store_port, self._topology.secret)
        ranks = Ranks.connect(place.rank, place.size, store, self._address, nccl)
        budget = Budget(build_model(self._checkpoint, Weights(numbers, place)).layout, **sizes)
        plan = Plan(self._device, numbers, budget, StepShapes(**shapes), False, place.size)
        weights = [SharedWeights(bytes.fromhex(handle), *rest) for handle, *rest in shared]
        self._engine = Engine(self._checkpoint, plan, weights, ranks=ranks)
        self._engine.preload_grammar_tokenizer()
        limit_memory(plan, bool(shared))
        gc.freeze()
        return self._engine.numerics

    async def digest_weights(self) -> str | None:
        """Each other host has its own copy of the checkpoint, which its first rank identifies."""
        is_first = self._place.rank % (self._place.size // self._topology.hosts) == 0
        return digest_weights(self._checkpoint) if is_first else None

    async def step(self, **fields: Any) -> None:
        await asyncio.wrap_future(self._engine.submit(Step.from_message(fields)))

    async def zero_embeddings(self, pages: list[int]) -> None:
        await asyncio.wrap_future(self._engine.zero_embeddings(pages))

    async def open(self, pool: str, name: str) -> RemotePool:
        rank, storage = self._place.rank, getattr(self._engine.runner, pool)
        self._transports[pool] = Transport(f"{name}-{rank}", storage, rank=rank)
        return self._transports[pool].pools[0]

    async def add_peer(self, pool: str, peer: list[Any]) -> None:
        await asyncio.to_thread(self._transports[pool].add_peer, [RemotePool(*one) for one in peer])

    async def keep_mapped(self, pool: str, peer: list[Any]) -> None:
        self._transports[pool].keep_mapped([RemotePool(*one) for one in peer])

    async def remove_peer(self, pool: str, peer: list[Any]) -> None:
        self._transports[pool].remove_peer([RemotePool(*one) for one in peer])

    async def read(self, pool: str, peer: list[Any], sources: list[int], targets: list[int]) -> None:
        await self._transports[pool].read([RemotePool(*one) for one in peer], sources, targets).wait()


def main(model: str, hosts: str, host: str, port: str, rank: str, size: str, device_name: str) -> None:
    start_logging(f"rank {rank}")
    topology = TpTopology(int(hosts), host, int(port), os.environ[SECRET_VARIABLE])
    checkpoint, place, device = Checkpoint(model), Ranks(int(rank), int(size)), torch.device(device_name)
    on_first_host = place.rank < place.size // topology.hosts
    channel = Channel(_connect(topology, 0 if on_first_host else JOIN_SECONDS))
    if not on_first_host:  # There it has inherited the first rank's interface.
        confine_ucx(find_interface(channel.own_address))
    channel.send({"rank": place.rank, "terms": terms(checkpoint, place.size, device), "gpu": gpu_id(device)})
    follower, loop = TpFollower(checkpoint, topology, channel.own_address, place, device), asyncio.new_event_loop()

    async def carry_out(message: dict[str, Any]) -> None:
        try:
            result = await getattr(follower, message["order"])(**message["arguments"])
            channel.send({"id": message["id"], "result": result})
        except TransferError as error:
            channel.send({"id": message["id"], "error": str(error)})
        except Exception as error:
            channel.send({"fatal": str(error) if isinstance(error, StartupError) else traceback.format_exc()})
            os._exit(1)

    def listen() -> NoReturn:
        try:
            while True:
                asyncio.run_coroutine_threadsafe(carry_out(channel.receive()), loop)
        except ChannelClosedError:
            os._exit(1)  # Other threads may be waiting in a collective.

    threading.Thread(target=listen, daemon=True).start()
    loop.run_forever()


def _connect(topology: TpTopology, patience: float) -> socket.socket:
    deadline = time.monotonic() + patience
    while True:
        try:
            return connect(topology.host, topology.port, topology.secret)
        except WrongSecretError as error:
            sys.exit(f"ekiden: cannot join the first rank at {join_address(topology.host, topology.port)}: {error}")
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(
                    f"ekiden: the first rank does not answer at {join_address(topology.host, topology.port)}: {error}"
                )
            time.sleep(0.5)


if __name__ == "__main__":
    main(*sys.argv[1:])
