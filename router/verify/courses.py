"""How a request is led along each kind of path, and how it is known to have gone there.

Each has a new cache salt. So a worker that finds a prefix has it from the one place where it was put.
"""

import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from ekiden.router.fleet.links import DecodeLink, EncoderLink
from ekiden.router.verify.paths import Path
from ekiden.router.verify.probes import Answer, Probe
from ekiden.router.verify.sender import MissedError, PathError, Sender, Sent

Send = Callable[[], Awaitable[Answer]]


async def set_up(sender: Sender, path: Path, decode: DecodeLink, cached: bool, probe: Probe) -> Send:
    """Fill the caches that the path needs, and return what sends the request. `decode` samples it."""
    course = {"local": _computed, "hand-off": _computed, "pull": _pulled, "image": _with_image}[path.kind]
    return await course(sender, path, decode, cached, probe, secrets.token_hex())


async def _computed(sender: Sender, path: Path, decode: DecodeLink, cached: bool, probe: Probe, salt: str) -> Send:
    worker = path.source or decode
    if cached:
        await sender.compute(probe.prefix, salt, worker)

    async def send() -> Answer:
        sent = await sender.generate(probe, salt, decode, path.source)
        if cached and not sent.cached_tokens:
            raise MissedError(f"{worker.id} did not find the prefix in its cache")
        return _check(sent, hands_off=bool(path.source), cold=not cached)

    return send


async def _pulled(sender: Sender, path: Path, decode: DecodeLink, cached: bool, probe: Probe, salt: str) -> Send:
    assert path.source
    not_pulled = partial(MissedError, f"{path.target.id} computed the prefix; its counts of pulls say why")
    await sender.compute(probe.prefix, salt, path.source)

    async def send_to_decode() -> Answer:
        if not (sent := await sender.generate(probe, salt, decode, holder=path.source)).cached_tokens:
            raise not_pulled()
        return _check(sent, hands_off=False, cold=False)

    async def send_to_prefill() -> Answer:
        # In two steps, as a hand-off does not tell whether it was prefill or decode that had the prefix.
        if not await sender.compute(probe, salt, path.target, path.source):
            raise not_pulled()
        if (sent := await sender.generate(probe, salt, decode, path.target)).cached_tokens <= len(probe.prefix.tokens):
            raise MissedError(f"{path.target.id} evicted the prompt before it was read")
        return _check(sent, hands_off=True, cold=False)

    return send_to_decode if path.target is decode else send_to_prefill


async def _with_image(sender: Sender, path: Path, decode: DecodeLink, cached: bool, probe: Probe, salt: str) -> Send:
    encoder, prefill = path.source, None if path.target is decode else path.target
    assert isinstance(encoder, EncoderLink)
    if cached:
        await sender.generate_with_image(probe, secrets.token_hex(), decode, prefill, encoder, salt)

    async def send() -> Answer:
        sent = await sender.generate_with_image(probe, secrets.token_hex(), decode, prefill, encoder, salt)
        if cached and sent.was_encoded:
            raise MissedError(f"{encoder.id} did not find the image in its cache")
        if not (cached or sent.was_encoded):
            raise PathError(f"{encoder.id} did not ask for an image that it has never seen")
        return _check(sent, hands_off=bool(prefill), cold=True)

    return send


def _check(sent: Sent, hands_off: bool, cold: bool) -> Answer:
    if hands_off and not sent.was_handed_off:
        raise PathError("decode computed the prompt itself")
    if cold and sent.cached_tokens:
        raise PathError(f"{sent.cached_tokens} tokens of a new prompt were found in a cache")
    return sent.answer
