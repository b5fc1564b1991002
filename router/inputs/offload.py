"""Where a request is prepared: a small one in a thread, and a large one in a process."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import date
from functools import partial
from importlib import import_module
from typing import NamedTuple, Self, TypeVar, cast

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import InvalidRequestError, StartupError, UnavailableError
from ekiden.core.grammars import COMPILE_STACK_BYTES, Grammars
from ekiden.router.fork_server import ForkServer, JobKilledError, Slots
from ekiden.router.inputs.preparer import Preparer
from ekiden.router.record import RequestRecord

# Up to this size, no single call into C holds the GIL for more than a few milliseconds.
SMALL_BODY_BYTES = 2**18
_SMALL_BODY_BRACKETS = 2048  # Each message takes some 50 µs of Python.
PREPARE_SECONDS = 60
_THREADS = 4
_PROCESSES = 4
_JOB_MODULES = "ekiden.router.gateways.http.app", "ekiden.router.gateways.grpc.requests"  # Or each fork imports them.
_Result = TypeVar("_Result")


class Toolkit(NamedTuple):
    """What the router's fork server loads for its jobs."""

    preparer: Preparer
    grammars: Grammars

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, names: tuple[str, ...], chat_date: date | None, vocab_size: int, digest: str
    ) -> Self:
        for module in _JOB_MODULES:
            import_module(module)
        preparer = Preparer(checkpoint, names, chat_date)
        if preparer.digest() != digest:
            raise StartupError("the model's tokenizer, template or defaults have changed on disk. Restart the router")
        # With a part of the workers' stack, what passes here is safe there.
        (grammars := Grammars(checkpoint, vocab_size, COMPILE_STACK_BYTES // 4)).prepare()
        return cls(preparer, grammars)


class HeldBody:
    """The only reference to a body. Pickling moves the body out, so the router frees it once a process has it."""

    def __init__(self, raw: bytes) -> None:
        self.raw = raw

    def __reduce__(self) -> tuple[type[Self], tuple[bytes]]:
        raw, self.raw = self.raw, b""
        return type(self), (raw,)

    def close(self) -> None:
        self.raw = b""


class Offload:
    def __init__(self, preparer: Preparer, forks: ForkServer[Toolkit]) -> None:
        self._preparer, self._forks = preparer, forks
        self._threads = ThreadPoolExecutor(_THREADS, "ekiden-prepare")
        self._small, self._large = Slots(_THREADS, "requests"), Slots(_PROCESSES, "large requests")

    async def run(
        self, work: Callable[[Preparer, bytes], _Result], body: HeldBody, counted: ExitStack, record: RequestRecord
    ) -> _Result:
        """Run `work` on a body. A process takes over what `counted` holds, as it goes on if the client leaves."""
        if len(body.raw) <= SMALL_BODY_BYTES and count_brackets(body.raw) <= _SMALL_BODY_BRACKETS:
            loop = asyncio.get_running_loop()
            in_thread = partial(loop.run_in_executor, self._threads, work, self._preparer, body.raw)
            return await self._small.run(in_thread, record.seconds, "prepare")

        def start() -> asyncio.Future[_Result]:
            running = self._forks.start(partial(_with_preparer, work, body), PREPARE_SECONDS, reuse=True)
            taken_over = counted.pop_all()
            running.add_done_callback(lambda _: taken_over.close())
            return running

        try:
            return await self._large.run(start, record.seconds, "prepare")
        except JobKilledError as error:
            if error.is_out_of_time:
                raise InvalidRequestError("body", f"takes over {PREPARE_SECONDS} s to render and tokenize") from None
            raise UnavailableError(f"the request could not be prepared: {error}") from None


def count_brackets(raw: bytes | bytearray) -> int:
    return raw.count(b"{") + raw.count(b"[")


def _with_preparer(work: Callable[[Preparer, bytes], _Result], body: HeldBody, toolkit: Toolkit) -> _Result:
    if not isinstance(body.raw, bytearray):
        body.raw = cast(bytes, bytearray(body.raw))  # So that its parser can free it.
    return work(toolkit.preparer, body.raw)
