"""Writes and checks each new grammar in a process, as one can crash llguidance or keep it busy for minutes."""

import asyncio
import hashlib
import pickle
import signal
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from ekiden.core.constraints import Structure, bundle
from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.lark import check_size
from ekiden.core.threads import in_new_thread
from ekiden.router.chat.grammar import AnswerGrammar
from ekiden.router.chat.splitter import Expectation
from ekiden.router.fork_server import ForkServer, JobKilledError, Slots
from ekiden.router.inputs.offload import Toolkit
from ekiden.router.record import RequestRecord

COMPILE_SECONDS = 5  # Of processor time, so that a busy machine refuses no more than an idle one.
QUICK_SECONDS = 0.25
MAX_COMPILING, MAX_SLOW = 16, 4
MAX_WAITING = 256
_MAX_CACHE_BYTES = 64 * 2**20
_ENTRY_BYTES = 256
# A quarter of what a worker's threads have at least, so that a mask that passes here is safe there.
_MASK_STACK_BYTES = 2**19
Verdict = str | tuple[str, str]  # A grammar, or the field and the problem of its refusal.


@dataclass
class _Compilation:
    task: asyncio.Task[Verdict] = field(init=False)
    seconds: dict[str, float] = field(default_factory=lambda: {"grammar_queue": 0.0, "grammar": 0.0})
    waiters: int = 0


class GrammarCompiler:
    """Remembers verdicts, and compiles once what several requests ask for together.

    A grammar gets a short try first. One that needs more starts again in slots of its own, and so delays no quick one.
    """

    def __init__(self, forks: ForkServer[Toolkit]) -> None:
        self._forks = forks
        self._quick, self._slow = Slots(MAX_COMPILING, "grammars"), Slots(MAX_SLOW, "slow grammars")
        self._compiling: dict[bytes, _Compilation] = {}
        self._cache: OrderedDict[bytes, Verdict] = OrderedDict()
        self._cache_bytes = 0

    async def compile(self, job: bytes, field: str, cache_salt: str, record: RequestRecord) -> str:
        """Return the grammar as workers take it. It has the salt, so no cache tells a tenant of another's grammars."""
        key = hashlib.sha256(hashlib.sha256(job).digest() + cache_salt.encode()).digest()
        if verdict := self._cache.get(key):
            self._cache.move_to_end(key)
        else:
            if key not in self._compiling:
                if len(self._compiling) >= MAX_COMPILING + MAX_WAITING:
                    raise OverloadedError(f"{MAX_WAITING} grammars are already waiting to be compiled")
                new = self._compiling[key] = _Compilation()
                new.task = asyncio.create_task(self._judge(partial(_compile, job, field, cache_salt), field, new))
                new.task.add_done_callback(partial(self._remember, key))
            verdict = await _wait_for(self._compiling[key], record)
        if not isinstance(verdict, str):
            raise InvalidRequestError(*verdict)
        return verdict

    async def _judge(self, job: partial[str], field: str, compilation: _Compilation) -> Verdict:
        def start(seconds: float) -> asyncio.Future[str]:
            if not compilation.waiters:
                raise OverloadedError("nobody waits for the grammar")
            return self._forks.start(job, seconds)

        for slots, seconds in (self._quick, QUICK_SECONDS), (self._slow, COMPILE_SECONDS):
            try:
                return await slots.run(partial(start, seconds), compilation.seconds, "grammar")
            except InvalidRequestError as error:
                return error.field, error.problem
            except JobKilledError as error:
                if error.signal is signal.SIGSEGV:
                    return field, "is too large or too deeply nested: the compiler overflows its stack"
                if not error.is_out_of_time:
                    raise UnavailableError(f"the grammar could not be compiled: {error}") from None
        return field, f"takes over {COMPILE_SECONDS} s to compile"

    def _remember(self, key: bytes, ended: asyncio.Task[Verdict]) -> None:
        del self._compiling[key]
        if not (ended.cancelled() or ended.exception()):
            self._cache[key] = ended.result()
            self._cache_bytes += _size(ended.result())
            while self._cache_bytes > _MAX_CACHE_BYTES:
                self._cache_bytes -= _size(self._cache.popitem(last=False)[1])


async def _wait_for(compilation: _Compilation, record: RequestRecord) -> Verdict:
    compilation.waiters, start = compilation.waiters + 1, time.monotonic()
    try:
        return await asyncio.shield(compilation.task)
    finally:
        compilation.waiters, seconds = compilation.waiters - 1, time.monotonic() - start
        queued = min(seconds, compilation.seconds["grammar_queue"])
        record.seconds |= {"grammar_queue": queued, "grammar": seconds - queued}


def _size(verdict: Verdict) -> int:
    return _ENTRY_BYTES + len(verdict if isinstance(verdict, str) else verdict[1])


def _compile(job: bytes, field: str, cache_salt: str, toolkit: Toolkit) -> str:
    structure, expected = pickle.loads(job)
    content = Structure.model_validate_json(structure).to_lark() if structure else ""
    write = partial(_write, content, expected, field, cache_salt, toolkit)
    if expected and expected.format and not all(tool.strict for tool in expected.callable_tools):
        with suppress(InvalidRequestError):
            return write(outlines=True)
    # The schemas of tools that are not strict are only hints, so they give way where they make a grammar too large.
    return write(outlines=False)


def _write(
    content: str, expected: Expectation | None, field: str, cache_salt: str, toolkit: Toolkit, outlines: bool
) -> str:
    sources, grammars = {"start": content}, toolkit.grammars
    if expected:
        markup = {id_ for id_ in toolkit.preparer.dialect.markup_ids if id_ < grammars.tokenizer.vocab_size}
        added = toolkit.preparer.tokenizer.added_tokens.items()
        by_id = {text: id_ for text, id_ in added if id_ in markup and grammars.tokenizer.is_special_token(id_)}
        start = AnswerGrammar(by_id, outlines).write(expected)
        sources = {"start": start, **({"content": content} if content else {})}
    check_size(sum(map(len, sources.values())), field)
    try:
        grammar = bundle(**sources, cache_salt=cache_salt)
        in_new_thread(partial(grammars.matcher, grammar), _MASK_STACK_BYTES).result()
    except InvalidRequestError as error:
        raise InvalidRequestError(field, error.problem) from None
    return grammar
