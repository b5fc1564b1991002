"""One choice of a request, across however many workers it takes. `Choice._generate` is the router's retry loop.

Recovery is resubmission: the prompt and the tokens so far go to any worker, and the stream goes on as it would have.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from ekiden.core.errors import EkidenError, GrammarFailedError, NonFiniteError, UnavailableError
from ekiden.core.sampling import Sampling
from ekiden.core.tracing import about
from ekiden.protos import internal_pb2
from ekiden.router.fleet.links import DecodeLink, TokenStream, WorkerLink
from ekiden.router.fleet.waiting import RETRY_SECONDS, Wait
from ekiden.router.inputs.images import PromptImages
from ekiden.router.metrics import TtftParts
from ekiden.router.placement.policy import Demand
from ekiden.router.recovery.quarantine import DEATHS_BEFORE_QUARANTINE, Trial
from ekiden.router.recovery.reasons import RETRIED, EndReason
from ekiden.router.recovery.submission import Route, Submission

log = logging.getLogger(__name__)

# After this many failed KV hand-offs in a row, decode computes the prompt itself.
HANDOFF_ATTEMPTS = 2
MAX_FAILED_TRANSFERS = 5  # Past those, it is embeddings that cannot be pulled.
# The same bits would kill a worker at the same token, so a suspect is cleared once it is this far past that one.
TRIAL_TOKENS = 8
_NEWS_SECONDS = 0.01


class _Attempt(NamedTuple):
    route: Route
    stream: TokenStream
    numerics: frozenset[str]  # Of its decode worker and its images' encoders.


@dataclass
class _Setbacks:
    """What earlier attempts have taught."""

    images: PromptImages | None
    deaths: int = 0
    failed_handoffs: int = 0  # In a row.
    slow_link: bool = False
    avoid: WorkerLink | None = None  # The prefill worker of the last failed hand-off.

    @property
    def is_suspect(self) -> bool:
        return self.deaths + (self.images.deaths if self.images else 0) >= DEATHS_BEFORE_QUARANTINE

    def clear_suspicion(self) -> None:
        self.deaths = 0
        if self.images:
            self.images.deaths = 0

    @property
    def local_reason(self) -> str:
        """Why the next attempt gets no prefill worker, if it does not."""
        if self.slow_link:
            return "slow_link"
        return "alone" if self.is_suspect else "handoffs_failed" if self.failed_handoffs >= HANDOFF_ATTEMPTS else ""


class Choice:
    def __init__(
        self, submission: Submission, sampling: Sampling, max_unread: int, on_news: Callable[["Choice"], None]
    ) -> None:
        """Once `max_unread` of its tokens wait for the client, it leaves its worker until they are read."""
        self.tokens: list[int] = []
        self.prompt_logprobs: Sequence[bytes] = ()
        self.cached_tokens = 0
        self.end: EndReason | EkidenError | None = None
        self._submission, self._context, self._sampling = submission, submission.context, sampling
        self._on_news = on_news
        self._task: asyncio.Task[None] | None = None
        self._attempt: _Attempt | None = None
        self._numerics: frozenset[str] | None = None  # That have made its last tokens.
        self._num_read, self._max_unread = 0, max_unread
        self._unread_logprobs: list[bytes] = []
        self._caught_up: asyncio.Event | None = None
        self._last_token_at = 0.0

    async def start(self, siblings: list["Choice"]) -> None:
        """Send all to one decode worker, where they share one hand-off. Without a worker, each waits for itself."""
        demand, images = await self._demand(1 + len(siblings)), self._submission.images
        if images:
            await images.encode_from(self._submission.fleet.placement.held_tokens(demand.keys))
        can_start = not images or images.are_offered
        if can_start and (route := self._submission.fleet.placement.place(demand, time.monotonic())):
            first = self._submit(route)
            for sibling in siblings:
                sibling._submit(route, first.stream.id)
        for choice in self, *siblings:
            choice._task = asyncio.create_task(choice._run())

    def read_until(self, position: int) -> list[bytes]:
        """Note how far the client has got, and return any logprobs of the tokens since the last call."""
        count, self._num_read = position - self._num_read, position
        logprobs = self._unread_logprobs[:count]
        del self._unread_logprobs[:count]
        if self._caught_up and position == len(self.tokens):
            self._caught_up.set()
        return logprobs

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None  # Its traceback would close a cycle that keeps the prompt's files.
        self._withdraw()
        self._release_images()

    def force(self, position: int, tokens: list[int]) -> None:
        """Put these tokens in place of all from `position` on, and go on after them."""
        attempt = self._attempt
        self.cancel()
        self.tokens[position:] = tokens[: self._sampling.max_tokens - position]
        self.end = EndReason.LENGTH if len(self.tokens) == self._sampling.max_tokens else None
        if not self.end:
            if attempt:  # Its worker may be draining, and the last one with its weights.
                self._submit(attempt.route, replaces=True)
            self._task = asyncio.create_task(self._run())

    @property
    def _is_far_ahead(self) -> bool:
        return len(self.tokens) - self._num_read >= self._max_unread

    async def _run(self) -> None:
        try:
            end: EndReason | EkidenError = await self._generate()
        except EkidenError as error:
            end = error
        except Exception:  # Nothing awaits this task, and its client would wait for ever.
            log.exception("a sequence could not be submitted again", extra=about(self._context.span.trace))
            end = UnavailableError("the router could not submit the request again")
        self._withdraw()
        self._release_images()
        self.end = end
        self._on_news(self)

    async def _generate(self) -> EndReason:
        """Submit the sequence until a worker finishes it, or until retrying is of no use."""
        setbacks = _Setbacks(images := self._submission.images)
        while True:
            if self._is_far_ahead and not self._attempt:
                self._caught_up = asyncio.Event()
                await self._caught_up.wait()
                self._last_token_at = time.monotonic()
            with Trial(self._context.suspicion) as trial:
                if not (attempt := self._attempt):
                    if not (route := await self._find_route(setbacks)):
                        return EndReason.LENGTH
                    if setbacks.is_suspect and not await self._enter_quarantine(trial, route):
                        continue
                    attempt = self._submit(route)
                decode, prefill, *_ = attempt.route

                tokens_before = len(self.tokens)
                if setbacks.is_suspect and not await self._follow(attempt, until=tokens_before + TRIAL_TOKENS):
                    setbacks.clear_suspicion()
                    trial.close()
                reason = await self._follow(attempt)
                assert reason
                self._withdraw()
                if reason not in RETRIED:
                    return _check_final(reason, decode)

                self._submission.metrics.resubmissions.labels(reason).inc()
                self._context.record.note_resubmission(reason.value, worker=decode.id, tokens=len(self.tokens))
                if len(self.tokens) > tokens_before:
                    setbacks.failed_handoffs = 0
                setbacks.avoid = None
                died, setbacks.slow_link = reason is EndReason.WORKER_LOST, reason is EndReason.SLOW_LINK
                if reason is EndReason.HANDED_OVER:
                    await asyncio.sleep(_NEWS_SECONDS)
                elif reason is EndReason.HANDOFF_FAILED:
                    self._context.record.workers |= {prefill.id: None} if prefill else {}
                    # This also lets the news of a death arrive.
                    await asyncio.sleep(RETRY_SECONDS * (1 + setbacks.failed_handoffs))
                    died, setbacks.avoid = bool(prefill and prefill.died), prefill
                    has_left = (prefill and prefill.gone) or (images and not images.are_offered)
                    setbacks.failed_handoffs += not has_left
                if setbacks.failed_handoffs >= MAX_FAILED_TRANSFERS:
                    raise UnavailableError(f"gave up after {MAX_FAILED_TRANSFERS} failed transfers in a row")
                trial.judge()
                setbacks.deaths += died

    async def _find_route(self, setbacks: _Setbacks) -> Route | None:
        """Wait for workers that can take the sequence. None if those that are left have no room for another token."""
        fleet, images, prompt = self._submission.fleet, self._submission.images, self._submission.prompt
        await self._submission.throttle.turn()  # A worker's death sends all its sequences here at once.
        demand, wait = await self._supply_images(setbacks), Wait(self._context.patience)
        while True:
            if images and not images.are_offered:
                demand = await self._supply_images(setbacks)
            keys = () if setbacks.is_suspect else demand.keys  # So that a suspect does not seek out one worker.
            longest, weights = len(prompt) + self._sampling.max_tokens, self._context.provenance.weights
            demand = demand._replace(keys=keys, longest=longest, avoid=setbacks.avoid, weights=weights)
            if route := fleet.placement.place(demand, time.monotonic()):
                reason = setbacks.local_reason
                return route._replace(prefill=None, local_reason=reason) if reason else route
            if fleet.serves(weights) and fleet.max_model_len < longest:  # A smaller worker has replaced a larger.
                if (room := fleet.max_model_len - len(prompt)) > len(self.tokens):
                    self._sampling = self._sampling._replace(max_tokens=room)
                    continue
                if self.tokens:
                    return None
                raise UnavailableError(f"the workers that are left hold only {fleet.max_model_len} tokens")
            if fleet.ready and not fleet.serves(weights):
                await wait.pause(f"decode worker with the weights that began this answer ({weights})")
            else:
                await wait.pause("decode worker")

    async def _supply_images(self, setbacks: _Setbacks) -> Demand:
        """Offer any images to encoders, wait for the first that no KV cache holds, and describe the sequence."""
        if not (images := self._submission.images):
            return await self._demand()
        images.keep_for(self)
        while True:
            await images.offer()
            demand = await self._demand()
            if not setbacks.is_suspect:  # A suspect's are encoded only once its worker asks, in quarantine.
                await images.encode_from(self._submission.fleet.placement.held_tokens(demand.keys))
            if images.are_offered:
                return demand

    def _release_images(self) -> None:
        if self._submission.images:
            self._submission.images.release(self)

    async def _enter_quarantine(self, trial: Trial, route: Route) -> bool:
        """Returns whether the route is still good once it is the suspect's turn."""
        encoders = sorted(images.encoders, key=attrgetter("id")) if (images := self._submission.images) else ()
        links = filter(None, (route.decode, route.prefill, *encoders))
        if not await self._submission.quarantine.enter(trial, self._context, links):
            await asyncio.sleep(_NEWS_SECONDS)
            return False
        return self._context.provenance.weights in (None, route.decode.weights)

    async def _demand(self, choices: int = 1) -> Demand:
        demand = await self._submission.demand(self.tokens, self._sampling.max_tokens, choices)
        return demand._replace(weights=self._context.provenance.weights)

    def _submit(self, route: Route, sibling: int = 0, replaces: bool = False) -> _Attempt:
        images = self._submission.images
        if images:
            images.keep_for(self)
        message = partial(self._submission.message, self.tokens, self._sampling, route, sibling, replaces)
        numerics = frozenset(link.numerics for link in (route.decode, *(images.encoders if images else ())))
        self._attempt = _Attempt(route, route.decode.submit(message), numerics)
        self._context.provenance.begin_attempt(self, route.decode.weights)
        self._context.record.workers[route.decode.id] = None
        return self._attempt

    def _withdraw(self) -> None:
        if self._attempt:
            self._attempt.route.decode.cancel(self._attempt.stream)
            self._context.provenance.end_attempt(self)
            self._attempt = None

    async def _follow(self, attempt: _Attempt, until: float = math.inf) -> EndReason | None:
        """Take the attempt's tokens as they come. Returns why it ended, or None once the choice has `until` tokens."""
        stream = attempt.stream
        while True:
            if stream.start:
                self._note_start(attempt, stream.start)
                stream.start = None
            if stream.tokens:
                self._take_tokens(stream)
            if len(self.tokens) >= until:
                return None
            if stream.end:
                return stream.end
            if self._is_far_ahead:
                return EndReason.SLOW_CLIENT
            await stream.wait()

    def _note_start(self, attempt: _Attempt, start: internal_pb2.Outputs.Start) -> None:
        metrics, record = self._submission.metrics, self._context.record
        self._release_images()
        self._context.provenance.pin(attempt.route.decode.weights, attempt.numerics)
        if start.transfer_seconds and attempt.route.prefill:
            record.workers[attempt.route.prefill.id] = None
        if self._numerics is None:
            self.cached_tokens, self.prompt_logprobs = start.cached_tokens, start.prompt_logprobs
            record.note_first_token(start.prefill_queue_seconds, start.prefill_seconds, start.transfer_seconds)
            known = *record.seconds_at_router(), start.prefill_seconds, start.transfer_seconds
            queue = max(0.0, time.monotonic() - record.arrival - sum(known))
            metrics.observe_ttft(parts := TtftParts(*known, queue))
            record.span.note("first token", choice=self._sampling.choice, **parts._asdict())
        elif attempt.numerics != self._numerics:
            metrics.foreign_resumptions.inc()
        self._numerics = attempt.numerics

    def _take_tokens(self, stream: TokenStream) -> None:
        now = time.monotonic()
        for token in stream.tokens:
            if self.tokens:
                self._submission.metrics.itl.observe(now - self._last_token_at)
            self._last_token_at = now
            self.tokens.append(token)
        self._unread_logprobs += stream.logprobs
        stream.tokens.clear()
        stream.logprobs.clear()
        self._on_news(self)


def _check_final(reason: EndReason, decode: DecodeLink) -> EndReason:
    """Raise the error that a final reason stands for, if it stands for one."""
    match reason:
        case EndReason.GRAMMAR_FAILED:
            raise GrammarFailedError
        case EndReason.GRAMMAR_UNUSABLE:
            raise UnavailableError(f"{decode.id} cannot use grammars; its log says why")
        case EndReason.NON_FINITE:
            raise NonFiniteError
    return reason
