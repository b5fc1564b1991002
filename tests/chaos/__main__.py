"""A seeded chaos run on a tiny vision model: python -m tests.chaos FOLDER. It fails unless clients saw nothing."""

import argparse
import asyncio
import json
import random
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import pairwise
from pathlib import Path

import aiohttp

from tests.chaos.faults import Faults
from tests.chaos.fleet import ROLES, Fleet, until
from tests.chaos.hosts import network
from tests.chaos.load import Load, ask, catalogue
from tests.vision import write_vision_checkpoint

KINDS = ["kill", "kill", "kill", "terminate", "pause", "freeze"]
NETWORK_KINDS = ["unplug", "partition"]
CLIENTS, FAULTS_AT_ONCE, LONGEST_SECONDS = 12, 2, 3 * 3600
FLAT_MIB = 16


async def disturb(fleet, faults, rng, kinds, count, done):
    """Kinds come round in seeded orders, so that even a short run has each kind."""
    under_way, order = set(), []
    while sum(done.values()) < count:
        await asyncio.sleep(rng.uniform(0.2, 2))
        for member in fleet.members:
            assert not member.healthy or member.process.poll() is None, f"{member} has ended by itself"
        kind = (order := order or rng.sample(kinds, len(kinds)))[-1]
        victims = [member for member in faults.victims(kind) if member.healthy]
        if kind == "kill" and not done[kind]:  # The one fault that no run may lack.
            victims = [member for member in victims if member.role == "decode"]
        if victims:
            victim = rng.choices(victims, [3 if member.role == "decode" else 1 for member in victims])[0]
            print(time.strftime("%X"), order.pop(), victim, file=sys.stderr)
            done[kind] += 1
            under_way.add(asyncio.create_task(faults.inflict(kind, victim)))
        if len(under_way) >= FAULTS_AT_ONCE:
            ended, under_way = await asyncio.wait(under_way, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.gather(*ended)
    await asyncio.gather(*under_way)


async def await_idle(fleet):
    async def idle():
        figures = "running", "waiting", "embedding_pages_held", "reserved"
        return not any(one["blocks"]["held"] or any(map(one.get, figures)) for one in await fleet.workers())

    await fleet.await_whole()
    await until(idle, 70, "no block is held")


async def pause_after_a_kill(fleet, session, body):
    """The longest pause in one stream whose worker is killed, with nothing else going on."""
    router, times = fleet.having("router")[0], []
    body = body | {"max_tokens": 600, "n": 1, "stop": [], "ignore_eos": True, "guided_regex": None}
    expected, asking = await ask(session, router, body), asyncio.create_task(ask(session, router, body, times))
    await until(lambda: asyncio.sleep(0, times), 30, "the stream has begun")
    (pid,) = (worker["pid"] for worker in await fleet.workers() if worker["role"] == "decode" and worker["running"])
    next(member for member in fleet.members if member.process.pid == pid).process.kill()
    assert await asking == expected
    return max(later - earlier for earlier, later in pairwise(times))


async def run(options, fleet, session):
    await fleet.start()
    bodies, router = list(catalogue(random.Random(options.seed), options.distinct)), fleet.having("router")[0]
    answers = [(body, await ask(session, router, body)) for body in bodies]
    load, faults = (
        Load(fleet, session, random.Random(options.seed), answers),
        Faults(fleet, random.Random(options.seed)),
    )
    survivors, done, rng = [one for one in fleet.members if not one.index], Counter(), random.Random(options.seed)
    resources = {member.role: [] for member in survivors}
    async with asyncio.TaskGroup() as clients:
        for _ in range(CLIENTS):
            clients.create_task(load.client())
        for part in range(1, options.parts + 1):
            kinds = KINDS + NETWORK_KINDS * bool(options.hub)
            await disturb(fleet, faults, rng, kinds, options.faults * part // options.parts, done)
            await fleet.await_whole()
            for member in survivors:
                resources[member.role].append(member.resources())
            print(*load.outcomes.items(), *(samples[-1] for samples in resources.values()), file=sys.stderr)
        await until(lambda: asyncio.sleep(0, load.outcomes["same"] >= options.requests), 3600, "enough are answered")
        load.running = False
    await await_idle(fleet)
    report = {
        "faults": done,
        "requests": load.outcomes,
        "problems": load.problems,
        "first router": await fleet.counts(),
        "longest seconds until a silent worker was out": round(max(faults.seconds_until_out, default=0), 1),
        "MiB": {role: [round(size) for size, _ in samples] for role, samples in resources.items()},
        "descriptors": {role: [count for _, count in samples] for role, samples in resources.items()},
    }
    if options.hub:
        (decode,) = (member for member in survivors if member.role == "decode")
        (read,) = (one["received_bytes"] for one in await fleet.workers() if one["id"] == decode.id)
        assert 0 < read < decode.host.received_bytes(), "blocks have gone around the network"
    report["seconds of pause after a kill"] = round(await pause_after_a_kill(fleet, session, bodies[0]), 2)
    print(json.dumps(report, indent=1))
    assert not [one for one in fleet.having("router", *ROLES) if re.search("Traceback|Task was", one.log.read_text())]
    assert all(max(sizes) - sizes[0] <= FLAT_MIB for sizes in report["MiB"].values()), "memory has grown"
    return 1 if load.problems else 0


async def run_and_clean_up(options):
    write_vision_checkpoint("qwen3-vl", options.folder / "model")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=2**20) as session:
        fleet = Fleet(options.folder / "model", options.folder, session, options.hub)
        try:
            return await asyncio.wait_for(run(options, fleet, session), LONGEST_SECONDS)
        finally:
            fleet.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A new one, for the model and the logs.")
    for name, default in {"seed": 0, "faults": 100, "requests": 5000, "distinct": 200, "parts": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--namespaces", action="store_true", help="Give each worker a host of its own. Needs root.")
    parser.add_argument("--hub", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.namespaces and not options.hub:
        with network(2 * len(ROLES)) as hub:
            again = "ip", "netns", "exec", hub, sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--hub", hub
            return subprocess.run(again, check=False).returncode
    return asyncio.run(run_and_clean_up(options))


if __name__ == "__main__":
    sys.exit(main())
