"""What all the choices of a prompt have in common, and the message that submits one of them to a worker."""

import time
from array import array
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ekiden.cache.blocks import short_key
from ekiden.cache.layout import PAGE_TOKENS
from ekiden.core.sampling import Sampling
from ekiden.protos import internal_pb2
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.links import DecodeLink, WorkerLink
from ekiden.router.inputs.images import PromptImages
from ekiden.router.metrics import Metrics
from ekiden.router.placement import policy
from ekiden.router.placement.policy import Demand
from ekiden.router.recovery.quarantine import Quarantine
from ekiden.router.throttle import SLICE_SECONDS, Throttle
from ekiden.scheduler.sequence import extend_keys

_BLOCKS_AT_ONCE = 32
Route: TypeAlias = policy.Route[DecodeLink, WorkerLink]


@dataclass(frozen=True)
class Submission:
    prompt: "array[int]"
    images: PromptImages | None
    context: RequestContext
    fleet: Fleet
    quarantine: Quarantine
    metrics: Metrics
    throttle: Throttle
    # Of the prompt's blocks, which are hashed only once.
    _keys: list[bytes] = field(default_factory=list)
    _short_keys: list[int] = field(default_factory=list)

    async def demand(self, generated: list[int], max_tokens: int, choices: int = 1) -> Demand:
        """Describe a sequence for placement. The first call must be for the prompt alone."""
        tokens, placed = self.prompt + array("I", generated), self.images.placed if self.images else ()
        keys, short_keys = (list(self._keys), list(self._short_keys)) if generated else (self._keys, self._short_keys)
        due = time.monotonic() + SLICE_SECONDS
        while len(keys) < (blocks := (len(tokens) - 1) // PAGE_TOKENS):
            end = min(blocks, len(keys) + _BLOCKS_AT_ONCE)
            extend_keys(keys, end, tokens, PAGE_TOKENS, self.context.cache_salt, placed)
            short_keys += map(short_key, keys[len(short_keys) :])
            if end < blocks and time.monotonic() > due:  # A block of small images takes far longer than one of text.
                await self.throttle.turn()
                due = time.monotonic() + SLICE_SECONDS
        return Demand(
            short_keys,
            len(tokens),
            len(self.prompt) + max_tokens,
            choices,
            self.images.encoders if self.images else (),
        )

    def message(
        self, generated: list[int], sampling: Sampling, route: Route, sibling: int, replaces: bool
    ) -> internal_pb2.Submit:
        fields: dict[str, Any] = sampling._asdict() | {"logit_bias": dict(sampling.logit_bias)}
        if bans := sampling.bans:
            fields["bans"] = {"bitmask": bans.bitmask, "bad_words": [{"tokens": word} for word in bans.bad_words]}
        if generated:
            fields["prompt_logprobs"] = None
        elif sampling.prompt_logprobs is not None:  # A fork would lack the scores.
            sibling = 0
        context, prefill, holder = self.context, route.prefill, route.holder
        submit = internal_pb2.Submit(
            tokens=b"".join((self.prompt, array("I", generated))),
            prompt_length=len(self.prompt),
            sampling=internal_pb2.Sampling(**fields),
            cache_salt=context.cache_salt,
            age_seconds=time.monotonic() - context.arrival,
            priority=context.priority,
            prefill=prefill.id if prefill else "",
            prefill_address=prefill.status.address if prefill else "",
            local_tokens=route.local_tokens,
            must_hand_off=self.fleet.placement.always_hand_off,
            local_reason=route.local_reason,
            sibling=sibling,
            replaces=replaces,
            trace=context.span.trace,
            holder=internal_pb2.Holder(id=holder.id, address=holder.status.address, tokens=route.held_tokens)
            if holder
            else None,
        )
        submit.MergeFromString(self.images.submit_part if self.images else b"")
        return submit
