"""The process that compiles grammars, on the router's own event loop."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest
import uvloop

from ekiden.router.outputs.grammar_compiler import GrammarCompiler


@pytest.fixture
def compiler(tiny):
    return GrammarCompiler(str(tiny))


def compile_word(compiler, word):
    return compiler.compile(259, {"start": f'start: "{word}"'}, "structured_outputs")


def compilers():
    return [
        child
        for child in psutil.Process().children()
        if GrammarCompiler.__module__ in (child.as_dict()["cmdline"] or ())
    ]


def test_it_starts_without_a_fork_and_again_after_a_death(compiler):
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))

    async def run():
        assert "first" in await compile_word(compiler, "first")
        (first,) = compilers()
        first.kill()
        await asyncio.to_thread(os.waitid, os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
        assert "second" in await compile_word(compiler, "second")
        await compiler.close()

    uvloop.run(run())
    assert (forks, compilers()) == ([], [])


def test_closing_ends_it_while_grammars_wait(compiler):
    async def run():
        waiting = asyncio.gather(*(compile_word(compiler, word) for word in "ab"), return_exceptions=True)
        await asyncio.sleep(0.05)
        await compiler.close()
        assert [type(error) for error in await waiting] == [asyncio.CancelledError] * 2

    uvloop.run(run())
    assert compilers() == []


KILLED_ROUTER = r"""
import asyncio, os, signal, sys
from ekiden.router.outputs.grammar_compiler import GrammarCompiler

async def run():
    compiler = GrammarCompiler(sys.argv[1])
    await compiler.tokens_by_id(259, [])
    asyncio.get_running_loop().call_later(0.5, os.kill, os.getpid(), signal.SIGKILL)
    slow = r"(?i:[\x00-\x{10ffff}]){0}" * 20_000  # Each repeat folds the case of all of Unicode.
    await compiler.compile(259, {"start": f"start: /{slow}/"}, "structured_outputs")

asyncio.run(run())
"""


def test_it_ends_silently_after_a_router_that_was_killed_during_a_slow_grammar(tiny):
    router = subprocess.Popen([sys.executable, "-c", KILLED_ROUTER, tiny], stderr=subprocess.PIPE)
    assert router.wait() == -signal.SIGKILL
    assert router.communicate(timeout=15)[1] == b""  # The subprocess holds the pipe for as long as it lives.
