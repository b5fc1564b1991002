"""The processes of a chaos run: Redis, two routers, and two workers of each role."""

import asyncio
import os
import re
import secrets
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.chaos.hosts import HUB_ADDRESS, Host
from tests.plans import memory_for
from tests.servers import ekiden, free_port

ROLES = "prefill", "decode", "encoder"
LIMITS = {"max_step_tokens": 100, "max_requests": 16}
# So few that blocks are evicted, and then come from peers and from the host cache.
BLOCKS, HOST_CACHE = {"prefill": 40, "decode": 80}, "8MiB"


async def until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not await condition():
        assert time.monotonic() < deadline, f"after {seconds} s, still not: {what}"
        await asyncio.sleep(0.1)


@dataclass(eq=False)
class Member:
    role: str
    index: int
    command: list
    log: Path
    environment: dict = field(default_factory=dict)
    url: str = ""
    host: Host | None = None
    probe: Path | None = None  # Where it writes what it holds, if it runs under probe.py.
    process: subprocess.Popen | None = None
    id: str = ""
    healthy: bool = False  # Whether it has joined, and no fault is on it.

    def __str__(self):
        return f"{self.role} {self.index}"

    def start(self):
        with self.log.open("a") as output:
            environment = os.environ | self.environment
            self.process = subprocess.Popen(list(map(str, self.command)), stdout=output, stderr=output, env=environment)

    async def wait(self):
        return await asyncio.to_thread(self.process.wait, 120)


class Fleet:
    """The first router and the first worker of each role are its survivors: no fault ends them."""

    def __init__(self, model, folder, session, hub=None):
        self._session, self.members = session, []
        address, port = HUB_ADDRESS if hub else "127.0.0.1", free_port()
        shared = {"EKIDEN_REDIS": f"redis://:sesame@{address}:{port}", "OMP_NUM_THREADS": "1"}
        shared["EKIDEN_CLUSTER_SECRET"] = secrets.token_hex(32)

        def add(role, index, command, **fields):
            self.members.append(Member(role, index, command, folder / f"{role}-{index}.log", **fields))

        def add_service(role, index, flags, prefix=(), **fields):
            probe = None if index else folder / f"{role}-probe.json"
            program = [sys.executable, "-m", "tests.chaos.probe", probe] if probe else ekiden()
            add(role, index, [*prefix, *program, role, model, *flags], probe=probe, **fields)

        options = "--port", port, "--bind", address, "--requirepass", "sesame", "--save", "", "--dir", folder
        add("redis", 1, ["redis-server", *options])
        for index in range(2):
            port, environment = free_port(), shared | {"EKIDEN_ANONYMOUS": "true"}
            flags = "--port", port, "--grpc-port", 0, "--handoff", ("always", "auto")[index]
            add_service("router", index, flags, environment=environment, url=f"http://127.0.0.1:{port}")
        for place, (role, index) in enumerate((role, index) for role in ROLES for index in range(2)):
            # So streams fail over between drafts and none, and blocks move between all four pairs of layouts.
            settings = LIMITS | ({"draft": "none"} if index else {"draft": model, "draft_tokens": 2})
            memory = role in BLOCKS and memory_for(model, BLOCKS[role], role == "decode", device="cpu", **settings)
            flags = "--device", "cpu", "--memory", memory or "1900MiB", "--drain-seconds", 1
            flags += tuple(part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value))
            flags += ("--host-cache", HOST_CACHE) * (role == "decode")
            if hub:  # UCX would find its way around the network, through shared memory.
                host, environment = Host(hub, place), shared | {"UCX_TLS": "tcp,self"}
                flags += "--host", host.address
                add_service(role, index, flags, host.command, environment=environment, host=host)
            else:
                add_service(role, index, flags, environment=shared)
        self.survivors = [member for member in self.members if member.probe]

    def having(self, *roles):
        return [member for member in self.members if member.role in roles]

    async def start(self):
        for member in self.members:
            member.start()
        for member in self.members:
            await self.await_joining(member)
        await self.await_whole()

    @asynccontextmanager
    async def survivors_alone(self):
        """Takes the other workers away while the `with` lasts. Which of them have paired is a matter of chance."""
        others = [member for member in self.having(*ROLES) if not member.probe]
        for member in others:
            member.process.kill()

        async def gone():
            return len(await self.workers()) == len(ROLES)

        await until(gone, 30, "only the survivors are left")
        yield
        for member in others:
            await member.wait()
            member.start()
        for member in others:
            await self.await_joining(member)
        await self.await_whole()

    def stop(self):
        for member in filter(lambda member: member.process, self.members):
            member.process.kill()
            member.process.wait()

    async def get(self, router, route):
        """The body, or None unless it answers 200."""
        try:
            async with self._session.get(router.url + route) as reply:
                return await (reply.text() if route == "/metrics" else reply.json()) if reply.ok else None
        except OSError:
            return None

    async def workers(self, router=None):
        return (await self.get(router or self.members[1], "/v1/cluster") or {"workers": []})["workers"]

    async def await_joining(self, member):
        async def joined():
            assert member.process.poll() is None, f"{member} could not start"
            if member.role == "router":
                return await self.get(member, "/ready")
            member.id = next((one["id"] for one in await self.workers() if one["pid"] == member.process.pid), "")
            return member.id

        if member.role != "redis":
            await until(joined, 240, f"{member} has joined")
        member.healthy = True

    async def await_whole(self):
        async def whole():
            views = [await self.workers(router) for router in self.having("router")]
            refusals = [link for view in views for one in view for link in one.get("links", ()) if link["refusal"]]
            return not refusals and list(map(len, views)) == [6, 6]

        await until(whole, 90, "all workers are up")

    async def await_idle(self):
        async def idle():
            workers, figures = await self.workers(), ("running", "waiting", "embedding_pages_held", "reserved")
            busy = any(worker["blocks"]["held"] or any(map(worker.get, figures)) for worker in workers)
            busy |= any(worker.get("host_blocks", {}).get("held") for worker in workers)
            return len(workers) == 6 and not busy

        await self.await_whole()
        await until(idle, 70, "no block is held")

    async def is_reserved(self, worker):
        texts = await asyncio.gather(*(self.get(router, "/metrics") for router in self.having("router")))
        return any(f'ekiden_reserved{{worker="{worker.id}"}}' in (text or "") for text in texts)

    def departures(self, worker):
        """How often the first router has dropped it."""
        return self.members[1].log.read_text().count(f"{worker.id} is gone")

    async def counts(self):
        """The first router's."""
        pattern = r'^ekiden_(?:resubmissions_total\{reason="(\w+)"\}|(trials|placements_heard)_total) (\S+)'
        found = re.findall(pattern, await self.get(self.members[1], "/metrics"), re.MULTILINE)
        return {reason or name: int(float(value)) for reason, name, value in found}
