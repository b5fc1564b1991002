"""A seeded chaos run on a tiny vision model. It fails if a client noticed a fault, or if a process leaked."""

import argparse
import asyncio
import json
import random
import re
import secrets
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import aiohttp

from tests.chaos.faults import Faults
from tests.chaos.fleet import ROLES, Fleet, until
from tests.chaos.hosts import network
from tests.chaos.leaks import LEAST_FAULTS, LEAST_REQUESTS, LeakCheck
from tests.chaos.load import Load, ask, catalogue
from tests.chaos.schedule import KINDS, NETWORK_KINDS, Schedule
from tests.vision import picture, said, write_vision_checkpoint

LONGEST_SECONDS = 3 * 3600
WARM_UP_FAULTS, WARM_UP_REQUESTS = len(KINDS), 200
MUST_FIRE = "handoffs", "pulls", "blocks_offloaded", "blocks_restored"


async def endure(fleet, load, schedule, faults, requests):
    """Serves at least this many requests through this many faults, and leaves the fleet whole and idle."""
    target = load.outcomes["same"] + requests
    async with load.running():
        await schedule.inflict(faults)
        await fleet.await_whole()
        await until(lambda: asyncio.sleep(0, load.outcomes["same"] >= target or load.problems), 3600, "all are served")
    await fleet.await_idle()
    print(*load.outcomes.items(), file=sys.stderr)


async def measure(fleet, session, check):
    """Samples the survivors with every link between them in use: both pull an image, and prefill decode's answer."""
    router, prompt = fleet.having("router")[0], [1] * 70
    fields = {"max_tokens": 130, "ignore_eos": True, "return_token_ids": True, "cache_salt": secrets.token_hex()}

    async def post(route, **body):
        async with session.post(f"{router.url}/v1/{route}", json=fields | body, raise_for_status=True) as reply:
            return (await reply.json())["choices"][0]["token_ids"]

    async def has_every_link():
        return sum(len(worker.get("links", ())) for worker in await fleet.workers()) == 4

    async with fleet.survivors_alone():
        for question in "?", "Is this long enough to be handed off?" * 2:
            await post("chat/completions", messages=[said(picture(90, 90, 0), question)])
        await post("completions", prompt=prompt + await post("completions", prompt=prompt) + prompt)
        await until(has_every_link, 30, "the survivors have four links")
        await check.sample()
        await check.settle()


def divide(total, parts):
    return [total * (part + 1) // parts - total * part // parts for part in range(parts)]


async def pause_after_a_kill(fleet, session, body):
    """The longest pause in one stream whose worker is killed, with nothing else going on."""
    router, times = fleet.having("router")[0], []
    body = body | {"max_tokens": 250, "n": 1, "stop": [], "ignore_eos": True, "guided_regex": None}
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
    load = Load(fleet, session, random.Random(options.seed), answers)
    faults = Faults(fleet, random.Random(options.seed))
    schedule = Schedule(fleet, faults, random.Random(options.seed), KINDS + NETWORK_KINDS * bool(options.hub))
    if check := LeakCheck(fleet) if options.leak_check else None:
        await endure(fleet, load, schedule, WARM_UP_FAULTS, WARM_UP_REQUESTS)
        await measure(fleet, session, check)
        schedule.renew_every_link()
    for sizes in zip(divide(options.faults, options.parts), divide(options.requests, options.parts), strict=True):
        await endure(fleet, load, schedule, *sizes)
        workers = await fleet.workers()
        fired = {name: sum(one.get(name, 0) for one in workers) for name in MUST_FIRE}
        if check:
            await measure(fleet, session, check)
    report = {
        "faults": schedule.done,
        "requests": load.outcomes,
        "rude clients": load.rude,
        "problems": load.problems,
        "living workers": fired,
        "first router": await fleet.counts(),
        "longest seconds until a silent worker was out": round(max(faults.seconds_until_out, default=0), 1),
    }
    if check:
        assert not schedule.owed, "a link was never renewed, so its leak would not show"
        report |= {"resources": check.samples, "leaks": check.leaks()}
    report["problems"] += [f"the run has no {name}" for name, count in fired.items() if not count]
    if options.hub:
        (decode,) = (member for member in fleet.survivors if member.role == "decode")
        (read,) = (one["received_bytes"] for one in await fleet.workers() if one["id"] == decode.id)
        assert 0 < read < decode.host.received_bytes(), "blocks have gone around the network"
    report["seconds of pause after a kill"] = round(await pause_after_a_kill(fleet, session, bodies[0]), 2)
    for member in fleet.having("router", *ROLES):
        if re.search("Traceback|Task was", member.log.read_text()):
            report["problems"].append(f"{member.log} has a traceback")
    print(text := json.dumps(report, indent=1))
    (options.folder / "report.json").write_text(text)
    return 1 if report["problems"] or report.get("leaks") else 0


async def run_and_clean_up(options):
    write_vision_checkpoint("qwen3-vl", options.folder / "model")
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(total=None)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, read_bufsize=2**20) as session:
        fleet = Fleet(options.folder / "model", options.folder, session, options.hub)
        try:
            async with asyncio.timeout(LONGEST_SECONDS):
                return await run(options, fleet, session)
        finally:
            fleet.stop()


def parse_options():
    parser = argparse.ArgumentParser("python -m tests.chaos", description=__doc__)
    parser.add_argument("folder", type=Path, help="A new one, for the model, the logs and report.json.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100, help="After the leak check's warm-up.")
    parser.add_argument("--requests", type=int, default=5000, help="At least this many, after that warm-up.")
    parser.add_argument("--distinct", type=int, default=200, help="How many of the requests differ.")
    parser.add_argument("--parts", type=int, default=5, help="The fleet rests and is measured after each.")
    parser.add_argument("--no-leak-check", dest="leak_check", action="store_false", help="Only compare answers.")
    parser.add_argument("--namespaces", action="store_true", help="Give each worker a host of its own. Needs root.")
    parser.add_argument("--hub", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.faults, options.requests, options.distinct, options.parts) < 1:
        parser.error("--faults, --requests, --distinct and --parts must be at least 1")
    if options.leak_check and (options.faults < LEAST_FAULTS or options.requests < LEAST_REQUESTS):
        parser.error(
            f"a run of under {LEAST_FAULTS} faults or {LEAST_REQUESTS} requests could miss a leak. "
            "Raise them, or add --no-leak-check"
        )
    return options


def main():
    options = parse_options()
    if options.namespaces and not options.hub:
        with network(2 * len(ROLES)) as hub:
            again = "ip", "netns", "exec", hub, sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--hub", hub
            return subprocess.run(again, check=False).returncode
    return asyncio.run(run_and_clean_up(options))


if __name__ == "__main__":
    sys.exit(main())
