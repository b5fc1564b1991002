"""One choice of a request, across however many workers it takes.

Recovery is resubmission: the prompt and the tokens so far go to any worker, and the stream goes on as it would have.
"""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.errors import EkidenError, UnavailableError
from ekiden.core.sampling import Sampling, TokenLogprobs
from ekiden.protos import internal_pb2
from ekiden.router.images import PromptImages
from ekiden.router.links import WorkerLink
from ekiden.router.metrics import Metrics, TtftParts
from ekiden.router.placement import RETRY_SECONDS, WORKER_WAIT_SECONDS, Placement, Route

MAX_FAILURES = 5


@dataclass(frozen=True)
class Submission:
    """What all the choices of a prompt have in common."""

    prompt: list[int]
    cache_salt: str
    arrival: float
    placement: Placement
    metrics: Metrics
    images: PromptImages | None = None

    def place(self, length: int, avoid: WorkerLink | None = None) -> Route | None:
        encoders = {image.encoder for image in self.images.placed} if self.images else set()
        return self.placement.place(length, avoid, encoders)


class Choice:
    def __init__(self, submission: Submission, sampling: Sampling, on_news: Callable[["Choice"], None]) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.cached_tokens = 0
        self.end: str | UnavailableError | None = None
        self.longest = len(submission.prompt) + sampling.max_tokens
        self._submission, self._sampling, self._on_news = submission, sampling, on_news
        self._route: Route | None = None
        self._fingerprint: Mapping[str, str] = {}
        self._id = 0
        self._loads: dict[WorkerLink, int] = {}
        self._failures = 0  # Since the last token.
        self._encode_seconds = time.monotonic() - submission.arrival
        self._last_token_at = 0.0
        self._retry: asyncio.Task[None] | None = None

    def submit(self, route: Route, sibling: "Choice | None" = None) -> None:
        own = self._submission
        if self.tokens and route.decode.status.fingerprint != self._fingerprint:
            own.metrics.foreign_resumptions.inc()
        self._fingerprint = route.decode.status.fingerprint
        submit = internal_pb2.Submit(
            tokens=own.prompt + self.tokens,
            prompt_length=len(own.prompt),
            sampling=internal_pb2.Sampling(**self._sampling._asdict()),
            cache_salt=own.cache_salt,
            age_seconds=time.monotonic() - own.arrival,
            prefill=route.prefill.status.id if route.prefill else "",
            sibling=sibling._id if sibling else 0,
            images=[image.to_proto() for image in own.images.placed] if own.images else (),
        )
        self._route, self._id = route, route.decode.submit(submit, self)
        blocks = 1 if sibling else len(submit.tokens) // PAGE_TOKENS + 1
        self._loads = dict.fromkeys(filter(None, route), blocks)
        for worker in self._loads:
            worker.load += blocks

    def cancel(self) -> None:
        if self._retry:
            self._retry.cancel()
        if self._route:
            self._route.decode.cancel(self._id)
            self._unload(*self._route)

    def fail(self, error: UnavailableError) -> None:
        if not self.end:
            self.cancel()
            self._finish(error)

    def on_start(self, start: internal_pb2.Outputs.Start) -> None:
        assert self._route
        if not self.tokens:
            self.cached_tokens = start.cached_tokens
            known = self._encode_seconds, start.prefill_seconds, start.transfer_seconds
            queue = max(0.0, time.monotonic() - self._submission.arrival - sum(known))
            self._submission.metrics.observe_ttft(TtftParts(*known, queue))
        self._failures = 0
        self._unload(self._route.prefill)

    def on_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        now = time.monotonic()
        if self.tokens:
            self._submission.metrics.token_gap.observe(now - self._last_token_at)
        self._last_token_at = now
        self.tokens.append(token)
        if logprobs:
            self.logprobs.append(logprobs)
        self._on_news(self)

    def on_end(self, reason: str) -> None:
        assert self._route
        route, self._route = self._route, None
        self._unload(*route)
        if reason in ("stop", "length"):
            self._finish(reason)
            return
        self._failures += (failed := reason not in ("preempted", "needs_prefill"))
        if self._failures >= MAX_FAILURES:
            self._finish(UnavailableError(f"gave up after {MAX_FAILURES} failures in a row, the last being {reason}"))
            return
        self._submission.metrics.resubmissions.labels(reason).inc()
        self._retry = asyncio.create_task(
            self._resubmit(route.prefill if failed else None, failed, reason == "needs_prefill")
        )

    async def _resubmit(self, avoid: WorkerLink | None, pause: bool, needs_prefill: bool) -> None:
        own, deadline = self._submission, time.monotonic() + WORKER_WAIT_SECONDS
        if pause:  # A moment lets the news of a dead worker arrive.
            await asyncio.sleep(RETRY_SECONDS * self._failures)
        refresh = True
        try:
            while True:
                if own.images and (refresh or not own.images.encoders_are_up):
                    await own.images.refresh()
                    refresh = False
                if (route := own.place(self.longest, avoid)) and (route.prefill or not needs_prefill):
                    self.submit(route)
                    return
                if time.monotonic() > deadline:
                    role = "prefill" if route else "decode"
                    raise UnavailableError(f"no {role} worker has been up for {WORKER_WAIT_SECONDS:.0f} s")
                await asyncio.sleep(RETRY_SECONDS)
        except EkidenError as error:
            self._finish(error if isinstance(error, UnavailableError) else UnavailableError(str(error)))

    def _finish(self, end: str | UnavailableError) -> None:
        self.end = end
        self._on_news(self)

    def _unload(self, *workers: WorkerLink | None) -> None:
        for worker in filter(None, workers):
            worker.load -= self._loads.pop(worker, 0)
