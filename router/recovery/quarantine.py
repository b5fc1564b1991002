"""Quarantine: finds a request that kills workers by bisecting the suspects, while other requests are served.

A request that was present at two deaths is a suspect. Suspects run in cohorts, and a worker runs one cohort at a time,
whichever router it comes from. If the worker lives, the cohort is cleared. If it dies, the cohort is halved. A suspect
that is left alone in its cohort when the worker dies is convicted.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import ExitStack, suppress

import grpc

from ekiden.core.errors import FatalRequestError
from ekiden.core.rpc import cancelled_by_grpc
from ekiden.core.tracing import about
from ekiden.kv_transfer import lease
from ekiden.protos.internal_pb2 import LeaseMessage
from ekiden.router.context import RequestContext, Suspicion
from ekiden.router.fleet.links import WorkerLink
from ekiden.router.metrics import Metrics

log = logging.getLogger(__name__)

DEATHS_BEFORE_QUARANTINE = 2
# A death counts as one strike if other requests ran beside the suspect, as one of them may have been the cause.
_STRIKES_TO_CONVICT = 2


class _Cohort:
    """Suspects that run together on one worker. They hold its quarantine slot by a lease."""

    def __init__(self, link: WorkerLink) -> None:
        self.link = link
        self.members: Counter[Suspicion] = Counter()  # With the count of each one's sequences.
        self.has_slot = asyncio.create_task(self._take_slot())
        self._call: grpc.aio.Call | None = None
        self._judged = False

    def judge(self) -> None:
        """The worker has died. Halve the cohort, or strike its only member."""
        if not self._judged:
            self._judged = True
            for index, suspect in enumerate(self.members):
                suspect.cohort = self.link.id, index % 2
            if len(self.members) == 1:
                suspect.strikes += 1 if self.link.load_at_death > self.members.total() else _STRIKES_TO_CONVICT

    def release(self) -> None:
        self.has_slot.cancel()
        if self._call:
            self._call.cancel()

    async def _take_slot(self) -> bool:
        try:
            opening = LeaseMessage.Open(lender=self.link.id)
            self._call = call = self.link.stub.Quarantine(lease.keep(opening, asyncio.Event()))
            return await call.read() is not grpc.aio.EOF
        except (grpc.aio.AioRpcError, grpc.aio.UsageError, asyncio.CancelledError):
            if not cancelled_by_grpc():
                raise
            return False


class Trial(ExitStack):
    """One attempt of a suspect. It is in its cohorts until it is closed."""

    def __init__(self, suspect: Suspicion) -> None:
        super().__init__()
        self.cohorts: list[_Cohort] = []
        self._suspect = suspect

    def judge(self) -> None:
        """Judge the cohorts whose workers have died. Raises `FatalRequestError` if that convicts the request."""
        for cohort in self.cohorts:
            if cohort.link.died:
                cohort.judge()
        if self._suspect.strikes >= _STRIKES_TO_CONVICT:
            raise FatalRequestError


class Quarantine:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._cohorts: dict[tuple[str, Hashable], _Cohort] = {}  # By worker, and by what their members have in common.

    async def enter(self, trial: Trial, context: RequestContext, links: Iterable[WorkerLink]) -> bool:
        """Wait until these workers run the suspect's cohort. False if one has gone meanwhile.

        Decode must come before prefill, and encoders last by their ids, so that no two cohorts wait for each other.
        """
        for link in links:
            key = link.id, context.suspicion.cohort
            cohort = self._cohorts[key] = self._cohorts.get(key) or _Cohort(link)
            cohort.members[context.suspicion] += 1
            trial.callback(self._leave, key, context.suspicion)
            trial.cohorts.append(cohort)
            if not await asyncio.shield(cohort.has_slot):
                trial.close()
                return False
            self._metrics.reserved.labels(link.id).set(1)
        workers = " and ".join(cohort.link.id for cohort in trial.cohorts)
        self._metrics.trials.inc()
        log.warning(
            "a request has seen workers die, and runs in quarantine on %s", workers, extra=about(context.span.trace)
        )
        context.span.note("alone", workers=workers)
        return True

    def _leave(self, key: tuple[str, Hashable], suspect: Suspicion) -> None:
        cohort = self._cohorts[key]
        cohort.members -= Counter([suspect])
        if not cohort.members:
            del self._cohorts[key]
            cohort.release()
            if all(worker != cohort.link.id for worker, _ in self._cohorts):
                with suppress(KeyError):  # If it never had the slot.
                    self._metrics.reserved.remove(cohort.link.id)
