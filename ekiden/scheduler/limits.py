"""The sizes within which the scheduler works."""

from dataclasses import dataclass
from typing import NamedTuple

from ekiden.cache.layout import CacheKind


class GroupLimits(NamedTuple):
    kind: CacheKind
    blocks: int  # A lender's recurrent state must have two for each of `max_requests`.
    window: int = 0
    host_blocks: int = 0
    shards: int = 1  # Under data-parallel attention, how many such pools the first group has.


class DraftLimits(NamedTuple):
    most: int = 0  # Drafts of one sequence in a step.
    samples: int = 0  # A step draws a token for each stream and each draft, and no more than this.
    always: bool = False  # Whether streams get `most`, even where that does not pay.
    shadowed: bool = False  # Whether drafts are proposed in every step, so that they can be scored for nothing.
    overlap: bool = False  # Whether the device can move a step back by the drafts that the one before has rejected.


@dataclass(frozen=True)
class SchedulerLimits:
    groups: tuple[GroupLimits, ...]  # In the order of the cache's layout.
    page_tokens: int
    max_requests: int
    max_step_tokens: int
    prefix_cache: bool = True
    max_receiving: int = 64
    drafts: DraftLimits = DraftLimits()  # noqa: RUF009
    whole_tokens: int = 0  # The longest image, if a step must compute all of one's tokens or none.
    tokens_beside_streams: int = 0  # If given, the most tokens of a step that streams pause for.
