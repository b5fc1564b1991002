"""One check: some requests at once by one path, and the verdict on their answers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from ekiden.core.errors import EkidenError
from ekiden.router.fleet.links import DecodeLink
from ekiden.router.verify.courses import set_up
from ekiden.router.verify.paths import Path
from ekiden.router.verify.probes import Answer, Probe
from ekiden.router.verify.sender import MissedError, PathError, Sender

ATTEMPTS = 3
Outcome = Literal["same", "differs", "failed", "skipped"]
Results = list[Answer | EkidenError]
_Result = TypeVar("_Result")


class Check(NamedTuple):
    path: Path
    decode: DecodeLink  # The path's target, or the one to which that hands off.
    cached: bool
    probes: Sequence[Probe]

    async def run(self, sender: Sender, seconds: float) -> list[Results]:
        """Return each attempt's results. Only a miss is tried again, and the answers beside it still count."""
        attempts: list[Results] = []
        try:
            async with asyncio.timeout(seconds):
                while len(attempts) < ATTEMPTS:
                    attempts.append(results := await self._attempt(sender))
                    errors = [result for result in results if isinstance(result, EkidenError)]
                    if not errors or not all(isinstance(error, MissedError) for error in errors):
                        break
        except TimeoutError:
            attempts.append([PathError(f"no answer within {seconds:g} s")])
        return attempts

    async def _attempt(self, sender: Sender) -> Results:
        # All are set up first, so that they reach their workers together.
        sends = await _at_once(
            partial(set_up, sender, self.path, self.decode, self.cached, probe) for probe in self.probes
        )
        if errors := [send for send in sends if isinstance(send, EkidenError)]:
            return [*errors]
        return await _at_once(send for send in sends if not isinstance(send, EkidenError))


class Reference(NamedTuple):
    """The answers that all paths must give, and the path that gave them."""

    path: Path
    answers: Sequence[Answer]

    def judge(self, attempts: Sequence[Results]) -> tuple[Outcome, str]:
        for results in attempts:
            for result, expected in zip(results, self.answers, strict=False):
                if isinstance(result, Answer) and result != expected:
                    return "differs", f"{result.difference(expected)} as by {self.path}"
        if error := first_error(attempts[-1]):
            return "failed", str(error)
        return "same", f"at attempt {len(attempts)}, as {first_error(attempts[0])}" if attempts[1:] else ""


def first_error(results: Results) -> EkidenError | None:
    return next((result for result in results if isinstance(result, EkidenError)), None)


def describe(path: Path, outcome: Outcome, detail: str, cached: bool = False, requests: int = 1) -> dict[str, Any]:
    """A line of the report."""
    workers = [worker.id for worker in (path.source, path.target) if worker]
    conditions = {"cache": "cached" if cached else "cold", "requests": requests}
    return {"path": str(path), "workers": workers, **conditions, "outcome": outcome, "detail": detail}


async def _at_once(jobs: Iterable[Callable[[], Awaitable[_Result]]]) -> list[_Result | EkidenError]:
    async def settle(job: Callable[[], Awaitable[_Result]]) -> _Result | EkidenError:
        try:
            return await job()
        except EkidenError as error:
            return error

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(settle(job)) for job in jobs]
    return [task.result() for task in tasks]
