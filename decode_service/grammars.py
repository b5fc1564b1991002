"""Keeps a sequence's grammar from delaying other streams: it is compiled, and slow masks are made, beside the steps."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable

from ekiden.engine.matchers import Matchers
from ekiden.scheduler.sequence import Sequence, State
from ekiden.worker.engine_loop import EngineLoop

# A step does not know which of its masks was slow. Each suspect makes this many ahead, and a slow one all its others.
_TRIAL_MASKS = 16


async def follow_grammar(sequence: Sequence, matchers: Matchers, loop: EngineLoop, counts: Counter[str]) -> None:
    """Wait for the sequence to end. While its masks are made ahead, steps go on without it."""

    async def goes_on_after(condition: Callable[[], bool]) -> bool:
        await loop.until(sequence, lambda: sequence.state is State.ENDED or condition())
        return sequence.state is not State.ENDED

    while await goes_on_after(lambda: sequence.matcher_id in matchers.suspects):
        masks_left: float = _TRIAL_MASKS
        if sequence.masked_length == math.inf:
            loop.hold_back(sequence, 0)
        while masks_left and await goes_on_after(lambda: _awaits_mask(sequence)):
            masks_left = math.inf if await asyncio.wrap_future(matchers.mask_ahead(sequence)) else masks_left - 1
            counts["masks_made_ahead"] += 1
            loop.hold_back(sequence, sequence.length if masks_left else math.inf)
        matchers.suspects.discard(sequence.matcher_id)


def _awaits_mask(sequence: Sequence) -> bool:
    return sequence.length > sequence.masked_length and not sequence.num_output_placeholders
