"""What a chaos run does to its fleet. Each fault heals itself."""

import asyncio
import signal
import time

from tests.chaos.fleet import ROLES, until
from tests.chaos.hosts import plug


class Faults:
    """Survivors are only ever frozen or cut off, so that a leak adds up in them."""

    def __init__(self, fleet, rng):
        self._fleet, self._rng = fleet, rng
        self.seconds_until_out = []

    def victims(self, kind):
        workers, everyone = self._fleet.having(*ROLES), self._fleet.members
        return {
            "kill": [member for member in everyone if member.index],
            "terminate": [member for member in everyone if member.index and member.role != "redis"],
            "pause": [*workers, *self._fleet.having("redis")],
            "freeze": workers,
            "unplug": workers,
            "partition": self._fleet.having("prefill"),
        }[kind]

    async def inflict(self, kind, victim):
        victim.healthy = False
        await getattr(self, kind)(victim)
        await self._fleet.await_joining(victim)

    async def kill(self, victim):
        await self._stop(victim)
        victim.process.kill()
        await victim.wait()
        await asyncio.sleep(self._rng.uniform(0, 8) if victim.role == "redis" else 0)
        victim.start()

    async def terminate(self, victim):
        await asyncio.sleep(1 if victim.role == "router" else 0)  # As it leaves a load balancer first.
        victim.process.terminate()
        assert await victim.wait() == 0, f"{victim} did not end well"
        victim.start()

    async def pause(self, victim):
        victim.process.send_signal(signal.SIGSTOP)
        await asyncio.sleep(self._rng.uniform(0.2, 3))
        victim.process.send_signal(signal.SIGCONT)

    async def freeze(self, victim):
        await self._await_departure(victim, await self._stop(victim))
        victim.process.send_signal(signal.SIGCONT)

    async def unplug(self, victim):
        await self._stop(victim)
        plug(victim.host, False)
        victim.process.send_signal(signal.SIGCONT)
        await self._await_departure(victim, time.monotonic())
        plug(victim.host, True)

    async def partition(self, victim):
        """Routers still reach both."""
        other = self._rng.choice(self._fleet.having("decode", "encoder")).host.address
        victim.host.block(other, True)
        await asyncio.sleep(self._rng.uniform(1, 14))
        victim.host.block(other, False)

    async def _stop(self, victim):
        """Stops a worker at a moment when no request runs alone on it. Returns that moment."""
        while victim.role in ROLES:
            victim.process.send_signal(signal.SIGSTOP)
            stopped = time.monotonic()
            if not await self._fleet.is_reserved(victim):
                return stopped
            victim.process.send_signal(signal.SIGCONT)
            await asyncio.sleep(0.3)
        return None

    async def _await_departure(self, victim, since):
        before = self._fleet.departures(victim)

        async def out():
            return self._fleet.departures(victim) > before

        await until(out, 30, f"{victim} is taken out")
        self.seconds_until_out.append(time.monotonic() - since)
        await asyncio.sleep(2.5)  # Its other peers give up within one ping of the first.
