"""What it costs to compute a prompt on decode, and to hand it off: seconds that it and other streams would wait."""

import math
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Pace:
    """A worker's measured step times, and its work."""

    step_seconds: float = 0.0
    token_seconds: float = 0.0  # That each token of a prompt adds to a step.
    sequences: int = 0
    prompt_tokens: int = 0  # Still to be computed.


class Cost(NamedTuple):
    seconds: float
    token_seconds: float  # More, for each uncached token.


def local_cost(decode: Pace, pull_seconds: float) -> Cost:
    """Each token delays its own request, and stalls every other stream: even on an idle worker, the next to come."""
    waiting = decode.prompt_tokens * decode.token_seconds
    return Cost(waiting + pull_seconds, decode.token_seconds * (1 + max(1, decode.sequences)))


def handoff_cost(decode: Pace, prefill: Pace, read_seconds: float, link_token_seconds: float) -> Cost:
    """The prompt takes a step of each worker more. Its blocks are read while the next ones are computed."""
    waiting = prefill.step_seconds + prefill.prompt_tokens * prefill.token_seconds + decode.step_seconds
    return Cost(waiting + read_seconds, max(prefill.token_seconds, link_token_seconds))


def local_limit(local: Cost, handoff: Cost, tokens: int) -> float:
    """Up to how many uncached tokens decode should compute a prompt that is expected to have `tokens`."""
    lead, loss_per_token = handoff.seconds - local.seconds, local.token_seconds - handoff.token_seconds
    if lead < loss_per_token * tokens:
        return 0
    return lead / loss_per_token if loss_per_token > 0 else math.inf
