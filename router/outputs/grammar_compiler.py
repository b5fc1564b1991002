"""Compiles each new grammar in a subprocess, as a hostile one can crash llguidance or keep it busy for minutes.

A pool from `multiprocessing` or pebble would leave its busy process, and warnings, behind a killed router.
"""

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
_MAX_CACHE_BYTES = 64 * 2**20
# A quarter of what the threads of a worker have at least, so that what passes here is safe there.
_STACK_BYTES = 2**19


class _Subprocess(NamedTuple):
    process: subprocess.Popen[bytes]
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def start(cls, model: str) -> Self:
        """Start it with Popen, as uvloop may fork, and a fork of a process that serves gRPC can crash or hang."""
        parent_end, child_end = socket.socketpair()
        with child_end:
            streams = await asyncio.open_unix_connection(sock=parent_end, limit=16 * MAX_GRAMMAR_BYTES)
            command, fd = [sys.executable, "-P", "-m", __name__, model], child_end.fileno()
            return cls(subprocess.Popen(command, stdin=fd, stdout=fd, start_new_session=True), *streams)  # noqa: ASYNC220

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None and not self.writer.is_closing()

    async def kill(self) -> None:
        self.process.kill()
        self.writer.close()
        await asyncio.to_thread(self.process.wait)


class GrammarCompiler:
    """Sends jobs to the subprocess one at a time, as lines of JSON, and keeps the replies in a cache."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._subprocess: _Subprocess | None = None
        self._lock, self._waiting = asyncio.Lock(), set[asyncio.Task[Any]]()
        self._cache: OrderedDict[bytes, bytes] = OrderedDict()
        self._cache_bytes = 0

    async def tokens_by_id(self, vocab_size: int, ids: list[int]) -> list[int]:
        """Return those of these tokens that a grammar can match only by id, and not as text."""
        return (await self._call({"vocab_size": vocab_size, "ids": ids}, "model"))["ids"]

    async def compile(self, vocab_size: int, sources: Mapping[str, str], field: str, cache_salt: str = "") -> str:
        """Return the grammar as workers take it. It has the salt, so no cache tells a tenant of another's grammars."""
        check_size(sum(map(len, sources.values())), field)
        return (await self._call({"vocab_size": vocab_size, "sources": sources, "salt": cache_salt}, field))["grammar"]

    async def close(self) -> None:
        for task in self._waiting:
            task.cancel()
        await self._stop_subprocess()

    async def _stop_subprocess(self) -> None:
        process, self._subprocess = self._subprocess, None
        if process:
            await process.kill()

    async def _call(self, job: Mapping[str, Any], field: str) -> Any:
        line = orjson.dumps(job, option=orjson.OPT_APPEND_NEWLINE)
        if not (reply := self._cache.get(key := hashlib.sha256(line).digest())):
            if len(self._waiting) >= MAX_WAITING:
                raise OverloadedError(f"{MAX_WAITING} grammars are already waiting to be compiled")
            self._waiting.add(task := asyncio.create_task(self._run_job(key, line)))
            task.add_done_callback(self._waiting.remove)
            reply = await asyncio.shield(task)  # Or a hang-up would leave its reply for the next job.
        if problem := (result := orjson.loads(reply)).get("problem"):
            raise InvalidRequestError(field, problem)
        if problem := result.get("unavailable"):
            raise (OverloadedError if self._subprocess else UnavailableError)(problem)
        return result

    async def _run_job(self, key: bytes, line: bytes) -> bytes:
        arrival = (loop := asyncio.get_running_loop()).time()
        async with self._lock:
            if key in self._cache:
                return self._cache[key]
            if loop.time() - arrival > WAIT_SECONDS:
                return orjson.dumps({"unavailable": f"the grammar has waited {WAIT_SECONDS} s to be compiled"})
            if not (self._subprocess and self._subprocess.is_alive):
                await self._stop_subprocess()
                self._subprocess = await _Subprocess.start(self._model)
            self._subprocess.writer.write(line)
            if not await self._read_line(_START_SECONDS):
                return orjson.dumps({"unavailable": "the process that compiles grammars did not start"})
            if not (reply := await self._read_line(COMPILE_SECONDS)):
                return orjson.dumps({"problem": f"is nested too deeply, or takes over {COMPILE_SECONDS} s to compile"})
            self._cache[key], self._cache_bytes = reply, self._cache_bytes + len(reply)
            while self._cache_bytes > _MAX_CACHE_BYTES:
                self._cache_bytes -= len(self._cache.popitem(last=False)[1])
            return reply

    async def _read_line(self, seconds: float) -> bytes:
        """Read a line from the subprocess. If none comes in time, kill it and return an empty one."""
        assert self._subprocess
        try:
            line = await asyncio.wait_for(self._subprocess.reader.readline(), seconds)
        except (TimeoutError, ConnectionError, ValueError):
            line = b""
        if not line:
            await self._stop_subprocess()
        return line


def _do_job(job: dict[str, Any], grammars: Grammars) -> dict[str, Any]:
    if "ids" in job:
        return {"ids": list(filter(grammars.tokenizer.is_special_token, job["ids"]))}
    grammars.matcher(grammar := bundle(**job["sources"], cache_salt=job["salt"]))
    return {"grammar": grammar}


def _serve(checkpoint: Checkpoint) -> None:
    """Run the subprocess's jobs. An empty line says that the tokenizer is loaded, and the next has the result."""
    by_size: dict[int, Grammars] = {}
    for line in sys.stdin.buffer:
        job = orjson.loads(line)
        grammars = by_size.setdefault(size := job["vocab_size"], Grammars(checkpoint, size, cache_size=0))
        try:
            try:
                _ = grammars.tokenizer
            finally:
                print(flush=True)
            signal.alarm(2 * COMPILE_SECONDS)  # It ends this process if no router is left to enforce the limit.
            result = _do_job(job, grammars)
        except InvalidRequestError as error:
            result = {"problem": error.problem}
        signal.alarm(0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the router is killed, this ends without a word.
    threading.stack_size(_STACK_BYTES)
    (serving := threading.Thread(target=_serve, args=[Checkpoint(sys.argv[1])])).start()
    serving.join()
