"""Which encoder gets each of a prompt's images."""

import asyncio
import hashlib
import time
from collections import Counter, OrderedDict
from collections.abc import Sequence

from ekiden.core.errors import UnavailableError
from ekiden.router.context import RequestContext
from ekiden.router.fleet.fleet import Fleet
from ekiden.router.fleet.links import EncoderLink
from ekiden.router.fleet.waiting import RETRY_SECONDS, Wait
from ekiden.router.provenance import Provenance

_REMEMBERED_IMAGES = 2**16


class Encoders:
    """Routes each image to the encoder that last had it, or else to the least loaded."""

    def __init__(self, fleet: Fleet, only: EncoderLink | None = None) -> None:
        self._fleet, self._only = fleet, only
        self._last_encoders: OrderedDict[bytes, str] = OrderedDict()

    def usable(self, provenance: Provenance) -> list[EncoderLink]:
        return [link for link in self._fleet.usable_encoders(provenance) if self._only in (None, link)]

    async def assign(
        self, keys: Sequence[bytes], context: RequestContext
    ) -> tuple[list[EncoderLink], Counter[EncoderLink]]:
        """Wait for usable encoders. Returns each image's, and how many images are new to each."""
        links = await self._find(context)
        by_id = {link.id: link for link in links}
        known = {key: by_id[last] for key in keys if (last := self._last_encoders.get(key)) in by_id}
        new, shares = [key for key in dict.fromkeys(keys) if key not in known], Counter[EncoderLink]()
        # Routers break ties alike, so while encoders are idle they choose the same one without talking.
        links.sort(key=lambda link: hashlib.sha256(keys[-1] + link.id.encode()).digest())
        for _ in new:
            shares[min(links, key=lambda link: link.load + shares[link])] += 1
        # Each gets neighbours, which a worker can pull together.
        for key, link in (known := known | dict(zip(new, shares.elements(), strict=True))).items():
            self._last_encoders[key] = link.id
            self._last_encoders.move_to_end(key)
        while len(self._last_encoders) > _REMEMBERED_IMAGES:
            self._last_encoders.popitem(last=False)
        return [known[key] for key in keys], shares

    async def _find(self, context: RequestContext) -> list[EncoderLink]:
        while not self._fleet.has_seen_an_encoder:
            if time.monotonic() > self._fleet.encoder_due:
                raise UnavailableError("no encoder is up")
            await asyncio.sleep(RETRY_SECONDS)
        wait = Wait(context.patience)
        while not (links := [link for link in self.usable(context.provenance) if link.takes()]):
            await wait.pause("encoder with fitting weights and settings" if self._fleet.encoders else "encoder worker")
        context.provenance.image_settings = links[0].image_settings
        return links
