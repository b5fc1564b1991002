"""The size of a step, chosen by its measured time.

Streams pause for a step of prompts, so it should be short. But a step of an MoE model reads every expert whatever its
size, and small steps would cost it much of its throughput.
"""

from collections.abc import Callable

_SMALLEST_TOKENS = 1024
# A step may double while it stays this short, or while each token's time falls to this share.
_SHORT_SECONDS, _WORTHWHILE_COST = 0.030, 0.9
# Timing goes on until this many rounds in a row agree this well, as others may be using the GPU in bursts.
_STEADY_ROUNDS, _STEADY_SPREAD, _MOST_ROUNDS = 5, 1.05, 60


def choose_step_tokens(time_step: Callable[[int], float], cap: int) -> int:
    """Double a step's tokens, up to `cap`, for as long as that pays. `time_step` runs one, and returns its seconds."""
    tokens = min(_SMALLEST_TOKENS, cap)
    while tokens < cap:
        larger = min(2 * tokens, cap)
        seconds, larger_seconds = _time_in_turns(time_step, (tokens, larger))
        if larger_seconds > _SHORT_SECONDS and larger_seconds / larger > _WORTHWHILE_COST * seconds / tokens:
            break
        tokens = larger
    return tokens


def _time_in_turns(time_step: Callable[[int], float], sizes: tuple[int, int]) -> list[float]:
    """Return the best time of each size."""
    times: list[list[float]] = [[] for _ in sizes]
    for done in range(1, _MOST_ROUNDS + 1):
        for own, tokens in zip(times, sizes, strict=True):
            own.append(time_step(tokens))
        latest = (own[-_STEADY_ROUNDS:] for own in times)
        if done >= _STEADY_ROUNDS and all(max(own) < _STEADY_SPREAD * min(own) for own in latest):
            break
    return [min(own) for own in times]
