"""What `ekiden verify` asks of a router, and how it proves that it may. Importing this loads no gateway."""

import hmac
from dataclasses import dataclass

ROUTE = "/v1/cluster/verify"
# A prompt's first half must fill a block, and leave enough for a hand-off.
MIN_PROMPT_TOKENS = 130
BOUNDS = {
    "seed": (0, 2**32),
    "prompt_tokens": (MIN_PROMPT_TOKENS, 2**17),
    "load": (1, 64),
    "max_links": (0, 2**16),
    "timeout": (1, 24 * 3600),
}


@dataclass(frozen=True)
class Order:
    workers: tuple[str, ...] = ()  # If empty, all of them.
    seed: int = 0
    prompt_tokens: int = 320
    load: int = 4
    max_links: int = 128
    timeout: int = 300  # Of one check, in seconds.


def sign(secret: str, challenge: str, order: str) -> str:
    """Return the proof for one order. It is of no use for another, nor for calling a worker."""
    return hmac.new(
        secret.encode(errors="surrogateescape"), f"verify {challenge} {order}".encode(), "sha256"
    ).hexdigest()


def key_socket(name: str) -> str:
    """The abstract socket at which a router that was given no secret tells its own user the key."""
    return f"\0ekiden-verify-{name}"
