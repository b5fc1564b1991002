"""Large requests and new grammars, which the router handles in processes of their own."""

import asyncio
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from functools import partial
from operator import methodcaller

import psutil
import pytest
import uvloop

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import Structure
from ekiden.core.errors import InvalidRequestError, OverloadedError, StartupError, UnavailableError
from ekiden.core.tracing import Span, read_trace
from ekiden.router import fork_server
from ekiden.router.fork_server import ForkServer
from ekiden.router.gateways.http.json_pieces import Lazy, json_pieces
from ekiden.router.inputs.offload import Toolkit
from ekiden.router.inputs.preparer import Preparer
from ekiden.router.outputs import grammar_compiler
from ekiden.router.outputs.grammar_compiler import QUICK_SECONDS, GrammarCompiler
from ekiden.router.record import RequestRecord
from ekiden.router.throttle import CopyPacer
from tests.in_one_loop import until
from tests.rude import SLOW_REGEX, wide_schema


@pytest.fixture(scope="module")
def forks(tiny):
    digest = Preparer(checkpoint := Checkpoint(str(tiny)), ("tiny",), None).digest()
    yield (server := ForkServer(lambda: partial(Toolkit.load, checkpoint, ("tiny",), None, 259, digest)))
    server.close()


@pytest.fixture
def compile_(forks, monkeypatch):
    compiler, start = GrammarCompiler(forks), forks.start

    async def compile_(salt="", **structure):
        job = pickle.dumps((Structure(**structure).pack(), None))
        return await compiler.compile(job, "structured_outputs", salt, RequestRecord("test", Span(read_trace({}))))

    compile_.started = []
    monkeypatch.setattr(forks, "start", lambda *job: compile_.started.append(job[1]) or start(*job))
    return compile_


def server_of(forks):
    return psutil.Process(forks._server[0].pid)


async def test_wide_schemas_compile_once_for_each_tenant(compile_):
    for required in True, False:
        asking = (compile_(salt, json=wide_schema(2000, required)) for salt in "aaab")
        assert len(set(await asyncio.gather(*asking))) == 2
        await compile_("a", json=wide_schema(2000, required))
    assert compile_.started.count(QUICK_SECONDS) == 4


CHAIN = "start: a0\n" + "".join(f"a{index}: a{index + 1}\n" for index in range(60_000)) + 'a60000: "x"'


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"regex": SLOW_REGEX}, "takes over 1 s to compile"),
        ({"grammar": CHAIN}, "overflows its stack"),
        ({"regex": "("}, "unclosed group"),
        ({"choice": ["\x01" * 2**18] * 3}, "at most 4194304 characters"),
    ],
)
async def test_a_refusal_names_its_cause_and_is_remembered(compile_, monkeypatch, structure, cause):
    monkeypatch.setattr(grammar_compiler, "COMPILE_SECONDS", 1 if "takes" in cause else 60)
    for _ in range(2):
        with pytest.raises(InvalidRequestError, match=f"^structured_outputs: .*{cause}"):
            await compile_(**structure)
    assert compile_.started.count(QUICK_SECONDS) == 1


async def test_slow_grammars_delay_no_other_and_one_that_is_killed_from_outside_is_not_blamed(compile_, forks):
    await compile_(regex="warm")
    await until(lambda: not server_of(forks).children())
    slow = [asyncio.ensure_future(compile_(regex=SLOW_REGEX + end)) for end in "abc"]
    await until(lambda: len(compile_.started) == 7 and len(server_of(forks).children()) == 3)
    jobs = server_of(forks).children()
    assert "quick" in await compile_(regex="quick")
    assert not any(task.done() for task in slow)
    for job in jobs:
        job.kill()
    assert [type(error) for error in await asyncio.gather(*slow, return_exceptions=True)] == [UnavailableError] * 3


async def test_slow_grammars_whose_clients_have_left_are_not_tried_again(compile_, forks):
    left = [asyncio.ensure_future(compile_(regex=SLOW_REGEX + end)) for end in "abcd"]
    await until(lambda: len(compile_.started) == 4)
    for task in left:
        task.cancel()
    assert "quick" in await compile_(regex="quick")
    await until(lambda: not server_of(forks).children())
    await asyncio.sleep(0.1)
    assert compile_.started == [QUICK_SECONDS] * 5


async def test_requests_share_a_process_until_it_has_grown_or_died():
    forks = ForkServer(lambda: partial(str, "/proc/self"))  # A job that reads that link returns its pid.
    try:
        first, second, own = [await forks.start(os.readlink, 5, reuse) for reuse in (True, True, False)]
        assert first == second != own
        await forks.start(methodcaller("ljust", 2**27), 5, reuse=True)
        third = await forks.start(os.readlink, 5, reuse=True)
        assert third != first
        os.kill(int(third), signal.SIGKILL)
        await until(lambda: not server_of(forks).children())
        await asyncio.sleep(0.1)
        assert await forks.start(os.readlink, 5, reuse=True) != third
    finally:
        forks.close()


async def test_the_loop_goes_on_during_the_copies_of_messages_which_take_turns_and_a_slow_sender_delays_none():
    pacer, events, arrived, loop = CopyPacer(), [], asyncio.Event(), asyncio.get_running_loop()

    async def read(arrival):
        await arrival.wait()
        events.append("copy")
        loop.call_soon_threadsafe((went_round := threading.Event()).set)
        events.append(went_round.wait(5))
        return b"message"

    slow, *burst = (asyncio.ensure_future(pacer.receive(read(one))) for one in [asyncio.Event(), *[arrived] * 3])
    await asyncio.sleep(0)
    arrived.set()
    assert await asyncio.gather(*burst) == [b"message"] * 3
    assert events == ["copy", True] * 3
    slow.cancel()
    await asyncio.wait([slow])
    assert slow.cancelled()


async def test_a_read_that_is_cancelled_after_its_message_has_come_is_still_finished():
    arrival, finished = asyncio.Future(), []

    async def read():
        finished.append(await arrival)

    receiving = asyncio.ensure_future(CopyPacer().receive(read()))
    await asyncio.sleep(0)
    arrival.set_result(b"message")
    receiving.cancel()
    await until(lambda: finished and receiving.cancelled())


def test_files_that_have_changed_since_the_router_read_them_are_not_used(tiny):
    with pytest.raises(StartupError, match="have changed on disk"):
        Toolkit.load(Checkpoint(str(tiny)), ("tiny",), None, 259, "the digest of other files")


async def test_the_wait_for_a_slot_and_the_number_that_wait_are_limited(forks, monkeypatch, request):
    monkeypatch.setattr(fork_server, "WAIT_SECONDS", 0.1)
    for name, value in ("MAX_COMPILING", 1), ("MAX_WAITING", 1), ("COMPILE_SECONDS", 0.5):
        monkeypatch.setattr(grammar_compiler, name, value)
    compile_ = request.getfixturevalue("compile_")
    errors = await asyncio.gather(*(compile_(regex=SLOW_REGEX + end) for end in "abc"), return_exceptions=True)
    assert [type(error) for error in errors] == [InvalidRequestError, OverloadedError, OverloadedError]
    assert ("has waited" in str(errors[1]), "already waiting" in str(errors[2])) == (True, True)


def test_the_server_starts_again_after_a_death_and_never_by_forking_the_router(compile_, forks):
    forked = []
    os.register_at_fork(before=lambda: forked.append(True))

    async def run():
        assert "first" in await compile_(regex="first")
        (first := server_of(forks)).kill()
        await asyncio.to_thread(os.waitid, os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
        assert "second" in await compile_(regex="second")

    uvloop.run(run())
    assert not forked


KILLED_ROUTER = """
import asyncio, os, signal, time
from ekiden.router.fork_server import ForkServer

async def run():
    forks = ForkServer(lambda: os.getpid)  # A job gets that number, and sleeps for as many seconds.
    forks.start(time.sleep, 1)
    await forks.start(str, 1)
    os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(run())
"""


def test_the_server_and_its_jobs_end_silently_after_a_router_that_was_killed():
    router = subprocess.Popen([sys.executable, "-c", KILLED_ROUTER], stderr=subprocess.PIPE)
    assert router.wait() == -signal.SIGKILL
    assert router.communicate(timeout=15)[1] == b""  # They hold the pipe for as long as they live.


@pytest.mark.parametrize("batch", [1, 2, 16])
def test_json_in_pieces_is_the_json_of_the_whole(batch):
    def value(lazy, raw):
        rows = [{"text": "a\0]", "inner": lazy(range(size)), "raw": raw({"x": [size]})} for size in range(4)]
        return {"rows": lazy(rows), "empty": lazy([]), "nested": lazy([lazy([1]), lazy([])]), "last": raw("b" * 70_000)}

    pieces = json_pieces(value(lambda items: Lazy(items, batch), lambda part: json.dumps(part).encode()))
    assert json.loads(b"".join(pieces)) == value(list, lambda part: part)
