"""Tries each new grammar in a process of its own, as a hostile one can crash llguidance or keep it busy for minutes."""

import asyncio
import hashlib
import json
import resource
import signal
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import orjson

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.constraints import MAX_GRAMMAR_BYTES, bundle, check_size
from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.grammars import Grammars

COMPILE_SECONDS = 2
MAX_WAITING = 256
WAIT_SECONDS = 30
_START_SECONDS = 120
_KEPT_BYTES = 64 * 2**20
# A quarter of what the threads of a worker have at least, so that what passes here is safe there.
_STACK_BYTES = 2**19


class _Compiler(NamedTuple):
    process: subprocess.Popen[bytes]
    answers: asyncio.StreamReader
    questions: asyncio.StreamWriter

    @classmethod
    async def start(cls, model: str) -> Self:
        """Not by the event loop: uvloop may fork, and a fork of a process that serves gRPC can crash or hang."""
        ours, theirs = socket.socketpair()
        with theirs:
            streams = await asyncio.open_unix_connection(sock=ours, limit=16 * MAX_GRAMMAR_BYTES)
            command, end = [sys.executable, "-P", "-m", __name__, model], theirs.fileno()
            return cls(subprocess.Popen(command, stdin=end, stdout=end, start_new_session=True), *streams)  # noqa: ASYNC220

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None and not self.questions.is_closing()

    async def end(self) -> None:
        self.process.kill()
        self.questions.close()
        await asyncio.to_thread(self.process.wait)


class GrammarCompiler:
    def __init__(self, model: str) -> None:
        self._model = model
        self._compiler: _Compiler | None = None
        self._turn, self._waiting = asyncio.Lock(), set[asyncio.Task[Any]]()
        self._verdicts: OrderedDict[bytes, bytes] = OrderedDict()
        self._kept_bytes = 0

    async def tokens_by_id(self, vocab_size: int, ids: list[int]) -> list[int]:
        """Those of these tokens that a grammar cannot give as text."""
        return (await self._ask({"vocab_size": vocab_size, "ids": ids}, "model"))["ids"]

    async def compile(self, vocab_size: int, sources: Mapping[str, str], field: str, cache_salt: str = "") -> str:
        """The grammar as workers take it. It names the salt, so no cache tells one tenant of another's grammars."""
        check_size(sum(map(len, sources.values())), field)
        return (await self._ask({"vocab_size": vocab_size, "sources": sources, "salt": cache_salt}, field))["grammar"]

    async def close(self) -> None:
        for task in self._waiting:
            task.cancel()
        await self._dismiss()

    async def _dismiss(self) -> None:
        compiler, self._compiler = self._compiler, None
        if compiler:
            await compiler.end()

    async def _ask(self, question: Mapping[str, Any], field: str) -> Any:
        line = orjson.dumps(question, option=orjson.OPT_APPEND_NEWLINE)
        if not (verdict := self._verdicts.get(key := hashlib.sha256(line).digest())):
            if len(self._waiting) >= MAX_WAITING:
                raise OverloadedError(f"{MAX_WAITING} grammars are already waiting to be compiled")
            self._waiting.add(task := asyncio.create_task(self._judge(key, line)))
            task.add_done_callback(self._waiting.remove)
            verdict = await asyncio.shield(task)  # Or a hang-up would leave its verdict for the next question.
        if problem := (answer := orjson.loads(verdict)).get("problem"):
            raise InvalidRequestError(field, problem)
        if problem := answer.get("trouble"):
            raise (OverloadedError if self._compiler else UnavailableError)(problem)
        return answer

    async def _judge(self, key: bytes, line: bytes) -> bytes:
        arrival = (clock := asyncio.get_running_loop()).time()
        async with self._turn:
            if key in self._verdicts:
                return self._verdicts[key]
            if clock.time() - arrival > WAIT_SECONDS:
                return orjson.dumps({"trouble": f"the grammar has waited {WAIT_SECONDS} s to be compiled"})
            if not (self._compiler and self._compiler.is_alive):
                await self._dismiss()
                self._compiler = await _Compiler.start(self._model)
            self._compiler.questions.write(line)
            if not await self._hear(_START_SECONDS):
                return orjson.dumps({"trouble": "the process that compiles grammars did not start"})
            if not (verdict := await self._hear(COMPILE_SECONDS)):
                return orjson.dumps({"problem": f"is nested too deeply, or takes over {COMPILE_SECONDS} s to compile"})
            self._verdicts[key], self._kept_bytes = verdict, self._kept_bytes + len(verdict)
            while self._kept_bytes > _KEPT_BYTES:
                self._kept_bytes -= len(self._verdicts.popitem(last=False)[1])
            return verdict

    async def _hear(self, seconds: float) -> bytes:
        assert self._compiler
        try:
            line = await asyncio.wait_for(self._compiler.answers.readline(), seconds)
        except (TimeoutError, ConnectionError, ValueError):
            line = b""
        if not line:
            await self._dismiss()
        return line


def _answer(question: dict[str, Any], grammars: Grammars) -> dict[str, Any]:
    if "ids" in question:
        return {"ids": list(filter(grammars.tokenizer.is_special_token, question["ids"]))}
    grammars.matcher(grammar := bundle(**question["sources"], cache_salt=question["salt"]))
    return {"grammar": grammar}


def _serve(checkpoint: Checkpoint) -> None:
    """An empty line says that the work on a question begins, and the next has the answer."""
    by_size: dict[int, Grammars] = {}
    for line in sys.stdin.buffer:
        question = orjson.loads(line)
        grammars = by_size.setdefault(size := question["vocab_size"], Grammars(checkpoint, size, cache_size=0))
        try:
            try:
                _ = grammars.tokenizer
            finally:
                print(flush=True)
            answer = _answer(question, grammars)
        except InvalidRequestError as error:
            answer = {"problem": error.problem}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the router is killed, this ends without a word.
    threading.stack_size(_STACK_BYTES)
    (serving := threading.Thread(target=_serve, args=[Checkpoint(sys.argv[1])])).start()
    serving.join()
