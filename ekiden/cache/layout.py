"""The layout of the KV cache (per token) and of SSM state (per sequence).

Budget, allocation, zeroing and transfer all derive from it.
"""

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple

PAGE_TOKENS = 64
# So that the blocks, which follow the slots, are aligned for every kernel.
_SLOT_ALIGNMENT = 256


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Segment:
    """One tensor that a layer caches, such as its keys."""

    name: str
    width: int  # Values per token or sequence, without padding.


@dataclass(frozen=True)
class CacheGroup:
    """Layers that cache the same segments."""

    name: str
    layers: int
    segments: tuple[Segment, ...]
    item_bytes: int
    per_sequence: bool = False  # SSM state, which lies in slots, not in blocks.


class Extent(NamedTuple):
    """A range of bytes within a block or a slot."""

    offset: int
    size: int


@dataclass(frozen=True)
class CacheLayout:
    """Where each page lies in a block or a slot.

    Each holds a page of every segment of every layer, side by side, so a KV hand-off moves it as one piece.
    """

    groups: tuple[CacheGroup, ...]
    page_tokens: int = PAGE_TOKENS
    alignment: int = 1  # Each segment's width is padded to a multiple of this many values.
    packing: int = 1  # A page's rows are stored this many at a time.

    @property
    def block_bytes(self) -> int:
        return sum(self._group_bytes(group) for group in self.groups if not group.per_sequence)

    @property
    def slot_bytes(self) -> int:
        return round_up(sum(self._group_bytes(group) for group in self.groups if group.per_sequence), _SLOT_ALIGNMENT)

    @property
    def bytes_per_token(self) -> int:
        return -(-self.block_bytes // self.page_tokens)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def group_extent(self, group: CacheGroup) -> Extent:
        before = (
            other for other in self.groups[: self.groups.index(group)] if other.per_sequence == group.per_sequence
        )
        return Extent(sum(map(self._group_bytes, before)), self._group_bytes(group))

    def page_extent(self, group: CacheGroup, layer: int, segment: Segment) -> Extent:
        start, size = self.group_extent(group)
        before = sum(self._page_bytes(group, other) for other in group.segments[: group.segments.index(segment)])
        return Extent(start + layer * size // group.layers + before, self._page_bytes(group, segment))

    def describe(self) -> str:
        """The layout as JSON, for peers to compare. It gives logical widths, beside the rule that pads them."""
        return json.dumps(asdict(self), separators=(",", ":"))

    def _page_bytes(self, group: CacheGroup, segment: Segment) -> int:
        rows = 1 if group.per_sequence else round_up(self.page_tokens, self.packing)
        return rows * round_up(segment.width, self.alignment) * group.item_bytes

    def _group_bytes(self, group: CacheGroup) -> int:
        return group.layers * sum(self._page_bytes(group, segment) for segment in group.segments)
