"""The size of a step, chosen by its measured time.

Streams pause for a step of prompts, so it should be short. But a step of an MoE model reads every expert whatever its
size, and small steps would cost it much of its throughput.
"""

from collections.abc import Callable

_SMALLEST_TOKENS = 1024
# A step may double while it stays this short, or while each token's time falls to this share.
_SHORT_SECONDS, _WORTHWHILE_COST = 0.030, 0.9
_ROUNDS = 5


def choose_step_tokens(time_step: Callable[[int], float], cap: int) -> int:
    """Double a step's tokens, up to `cap`, for as long as that pays. `time_step` runs one, and returns its seconds."""
    tokens = min(_SMALLEST_TOKENS, cap)
    while tokens < cap:
        larger = min(2 * tokens, cap)
        # In turns, and the best of each, as other workers may be starting on the same GPU.
        rounds = [(time_step(tokens), time_step(larger)) for _ in range(_ROUNDS)]
        seconds, larger_seconds = map(min, zip(*rounds, strict=True))
        if larger_seconds > _SHORT_SECONDS and larger_seconds / larger > _WORTHWHILE_COST * seconds / tokens:
            break
        tokens = larger
    return tokens
