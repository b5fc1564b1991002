"""The leak check: an idle process that has outlived the faults holds no more than it did after the warm-up."""

import asyncio
import json
import signal
import time

from tests.chaos.fleet import until

# How far each figure of probe.py may grow. Caches fill after the warm-up, and each new thread of a pool has an arena.
LIMITS = {"resident KiB": 16 * 2**10, "heap KiB": 8 * 2**10, "objects": 10_000, "descriptors": 0, "threads": 0}
# The shortest run that test_leaks.py shows to catch a leak of each kind.
LEAST_FAULTS, LEAST_REQUESTS = 24, 1200
# redis-py opens a connection for each task that needs one at the same moment, and keeps it.
REDIS_TASKS = {"router": 5, "prefill": 1, "decode": 1, "encoder": 1}
# For keepalives to close the connections that a fault has cut.
SETTLE_SECONDS = 40


class LeakCheck:
    """The first sample is the baseline. Take each while the survivors are alone, idle and all paired."""

    def __init__(self, fleet):
        self._fleet = fleet
        self.samples = {member.role: {figure: [] for figure in LIMITS} for member in fleet.survivors}

    async def sample(self):
        for figures, measured in zip(self.samples.values(), await self._measure_all(), strict=True):
            for figure, values in figures.items():
                values.append(measured[figure])

    async def settle(self):
        """Takes the last sample again while it shows a leak, as a real one does not go away."""
        deadline = time.monotonic() + SETTLE_SECONDS
        while self.leaks() and time.monotonic() < deadline:
            for figures in self.samples.values():
                for values in figures.values():
                    values.pop()
            await self.sample()

    def leaks(self):
        """The growth of each figure that is over its limit."""
        return {
            f"{role}: {figure}": values[-1] - values[0]
            for role, figures in self.samples.items()
            for figure, values in figures.items()
            if values[-1] - values[0] > LIMITS[figure]
        }

    async def _measure_all(self):
        return await asyncio.gather(*map(self._measure_least, self._fleet.survivors))

    async def _measure_least(self, member):
        """The least of three readings, as one may catch a connection that is just closing."""
        readings = []
        for _ in range(3):
            await asyncio.sleep(1)
            readings.append(await self._measure(member))
        return {figure: min(reading[figure] for reading in readings) for figure in LIMITS}

    async def _measure(self, member):
        member.probe.unlink(missing_ok=True)
        member.process.send_signal(signal.SIGUSR1)
        await until(lambda: asyncio.sleep(0, member.probe.exists()), 60, f"{member} has measured itself")
        figures, to_redis = json.loads(member.probe.read_text())
        figures["descriptors"] -= min(to_redis, REDIS_TASKS[member.role])
        return figures
