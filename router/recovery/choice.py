"""One choice of a request, across however many workers it takes.

Recovery is resubmission: the prompt and the tokens so far go to any worker, and the stream goes on as it would have.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from ekiden.cache.blocks import short_key
from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.errors import (
    EkidenError,
    FatalRequestError,
    GrammarFailedError,
    InvalidRequestError,
    NonFiniteError,
    UnavailableError,
)
from ekiden.core.sampling import Sampling, TokenLogprobs
from ekiden.core.tracing import about
from ekiden.protos import internal_pb2
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.links import DecodeLink, WorkerLink, read_logprobs
from ekiden.router.fleet.waiting import RETRY_SECONDS, Wait
from ekiden.router.inputs.images import PromptImages
from ekiden.router.metrics import Metrics, TtftParts
from ekiden.router.placement.policy import Demand
from ekiden.router.recovery.quarantine import DEATHS_BEFORE_TRIAL, Quarantine
from ekiden.scheduler.sequence import Sequence

log = logging.getLogger(__name__)

# After this many failed hand-offs in a row, decode computes a text prompt itself. With images, it is given up later.
HANDOFF_ATTEMPTS = 2
IMAGE_HANDOFF_ATTEMPTS = 5
# The same bits would kill a worker at the same token, so a trial is over once it is this far past that one.
TRIAL_TOKENS = 8
_NEWS_SECONDS = 0.01

Route = tuple[DecodeLink, WorkerLink | None]


@dataclass(frozen=True)
class Submission:
    """What all the choices of a prompt have in common."""

    prompt: list[int]
    images: PromptImages | None
    context: RequestContext
    fleet: Fleet
    quarantine: Quarantine
    metrics: Metrics


class Choice:
    def __init__(self, submission: Submission, sampling: Sampling, on_news: Callable[["Choice"], None]) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: Iterable[TokenLogprobs] = ()  # To be read once.
        self.cached_tokens = 0
        self.end: str | EkidenError | None = None
        self._submission, self._sampling, self._on_news = submission, sampling, on_news
        self._route: Route | None = None
        self._numerics: set[str] = set()  # Of the workers on its route.
        self._fills_context = len(submission.prompt) + sampling.max_tokens >= submission.fleet.max_model_len
        self._failure: EkidenError | None = None  # Also if it came after the end, which `force` may undo.
        self._id = 0
        self._failed_handoffs = 0  # In a row.
        self._deaths = 0
        self._trial: asyncio.Event | None = None  # Set when it is over.
        self._cleared_at = 0
        self._encode_seconds = time.monotonic() - submission.context.arrival
        self._last_token_at = 0.0
        self._retry: asyncio.Task[None] | None = None

    def start(self, siblings: list["Choice"]) -> None:
        """All go to one decode worker, and share one hand-off. Without a worker, each waits for itself."""
        if route := self._submission.fleet.placement.place(self._demand(1 + len(siblings)), time.monotonic()):
            self._submit(route)
            for other in siblings:
                other._submit(route, sibling=self._id)
        else:
            for choice in self, *siblings:
                choice._retry = asyncio.create_task(choice._recover(None, "", alone=False))

    def cancel(self) -> None:
        if self._retry:
            self._retry.cancel()
        if self._route:
            self._route[0].cancel(self._id)

    def force(self, position: int, tokens: list[int]) -> None:
        """Put these tokens in place of all from `position` on, and go on after them."""
        self.cancel()
        self._end_trial()
        self.tokens[position:] = tokens[: self._sampling.max_tokens - position]
        if self._failure:
            raise self._failure
        self._route, self.end = None, "length" if len(self.tokens) == self._sampling.max_tokens else None
        if not self.end:
            self._retry = asyncio.create_task(self._recover(None, "", alone=False))

    def fail(self, error: EkidenError) -> None:
        self._failure = error
        if not self.end:
            self.cancel()
            self._finish(error)

    def on_start(self, start: internal_pb2.Outputs.Start) -> None:
        assert self._route
        decode, provenance = self._route[0], self._submission.context.provenance
        if provenance.weights not in (None, decode.weights):  # Another choice has begun under other weights.
            decode.cancel(self._id)
            self.on_end("handed_over")
            return
        provenance.weights = decode.weights
        for numerics in self._numerics:
            provenance.record(numerics)
        if not self.tokens:
            self.cached_tokens, self.prompt_logprobs = start.cached_tokens, map(read_logprobs, start.prompt_logprobs)
            known = self._encode_seconds, start.prefill_seconds, start.transfer_seconds
            queue = max(0.0, time.monotonic() - self._submission.context.arrival - sum(known))
            self._submission.metrics.observe_ttft(parts := TtftParts(*known, queue))
            self._submission.context.span.note("first token", choice=self._sampling.choice, **parts._asdict())
        self._failed_handoffs = 0

    def on_token(self, token: int, logprobs: TokenLogprobs | None) -> None:
        now = time.monotonic()
        if self.tokens:
            self._submission.metrics.itl.observe(now - self._last_token_at)
        self._last_token_at = now
        self.tokens.append(token)
        if logprobs:
            self.logprobs.append(logprobs)
        if self._trial and len(self.tokens) >= self._cleared_at:
            self._end_trial()
            self._deaths = 0
        self._on_news(self)

    def on_end(self, reason: str) -> None:
        assert self._route
        (decode, prefill), self._route, alone = self._route, None, self._end_trial()
        if reason in ("stop", "length"):
            self._finish(reason)
        elif reason == "grammar_failed":
            self._finish(GrammarFailedError())
        elif reason == "non_finite":
            self._finish(NonFiniteError())
        elif reason == "grammar_unusable":
            self._finish(UnavailableError(f"{decode.id} cannot use grammars; its log says why"))
        else:
            self._submission.metrics.resubmissions.labels(reason).inc()
            self._submission.context.span.note("resubmitted", reason=reason, worker=decode.id, tokens=len(self.tokens))
            self._retry = asyncio.create_task(self._recover(prefill, reason, alone))

    async def _recover(self, prefill: WorkerLink | None, reason: str, alone: bool) -> None:
        own, died = self._submission, reason == "worker_lost"
        try:
            if reason == "handoff_failed":
                died = await self._count_failed_handoff(prefill)
            elif reason == "handed_over":
                await asyncio.sleep(_NEWS_SECONDS)
            if died and alone:
                raise FatalRequestError
            self._deaths += died
            if own.images:
                await own.images.refresh()
            find = partial(self._find_route, prefill if reason == "handoff_failed" else None, reason == "needs_prefill")
            if self._deaths < DEATHS_BEFORE_TRIAL:
                self._submit(await find())
                return
            async with own.quarantine.alone(find, own.context.span) as (route, ticket):
                self._trial, self._cleared_at = asyncio.Event(), len(self.tokens) + TRIAL_TOKENS
                self._submit(route, ticket=ticket)
                await self._trial.wait()
        except EkidenError as error:  # The request was valid, whatever another encoder says.
            self._finish(UnavailableError(str(error)) if isinstance(error, InvalidRequestError) else error)
        except Exception:  # Nothing awaits this task, and its client would wait for ever.
            log.exception("a sequence could not be submitted again", extra=about(own.context.span.trace))
            self._finish(UnavailableError("the router could not submit the request again"))

    async def _count_failed_handoff(self, prefill: WorkerLink | None) -> bool:
        """Returns whether the prefill worker has died, the news of which takes a moment."""
        await asyncio.sleep(RETRY_SECONDS * (1 + self._failed_handoffs))
        if prefill and prefill.died:
            return True
        self._failed_handoffs += 1
        if self._failed_handoffs >= IMAGE_HANDOFF_ATTEMPTS:
            raise UnavailableError(f"gave up after {IMAGE_HANDOFF_ATTEMPTS} failed hand-offs in a row")
        return False

    async def _find_route(self, avoid: WorkerLink | None, needs_prefill: bool) -> Route:
        own, suspect = self._submission, self._deaths >= DEATHS_BEFORE_TRIAL
        wait, demand = Wait(own.context.patience, lambda: own.fleet.workers), self._demand()
        while True:
            if own.images and not own.images.encoders_are_up:
                await own.images.refresh()
                demand = self._demand()
            room = own.fleet.max_model_len - len(own.prompt)
            if self._fills_context and len(self.tokens) < room < self._sampling.max_tokens:  # A new worker has less.
                self._sampling = self._sampling._replace(max_tokens=room)
                demand = self._demand()
            demand = demand._replace(
                avoid=avoid, keys=() if suspect else demand.keys, weights=own.context.provenance.weights
            )
            if route := own.fleet.placement.place(demand, time.monotonic(), needs_prefill):
                local = not own.images and (suspect or self._failed_handoffs >= HANDOFF_ATTEMPTS)
                return route[0], None if local else route[1]
            await wait.pause(self._describe_missing(needs_prefill))

    def _describe_missing(self, needs_prefill: bool) -> str:
        fleet, weights = self._submission.fleet, self._submission.context.provenance.weights
        if fleet.ready and weights and all(decode.weights != weights for decode in fleet.decodes.values()):
            return f"decode worker with the weights that began this answer ({weights})"
        return "prefill worker" if needs_prefill and fleet.ready else "decode worker"

    def _demand(self, choices: int = 1) -> Demand:
        own, tokens = self._submission, self._submission.prompt + self.tokens
        images = own.images.placed if own.images else ()
        keys = Sequence(tokens, 0, cache_salt=own.context.cache_salt, images=images).keys(
            (len(tokens) - 1) // PAGE_TOKENS, PAGE_TOKENS
        )
        longest = len(own.prompt) + self._sampling.max_tokens
        return Demand(list(map(short_key, keys)), len(tokens), longest, choices, {image.encoder for image in images})

    def _submit(self, route: Route, sibling: int = 0, ticket: str = "") -> None:
        own, (decode, prefill) = self._submission, route
        numerics = {decode.numerics, *(own.images.numerics if own.images else ())}
        if self.tokens and numerics != self._numerics:
            own.metrics.foreign_resumptions.inc()
        self._numerics, sampling = numerics, self._sampling._asdict()
        sampling["logit_bias"] = dict(self._sampling.logit_bias)
        if self.tokens:
            sampling["prompt_logprobs"] = None
        elif self._sampling.prompt_logprobs is not None:  # It needs the logits of every token.
            prefill, sibling = None, 0
        submit = internal_pb2.Submit(
            tokens=own.prompt + self.tokens,
            prompt_length=len(own.prompt),
            sampling=internal_pb2.Sampling(**sampling),
            cache_salt=own.context.cache_salt,
            age_seconds=time.monotonic() - own.context.arrival,
            priority=own.context.priority,
            prefill=prefill.id if prefill else "",
            sibling=sibling,
            images=[image.to_proto() for image in own.images.placed] if own.images else (),
            ticket=ticket,
            trace=own.context.span.trace,
            after_failures=self._failed_handoffs >= HANDOFF_ATTEMPTS,
        )
        self._route, self._id = (decode, prefill), decode.submit(submit, self)

    def _end_trial(self) -> bool:
        """Returns whether it was alone."""
        trial, self._trial = self._trial, None
        if trial:
            trial.set()
        return trial is not None

    def _finish(self, end: str | EkidenError) -> None:
        self.end = end
        self._on_news(self)
