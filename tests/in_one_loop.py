"""Services and a router in the test's event loop, where it can hold up any stage. gRPC and NIXL are real."""

import asyncio
import secrets
from contextlib import AsyncExitStack, asynccontextmanager

from ekiden.core.membership import FixedMembership
from ekiden.router.fleet import Fleet
from ekiden.router.router import Router
from ekiden.worker.options import WorkerOptions
from ekiden.worker.process import serving


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Members:
    def __init__(self, checkpoint):
        self._checkpoint = checkpoint
        self.directory = {"prefill": [], "decode": [], "encoder": []}
        self._running = {}

    async def add(self, worker):
        address = f"unix-abstract:ekiden-test-{secrets.token_hex(8)}"
        self.directory[worker.role].append(address)
        stop = asyncio.Event()

        async def serve():
            options = WorkerOptions(self._checkpoint, worker._plan, self.directory, socket_address=address)
            async with serving(worker, options):
                await stop.wait()

        self._running[worker] = stop, asyncio.create_task(serve())

    async def remove(self, worker):
        stop, task = self._running.pop(worker)
        stop.set()
        await task

    async def close(self):
        for worker in list(self._running)[::-1]:
            await self.remove(worker)


@asynccontextmanager
async def joined(checkpoint, workers):
    """Gives the router, and the members to change."""
    members, fleet = Members(checkpoint), Fleet(checkpoint.config_digest, {worker.role: 1 for worker in workers})
    async with AsyncExitStack() as stack:
        stack.push_async_callback(members.close)
        for worker in workers:
            await members.add(worker)
        following = asyncio.create_task(fleet.run(FixedMembership(members.directory)))
        stack.push_async_callback(asyncio.wait, [following])
        stack.callback(following.cancel)
        await until(lambda: fleet.ready)
        yield Router(checkpoint, fleet), members
