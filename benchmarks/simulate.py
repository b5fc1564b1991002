"""Multi-turn chat on a simulated fleet, with the real placement code, block pools and cache reports.

Times are those of Qwen3-8B's shape on an H100, with a card for each worker.
"""

import argparse
import heapq
import random
import statistics
import time
from collections import Counter
from collections.abc import Generator
from contextlib import ExitStack
from itertools import count, cycle
from typing import Literal, get_args

from ekiden.cache.blocks import BlockPool, short_key
from ekiden.cache.layout import PAGE_TOKENS
from ekiden.router.placement.costs import Pace
from ekiden.router.placement.policy import Demand, Placement, Route
from ekiden.scheduler.sequence import decode_load

TOKEN_SECONDS = 0.023 / 1024
HANDOFF_SECONDS = 0.0026
BLOCK_SECONDS = 9 * 2**20 / 25e9  # Over a link of 200 Gbit/s.
# From 6 ms for one stream to 23 ms for 256 streams of 1,152 tokens.
STEP_SECONDS, STEP_SECONDS_PER_BLOCK = 0.006, 0.017 / (256 * decode_load(1152, PAGE_TOKENS))
BLOCKS = 6000
NEWS_SECONDS, QUIET_SECONDS, REDIS_SECONDS = 0.02, 0.5, 0.001
SYSTEM_PROMPTS, SYSTEM_TOKENS, THINKING_SECONDS = 4, 512, 5
Policy = Literal["auto", "always", "round robin"]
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
    weights = shared_device = ""

    def __init__(self, id_: str, journals: ExitStack) -> None:
        super().__init__(BLOCKS)
        self.id, self.journal, self.pace = id_, journals.enter_context(self.pool.journal()), Pace()
        self.load = self.streams = 0
        self.work, self.free_at, self.stalled, self.reporting = 0.0, 0.0, 0.0, False

    @property
    def step_seconds(self) -> float:
        return STEP_SECONDS + STEP_SECONDS_PER_BLOCK * self.load * bool(self.streams)

    def takes(self, length: int) -> bool:
        return True

    def can_borrow_from(self, lender: object) -> bool:
        return True

    def block_seconds(self, lender: str) -> float:
        return BLOCK_SECONDS


class Simulation:
    def __init__(self, workers: int, routers: int, policy: Policy, prefills: int | None = None, seed: int = 0) -> None:
        self.now, self.blocks = 0.0, Counter[str]()
        self.placement_seconds: list[float] = []
        self._first_token_seconds: list[float] = []
        self._random, self._events, self._order = random.Random(seed), list[tuple[float, int, Process]](), count()
        self._journals = ExitStack()
        self.prefills = [Worker(f"prefill-{index}", self._journals) for index in range(prefills or workers)]
        self.decodes = [Worker(f"decode-{index}", self._journals) for index in range(workers)]
        self._turns = map(Route, cycle(self.decodes), cycle(self.prefills)) if policy == "round robin" else None
        self._shared = Cache((len(self.prefills) + workers) * BLOCKS)
        self._routers = [self._make_router(policy == "always", seed + index) for index in range(routers)]

    def run(self, users: int, seconds: float) -> dict[str, float]:
        for _ in range(users):
            self._start(self._user())
        for worker in *self.prefills, *self.decodes:
            self._report(worker)
            self._start(self._keep_reporting(worker))
        while self.now < seconds:
            self.now, _, process = heapq.heappop(self._events)
            self._start(process)
        prefill, decode = ([worker.work for worker in role] for role in (self.prefills, self.decodes))
        return {
            "hits": self.blocks["cached"] / self.blocks["shared"],
            "pulled": self.blocks["pulled"] / self.blocks["cached"],
            "handed off": self.blocks["handed off"] / self.blocks["computed"],
            "mean TTFT": statistics.mean(self._first_token_seconds),
            "stalled": sum(worker.stalled for worker in self.decodes) / self.now / len(self.decodes),
            "most prefill load": max(prefill) / statistics.mean(prefill) if any(prefill) else 0,
            "most decode load": max(decode) / statistics.mean(decode),
        }

    def _start(self, process: Process) -> None:
        if (seconds := next(process, None)) is not None:
            heapq.heappush(self._events, (self.now + seconds, next(self._order), process))

    def _make_router(self, always_hand_off: bool, seed: int) -> Placement[Worker, Worker]:
        def share(worker: str, blocks: int) -> Process:
            yield REDIS_SECONDS
            for other in self._routers:
                if other is not router:
                    other.note_placement(worker, blocks, self.now)

        router = Placement[Worker, Worker](lambda *placement: self._start(share(*placement)), always_hand_off, seed)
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
        decode, arrival, load = route.decode, self.now, decode_load(prompt + answer // 2, PAGE_TOKENS)
        self._change(decode, load, streams=1)
        self.blocks["shared"] += self._shared.use(known)
        yield from self._prefill(route, known, prompt)
        self._first_token_seconds.append(self.now - arrival)
        decoding, stalled = answer * decode.step_seconds, decode.stalled
        decode.work += decoding * load
        yield decoding
        yield decode.stalled - stalled
        for cache in decode, self._shared:
            cache.use(keys)
        self._change(decode, -load, streams=-1)

    def _prefill(self, route: Route[Worker, Worker], keys: list[bytes], prompt: int) -> Process:
        """Compute the prompt where decode decides to, after any pull."""
        assert route.prefill
        at_holder = len(route.holder.pool.match(keys)) if route.holder else 0
        at_decode = route.decode.use(keys)
        cached = max(at_decode, at_holder) if not self._turns else at_decode
        is_local = prompt - 1 - cached * PAGE_TOKENS <= max(route.local_tokens, PAGE_TOKENS - 1)
        worker, own = (route.decode, at_decode) if is_local else (route.prefill, route.prefill.use(keys))
        cached = max(cached, own)
        new_blocks, seconds = len(keys) - cached, (prompt - cached * PAGE_TOKENS) * TOKEN_SECONDS
        self.blocks.update({"cached": cached, "pulled": cached - own, "computed": new_blocks})
        self.blocks["handed off"] += new_blocks * (not is_local)
        self._change(worker, new_blocks * (not is_local))
        yield (cached - own) * BLOCK_SECONDS
        worker.free_at = max(worker.free_at, self.now) + seconds
        if is_local:
            worker.stalled += seconds
            yield worker.free_at - self.now
        else:
            worker.work += seconds
            yield worker.free_at - self.now + HANDOFF_SECONDS + (cached - at_decode) * BLOCK_SECONDS + STEP_SECONDS
            self._change(worker, -new_blocks)

    def _change(self, worker: Worker, load: int, streams: int = 0) -> None:
        def report_soon() -> Process:
            worker.reporting = True
            yield self._random.uniform(0, NEWS_SECONDS)
            worker.reporting = False
            self._report(worker)

        worker.load += load
        worker.streams += streams
        if not worker.reporting:
            self._start(report_soon())

    def _keep_reporting(self, worker: Worker) -> Process:
        while True:
            yield QUIET_SECONDS
            self._report(worker)

    def _report(self, worker: Worker) -> None:
        changes = [[short_key(key) for key, now in worker.journal.items() if now is state] for state in (True, False)]
        worker.journal.clear()
        backlog = int(max(0, worker.free_at - self.now) / TOKEN_SECONDS)
        worker.pace = Pace(worker.step_seconds, TOKEN_SECONDS, worker.streams, backlog)
        for router in self._routers:
            index = router.decodes if worker.id.startswith("decode") else router.prefills
            index.note_load(worker.id, worker.load, self.now)
            index.note_blocks(worker.id, *changes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4, help="Of each role.")
    parser.add_argument("--prefills", type=int, help="Prefill workers, if not as many.")
    parser.add_argument("--users", type=int, default=128, help="For each decode worker.")
    parser.add_argument("--routers", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=300)
    options = parser.parse_args()
    for name in get_args(Policy):
        simulation = Simulation(options.workers, options.routers, name, options.prefills)
        figures = simulation.run(options.users * options.workers, options.seconds)
        print(f"{name}:", ", ".join(f"{figure} {value:.3f}" for figure, value in figures.items()))
        if name == "auto":
            times = simulation.placement_seconds
            median, *_, slow = (seconds * 1e6 for seconds in statistics.quantiles(times, n=100)[49:])
            print(f"  {len(times)} placements: median {median:.0f} µs, p99 {slow:.0f} µs")


if __name__ == "__main__":
    main()
