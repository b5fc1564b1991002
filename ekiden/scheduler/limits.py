"""The sizes within which the scheduler works."""

from dataclasses import dataclass
from typing import NamedTuple

from ekiden.cache.layout import CacheKind


class GroupLimits(NamedTuple):
    kind: CacheKind
    blocks: int  # Recurrent state must have enough for `max_requests`.
    window: int = 0
    host_blocks: int = 0


@dataclass(frozen=True)
class SchedulerLimits:
    groups: tuple[GroupLimits, ...]  # In the order of the cache's layout.
    page_tokens: int
    max_requests: int
    max_step_tokens: int
    prefix_cache: bool = True
    max_receiving: int = 64
