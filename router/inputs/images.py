"""A prompt's images. They are offered to encoders whenever one of its choices has yet to start on a worker.

Their tokens follow from their headers, so one whose KV cache a worker holds is never uploaded, decoded or encoded.
"""

import asyncio
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ekiden.core.errors import InvalidRequestError, OverloadedError, UnavailableError
from ekiden.core.images import Layout, PromptImage, expand_images
from ekiden.core.tokenizer import Tokenizer
from ekiden.protos.internal_pb2 import Submit
from ekiden.router.context import RequestContext
from ekiden.router.fleet.links import EncoderLink
from ekiden.router.fleet.waiting import RETRY_SECONDS, Wait
from ekiden.router.inputs.encoders import Encoders
from ekiden.router.inputs.supply import ImageFile, SupplyCall
from ekiden.router.metrics import Metrics
from ekiden.router.recovery.reasons import EndReason

ENCODE_SECONDS = 600
_MAX_BROKEN_CALLS, _NEWS_POLLS = 5, 10


class _Offer(NamedTuple):
    call: SupplyCall
    index_in_call: int


class PromptImages:
    def __init__(
        self, files: Sequence[ImageFile], encoders: Encoders, context: RequestContext, metrics: Metrics
    ) -> None:
        self.placed: tuple[PromptImage, ...] = ()
        self.submit_part = b""  # A `Submit` with only those, as writing thousands for each choice would take long.
        self.encoders: set[EncoderLink] = set()  # Those that they were last offered to.
        self.deaths = 0  # Of encoders that had one of the files in hand.
        self._files, self._encoders, self._context, self._metrics = files, encoders, context, metrics
        self._calls: list[SupplyCall] = []
        self._offers: list[_Offer] = []
        self._users: set[object] = set()
        self._offering = asyncio.Lock()
        self._broken_calls = 0

    @property
    def are_offered(self) -> bool:
        is_open = bool(self._calls) and not any(call.has_ended for call in self._calls)
        return is_open and self.encoders <= set(self._encoders.usable(self._context.provenance))

    async def place(self, prompt: "array[int]", tokenizer: Tokenizer) -> "array[int]":
        """Return the prompt with each placeholder token expanded to its image's tokens."""
        await self.offer()
        layouts = (call.layouts[index] for call, index in self._offers)
        shapes = map(Layout.from_proto, layouts)
        expanded, placed = await asyncio.to_thread(expand_images, prompt, shapes, tokenizer)
        if placed[-1].end == len(expanded):  # Its placeholder does not tell: Gemma 4's expands to a closing token too.
            raise InvalidRequestError("messages", "the prompt must not end with an image")
        await self._locate(placed)
        return expanded

    async def offer(self) -> None:
        """Make sure that every image is offered to an encoder."""
        async with self._offering:
            wait = Wait(self._context.patience)
            while not self.are_offered:
                for call in self._calls:
                    if call.refusal and not self.placed:
                        raise call.refusal
                    if call.refusal:  # The request is under way, so it waits for room.
                        await wait.pause("encoder with room")
                    elif call.has_ended:
                        await self._note_break(call)
                await self._open()

    async def encode_from(self, position: int) -> None:
        """Have the images past this position encoded, and wait for the first. The others follow beside the prefill."""
        wanted = [offer for offer, image in zip(self._offers, self.placed, strict=True) if image.end > position]
        for call, index in dict(reversed(wanted)).items():
            call.want(index)
        if not wanted:
            return
        started, record = time.monotonic(), self._context.record
        try:
            async with asyncio.timeout(ENCODE_SECONDS):
                queued = await wanted[0].call.await_ready(wanted[0].index_in_call)
        except TimeoutError:
            raise UnavailableError(f"an image was not encoded within {ENCODE_SECONDS} s") from None
        record.note_encoding(time.monotonic() - started, queued)

    def keep_for(self, user: object) -> None:
        self._users.add(user)

    def release(self, user: object) -> None:
        """Note that a choice needs no embedding now. With the last, the encoders let go of them."""
        if user in self._users:
            self._users.remove(user)
            if not self._users:
                self.close()

    def close(self) -> None:
        while self._calls:
            self._calls.pop().close()

    async def _open(self) -> None:
        self.close()
        links, num_new = await self._encoders.assign([file.key for file in self._files], self._context)
        shares: dict[EncoderLink, list[ImageFile]] = {link: [] for link in links}
        indexes = []
        for file, link in zip(self._files, links, strict=True):
            indexes.append(len(shares[link]))
            shares[link].append(file)
        calls = {link: SupplyCall(link, files, num_new[link], self._context) for link, files in shares.items()}
        self._calls, self.encoders = list(calls.values()), set(calls)
        self._offers = list(map(_Offer, map(calls.__getitem__, links), indexes))
        try:
            for call in self._calls:
                await call.await_layouts()
            if self.placed and all(call.layouts for call in calls.values()):
                await self._locate(self.placed)
        except asyncio.CancelledError:
            self.close()
            raise

    async def _locate(self, placed: Sequence[PromptImage]) -> None:
        self.placed, self.submit_part = await asyncio.to_thread(_at_encoders, placed, self._offers)

    async def _note_break(self, call: SupplyCall) -> None:
        """A broken call does not prove a death. Only the encoder's Watch stream does, a moment later."""
        link = call.link
        for _ in range(_NEWS_POLLS):
            if link.gone or link.status.draining:
                break
            await asyncio.sleep(RETRY_SECONDS)
        else:
            self._broken_calls += 1
        reason = EndReason.ENCODER_LOST if link.died else EndReason.HANDED_OVER
        self._metrics.resubmissions.labels(reason).inc()
        self._context.record.note_resubmission(reason.value, worker=link.id)
        self.deaths += link.died and call.was_at_work
        if self._broken_calls >= _MAX_BROKEN_CALLS:
            raise OverloadedError(f"{link.id} is up, and has dropped {self._broken_calls} calls for one prompt")


def _at_encoders(placed: Sequence[PromptImage], offers: Sequence[_Offer]) -> tuple[tuple[PromptImage, ...], bytes]:
    """Encoders with other numerics give other digests, and the same settings give the same places."""
    images = tuple(
        image._replace(digest=call.layouts[at].digest, encoder=call.link.id, encoder_address=call.link.status.address)
        for image, (call, at) in zip(placed, offers, strict=False)
    )
    return images, Submit(images=map(PromptImage.to_proto, images)).SerializeToString()
