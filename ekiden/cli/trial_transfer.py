"""A real NIXL read from a second process: `python -m ekiden.cli.trial_transfer DEVICE DEVICE` prints its rate.

It is a process of its own, so that UCX can be asked what it chose, and a crash or a hang can be reported.
"""

import asyncio
import json
import subprocess
import sys
import time

import torch

from ekiden.cache.layout import PAGE_TOKENS, CacheLayout, CacheSpec, Segment
from ekiden.cache.storage import CacheStorage
from ekiden.core.errors import StartupError
from ekiden.core.network import LOOPBACK_INTERFACE, confine_nixl
from ekiden.kv_transfer.transport import Piece, RemotePool, TransferError, Transport

_BLOCK_BYTES, _BLOCKS, _READS = 8 * 2**20, 8, 5


def _open(name: str, device_name: str) -> tuple[Transport, CacheStorage]:
    if (device := torch.device(device_name)).type == "cuda":
        torch.cuda.set_device(device)
    layout = CacheLayout((CacheSpec("trial", 1, (Segment("bytes", _BLOCK_BYTES // PAGE_TOKENS),), 1),))
    storage = CacheStorage(layout, [_BLOCKS - 1], device)
    return Transport(name, storage), storage


def _pattern(device: torch.device) -> torch.Tensor:
    return torch.arange(_BLOCKS * _BLOCK_BYTES // 4, dtype=torch.int32, device=device).view(torch.uint8)


def _offer_memory(device: str) -> None:
    transport, storage = _open("source", device)
    storage.memory.copy_(_pattern(storage.memory.device))
    storage.memory[-1].item()  # Waits for the device.
    print(json.dumps(transport.pools[0]), flush=True)
    sys.stdin.read()


async def _read(device: str, source_device: str) -> float:
    command, pipe = [sys.executable, "-P", "-m", __spec__.name, source_device], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as source:  # noqa: ASYNC220
        assert source.stdout
        transport, storage = _open("reader", device)
        if not (line := next((line for line in source.stdout if line.startswith(b'["source"')), None)):
            raise TransferError("the other process could not offer its memory")
        connection = transport.connect([RemotePool(*json.loads(line))])
        storage.memory[-1].item()
        seconds = []
        for _ in range(_READS):
            await (read := connection.read(Piece(range(_BLOCKS), range(_BLOCKS)))).wait()
            seconds.append(time.monotonic() - read.started)
        connection.close()
    if not torch.equal(storage.memory, _pattern(storage.memory.device)):
        raise TransferError("the bytes that arrived are not those that were sent")
    return storage.memory.nbytes / min(seconds)


if __name__ == "__main__":
    confine_nixl(LOOPBACK_INTERFACE, rdma=True)  # RDMA devices that UCX cannot open are among the things to find.
    try:
        if len(sys.argv) == 2:
            _offer_memory(sys.argv[1])
        else:
            print(f"rate {asyncio.run(_read(*sys.argv[1:]))}", flush=True)
    except (StartupError, TransferError) as error:
        sys.exit(f"problem {error}")
