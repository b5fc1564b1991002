"""How the recurrent layers' kernels find a sequence's tokens in a step, and its state in a slot.

A slot holds each TP slice's state apart, as a rank with only that slice would, so that ranks of any size can read it.
"""

import triton
import triton.language as tl

# The SSM metadata has a row for each run, which is one sequence's tokens in a step: the first's index, their count, the
# live slot, the snapshot's slot, after how many of them to write the snapshot, or 0 for never, and after how many to
# write the live state: the rest are drafts. Runs are in their tokens' order, and padding has runs of no tokens.
RUN_FIELDS = 6
RUN = tl.constexpr(RUN_FIELDS)


@triton.jit
def load_run(metadata: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    run = metadata + index * RUN
    first, live_slot, snapshot = tl.load(run).to(tl.int64), tl.load(run + 2).to(tl.int64), tl.load(run + 3).to(tl.int64)
    return first, tl.load(run + 1), live_slot, snapshot, tl.load(run + 4), tl.load(run + 5)


@triton.jit
def column_in_row(
    own: tl.tensor,
    index: int,
    SLICES: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    SHIFT: tl.constexpr = 0,
) -> tl.tensor:
    """Where the columns `own + SHIFT` of slice `index` lie in a row of three parts, of which it has these widths."""
    own += SHIFT
    if SLICES > 1:
        second, third = (SLICES - 1) * FIRST + index * SECOND, (SLICES - 1) * (FIRST + SECOND) + index * THIRD
        own += tl.where(own < FIRST, index * FIRST, tl.where(own < FIRST + SECOND, second, third))
        if (FIRST | SECOND | THIRD | SHIFT) % 8 == 0:  # Without this hint, a thread would load its values one by one.
            own = tl.max_contiguous(tl.multiple_of(own, (1, 8)), (1, 8))
    return own
