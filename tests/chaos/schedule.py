"""Which fault of a chaos run comes next, and whom it hits."""

import asyncio
import sys
import time
from collections import Counter

KINDS = ["kill", "kill", "kill", "terminate", "pause", "freeze"]
NETWORK_KINDS = ["unplug", "partition"]
FAULTS_AT_ONCE = 2


class Schedule:
    """Kinds come round in seeded orders, so that even a short run has each kind."""

    def __init__(self, fleet, faults, rng, kinds):
        self._fleet, self._faults, self._rng, self._kinds = fleet, faults, rng, kinds
        self._round, self.done = [], Counter()
        # By kind, the victims that come before any other. No run may lack the death of a decode worker.
        self.owed = {"kill": [member for member in faults.victims("kill") if member.role == "decode"]}

    def renew_every_link(self):
        """Has each survivor see every kind of peer replaced, and each pair of surviving workers pair again."""
        lenders = [member for member in self._fleet.survivors if member.role in ("prefill", "encoder")]
        self.owed = {"kill": self._faults.victims("kill"), "freeze": lenders}

    async def inflict(self, count):
        """Returns once that many more faults have healed."""
        under_way, target = set(), self.done.total() + count
        while self.done.total() < target:
            await asyncio.sleep(self._rng.uniform(0.2, 2))
            for member in self._fleet.members:
                assert not member.healthy or member.process.poll() is None, f"{member} has ended by itself"
            self._round = self._round or self._rng.sample(self._kinds, len(self._kinds))
            if victim := self._take_victim(self._round[-1]):
                kind = self._round.pop()
                print(time.strftime("%X"), kind, victim, file=sys.stderr)
                self.done[kind] += 1
                under_way.add(asyncio.create_task(self._faults.inflict(kind, victim)))
            if under_way and (not victim or len(under_way) >= FAULTS_AT_ONCE):
                ended, under_way = await asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.gather(*ended)
        await asyncio.gather(*under_way)

    def _take_victim(self, kind):
        """None while another fault is on each of those that it could be."""
        victims = [member for member in self.owed.get(kind) or self._faults.victims(kind) if member.healthy]
        if not victims:
            return None
        (victim,) = self._rng.choices(victims, [3 if member.role == "decode" else 1 for member in victims])
        if others := [member for member in self.owed.pop(kind, ()) if member is not victim]:
            self.owed[kind] = others
        return victim
