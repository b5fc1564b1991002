"""The process that compiles grammars, on the router's own event loop."""

import asyncio
import os

import psutil
import pytest
import uvloop

from ekiden.router.outputs.grammar_compiler import GrammarCompiler


@pytest.fixture
def check(tiny):
    return GrammarCompiler(str(tiny))


def compile_word(check, word):
    return check.compile(259, {"start": f'start: "{word}"'}, "structured_outputs")


def compilers():
    return [
        one for one in psutil.Process().children() if GrammarCompiler.__module__ in (one.as_dict()["cmdline"] or ())
    ]


def test_it_starts_without_a_fork_and_again_after_a_death(check):
    forks = []
    os.register_at_fork(before=lambda: forks.append(True))

    async def run():
        assert "first" in await compile_word(check, "first")
        (first,) = compilers()
        first.kill()
        await asyncio.to_thread(os.waitid, os.P_PID, first.pid, os.WEXITED | os.WNOWAIT)
        assert "second" in await compile_word(check, "second")
        await check.close()

    uvloop.run(run())
    assert (forks, compilers()) == ([], [])


def test_closing_ends_it_while_grammars_wait(check):
    async def run():
        waiting = asyncio.gather(*(compile_word(check, word) for word in "ab"), return_exceptions=True)
        await asyncio.sleep(0.05)
        await check.close()
        assert [type(error) for error in await waiting] == [asyncio.CancelledError] * 2

    uvloop.run(run())
    assert compilers() == []
