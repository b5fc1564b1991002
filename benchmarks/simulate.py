"""Multi-turn chat on a simulated fleet, with the real placement code, block pools and cache reports.

Times are those of Qwen3-8B's shape on an H100, with a card for each worker.
"""

import argparse
import heapq
import random
import statistics
import time
from collections import Counter
from collections.abc import Generator, Set
from contextlib import ExitStack
from itertools import count, cycle

from ekiden.cache.blocks import BlockPool, short_key
from ekiden.cache.layout import PAGE_TOKENS
from ekiden.router.placement.policy import Demand, Placement
from ekiden.scheduler.sequence import decode_load

PREFILL_SECONDS_PER_TOKEN = 0.023 / 1024
HANDOFF_SECONDS = 0.0026
# From 6 ms for one stream to 23 ms for 256 streams of 1,152 tokens.
STEP_SECONDS, STEP_SECONDS_PER_BLOCK = 0.006, 0.017 / (256 * decode_load(1152, PAGE_TOKENS))
BLOCKS = 6000
NEWS_SECONDS, QUIET_SECONDS, REDIS_SECONDS = 0.02, 0.5, 0.001
SYSTEM_PROMPTS, SYSTEM_TOKENS, THINKING_SECONDS = 4, 512, 5
Process = Generator[float, None, None]  # It yields the seconds for which it sleeps.


class Cache:
    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)

    def use(self, keys: list[bytes]) -> int:
        """Afterwards it has them all. Returns how many it had."""
        self.pool.hold(found := self.pool.match(keys))
        fresh = self.pool.allocate(len(keys) - len(found))
        for block, key in zip(fresh, keys[len(found) :], strict=True):
            self.pool.publish(block, key)
        self.pool.release(found + fresh)
        return len(found)


class Worker(Cache):
    def __init__(self, id_: str, peers: Set[str], journals: ExitStack) -> None:
        super().__init__(BLOCKS)
        self.id, self.peers, self.journal = id_, peers, journals.enter_context(self.pool.journal())
        self.load, self.work, self.free_at, self.reporting = 0, 0.0, 0.0, False

    def takes(self, length: int) -> bool:
        return True


class Simulation:
    def __init__(self, workers: int, routers: int, round_robin: bool, seed: int = 0) -> None:
        self.now, self.blocks = 0.0, Counter[str]()
        self.placement_seconds: list[float] = []
        self._random, self._events, self._order = random.Random(seed), list[tuple[float, int, Process]](), count()
        self._journals = ExitStack()
        self.prefills = [Worker(f"prefill-{index}", set(), self._journals) for index in range(workers)]
        paired = {prefill.id for prefill in self.prefills}
        self.decodes = [Worker(f"decode-{index}", paired, self._journals) for index in range(workers)]
        self._turns = cycle(zip(self.decodes, self.prefills, strict=True)) if round_robin else None
        self._shared, self._shared_by_prefill = Cache(2 * workers * BLOCKS), Cache(workers * BLOCKS)
        self._routers = [self._make_router(seed + index) for index in range(routers)]

    def run(self, users: int, seconds: float) -> dict[str, float]:
        for _ in range(users):
            self._start(self._user())
        for worker in *self.prefills, *self.decodes:
            self._start(self._keep_reporting(worker))
        while self.now < seconds:
            self.now, _, process = heapq.heappop(self._events)
            self._start(process)
        prefill, decode = ([worker.work for worker in role] for role in (self.prefills, self.decodes))
        return {
            "hits": self.blocks["cached"] / self.blocks["shared"],
            "prefill's hits": self.blocks["prefill"] / self.blocks["shared by prefill"],
            "most prefill load": max(prefill) / statistics.mean(prefill),
            "most decode load": max(decode) / statistics.mean(decode),
        }

    def _start(self, process: Process) -> None:
        if (seconds := next(process, None)) is not None:
            heapq.heappush(self._events, (self.now + seconds, next(self._order), process))

    def _make_router(self, seed: int) -> Placement[Worker, Worker]:
        def share(worker: str, blocks: int) -> Process:
            yield REDIS_SECONDS
            for other in self._routers:
                if other is not router:
                    other.note_placement(worker, blocks, self.now)

        router = Placement[Worker, Worker](lambda *placement: self._start(share(*placement)), seed)
        for roster, workers in (router.prefills, self.prefills), (router.decodes, self.decodes):
            for worker in workers:
                roster.add(worker.id, worker)
        return router

    def _user(self) -> Process:
        rng = self._random
        while True:
            system = random.Random(rng.randrange(SYSTEM_PROMPTS))
            keys, tokens = [system.randbytes(8) for _ in range(SYSTEM_TOKENS // PAGE_TOKENS)], SYSTEM_TOKENS
            for _ in range(rng.randint(2, 10)):
                yield rng.expovariate(1 / THINKING_SECONDS)
                prompt, answer = tokens + rng.randint(65, 512), rng.randint(64, 512)
                tokens = prompt + answer
                keys += [rng.randbytes(8) for _ in range(len(keys), tokens // PAGE_TOKENS)]
                yield from self._turn(keys, prompt, answer)

    def _turn(self, keys: list[bytes], prompt: int, answer: int) -> Process:
        known = keys[: (prompt - 1) // PAGE_TOKENS]
        demand, started = Demand(list(map(short_key, known)), prompt, prompt + answer), time.perf_counter()
        route = next(self._turns) if self._turns else self._random.choice(self._routers).place(demand, self.now)
        self.placement_seconds.append(time.perf_counter() - started)
        assert route
        decode, prefill = route
        assert prefill
        at_decode, at_prefill = decode.use(known), prefill.use(known)
        self.blocks.update({"cached": max(at_decode, at_prefill), "shared": self._shared.use(known)})
        self.blocks.update({"prefill": at_prefill, "shared by prefill": self._shared_by_prefill.use(known)})

        load, missing = decode_load(prompt + answer // 2, PAGE_TOKENS), len(known) - at_prefill
        computing = (prompt - at_prefill * PAGE_TOKENS) * PREFILL_SECONDS_PER_TOKEN
        prefill.free_at, prefill.work = max(prefill.free_at, self.now) + computing, prefill.work + computing
        self._change(decode, load)
        self._change(prefill, missing)
        yield prefill.free_at - self.now + HANDOFF_SECONDS
        self._change(prefill, -missing)
        decoding = answer * (STEP_SECONDS + STEP_SECONDS_PER_BLOCK * decode.load)
        decode.work += decoding * load
        yield decoding
        for cache in decode, self._shared:
            cache.use(keys)
        self._change(decode, -load)

    def _change(self, worker: Worker, load: int) -> None:
        def report_soon() -> Process:
            worker.reporting = True
            yield self._random.uniform(0, NEWS_SECONDS)
            worker.reporting = False
            self._report(worker)

        worker.load += load
        if not worker.reporting:
            self._start(report_soon())

    def _keep_reporting(self, worker: Worker) -> Process:
        while True:
            yield QUIET_SECONDS
            self._report(worker)

    def _report(self, worker: Worker) -> None:
        changes = [[short_key(key) for key, now in worker.journal.items() if now is state] for state in (True, False)]
        worker.journal.clear()
        for router in self._routers:
            roster = router.decodes if worker.peers else router.prefills
            roster.note_load(worker.id, worker.load, self.now)
            roster.note_blocks(worker.id, *changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4, help="Of each role.")
    parser.add_argument("--users", type=int, default=128, help="For each decode worker.")
    parser.add_argument("--routers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    for name in "by cost", "round robin":
        simulation = Simulation(options.workers, options.routers, round_robin=name == "round robin")
        figures = simulation.run(options.users * options.workers, options.seconds)
        print(f"{name}:", ", ".join(f"{figure} {value:.2f}" for figure, value in figures.items()))
        if name == "by cost":
            times = simulation.placement_seconds
            median, *_, slow = (seconds * 1e6 for seconds in statistics.quantiles(times, n=100)[49:])
            print(f"  {len(times)} placements: median {median:.0f} µs, p99 {slow:.0f} µs")


if __name__ == "__main__":
    main()
