"""The layout of the cache: its groups, and where each page lies in a block of a group.

Budget, allocation, zeroing and transfer all derive from it.
"""

import json
from dataclasses import asdict, dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

PAGE_TOKENS = 64
# So that whatever follows a slot is aligned for every kernel.
_SLOT_ALIGNMENT = 256


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def window_span(window: int, page_tokens: int) -> int:
    """How many blocks the tokens of one block attend to under a sliding window, their own included."""
    return -(-(window - 1) // page_tokens) + 1


class CacheKind(StrEnum):
    FULL = auto()  # Full attention keeps a block for every page of tokens.
    WINDOW = auto()  # Sliding-window attention keeps only the last of those.
    STATE = auto()  # Recurrent (SSM) state has one size at any length. Its blocks are called slots.


@dataclass(frozen=True)
class Segment:
    """One tensor that a layer caches, such as its keys."""

    name: str
    width: int  # Values of one head, for a token or a sequence, without padding.


@dataclass(frozen=True)
class CacheSpec:
    """What some layers cache, all in the same way."""

    name: str
    layers: int
    segments: tuple[Segment, ...]
    item_bytes: int
    heads: int = 1
    window: int = 0  # With a sliding window, how many keys a token attends to, its own included.
    recurrent: bool = False
    all_heads: int = 1  # Of all TP ranks together. If the ranks are more, neighbours keep copies of one.
    by_request: bool = False  # Whether a request's cache lies on one rank alone, as under data-parallel attention.

    def heads_of(self, rank: int, ranks: int) -> range:
        first = rank * self.all_heads // ranks
        return range(first, first + max(1, self.all_heads // ranks))

    @property
    def kind(self) -> CacheKind:
        return CacheKind.STATE if self.recurrent else CacheKind.WINDOW if self.window else CacheKind.FULL


class CacheGroup(NamedTuple):
    """The specs of one kind and window. They share a pool of blocks, and a block table."""

    kind: CacheKind
    window: int
    specs: tuple[CacheSpec, ...]
    block_bytes: int


class Extent(NamedTuple):
    """A range of bytes."""

    offset: int
    size: int


class Span(NamedTuple):
    """Bytes that lie together both in a block of one rank and in that block on a peer's rank."""

    peer_rank: int
    peer_offset: int
    offset: int
    size: int


@dataclass(frozen=True)
class CacheLayout:
    """Where each page lies in a block.

    A block holds its group's specs side by side, each as [head][layer][segment][token][value]. So a transfer moves a
    whole block, or a range of its heads, as one descriptor.
    """

    specs: tuple[CacheSpec, ...]
    page_tokens: int = PAGE_TOKENS
    alignment: int = 1  # Each segment's width is padded to a multiple of this many values.
    packing: int = 1  # A page's rows are stored this many at a time.
    whole_tokens: int = 0  # The longest image, if a step must compute all of one's tokens or none.
    # A drafter's cache ends each block of the first group. It is outside the promise of same bits.
    draft_specs: tuple[CacheSpec, ...] = ()

    @cached_property
    def groups(self) -> tuple[CacheGroup, ...]:
        """The cache groups: full attention, then windows from the widest, then recurrent state."""
        kinds = dict.fromkeys((spec.kind, spec.window) for spec in self.specs)
        ordered = sorted(kinds, key=lambda kind: (list(CacheKind).index(kind[0]), -kind[1]))
        return tuple(self._group(*kind) for kind in ordered)

    @property
    def by_request(self) -> bool:
        """Whether each TP rank has the first group's blocks for its own requests."""
        return any(spec.by_request for spec in self.specs)

    @property
    def without_drafter(self) -> "CacheLayout":
        """What peers must agree on."""
        return replace(self, draft_specs=())

    def for_ranks(self, ranks: int) -> "CacheLayout":
        """The same cache's layout on each rank of a worker with this many."""
        specs, draft_specs = (
            tuple(replace(spec, heads=len(spec.heads_of(0, ranks))) for spec in own)
            for own in (self.specs, self.draft_specs)
        )
        return replace(self, specs=specs, draft_specs=draft_specs)

    def spans(self, group: int, rank: int, ranks: int, peer_ranks: int) -> list[Span]:
        """Where a rank finds its block of this group among a peer's ranks. Copies of a head share the readers."""
        peer, spans = self.for_ranks(peer_ranks), list[Span]()
        for spec, theirs in zip(self.groups[group].specs, peer.groups[group].specs, strict=True):
            (start, size), peer_start = self.spec_extent(spec), peer.spec_extent(theirs).offset
            size, copies = size // spec.heads, max(1, peer_ranks // spec.all_heads)
            for index, head in enumerate(spec.heads_of(rank, ranks)):
                holder = head * peer_ranks // spec.all_heads + rank % copies
                span = Span(holder, peer_start + head % theirs.heads * size, start + index * size, size)
                if spans and (last := spans[-1])[:2] == (holder, span.peer_offset - last.size):
                    span = spans.pop()._replace(size=last.size + size)
                spans.append(span)
        return spans

    @property
    def block_bytes(self) -> int:
        """The size of a block of the first group."""
        return self.groups[0].block_bytes

    @property
    def bytes_per_token(self) -> int:
        return -(-self.block_bytes // self.page_tokens)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def blocks_held(self, group: CacheGroup, tokens: int) -> int:
        """How many of a group's blocks a sequence of this length needs. A window takes more while it slides."""
        if group.kind is CacheKind.WINDOW:
            least_step = self.blocks_for(self.whole_tokens or 1)
            return min(self.blocks_for(tokens), window_span(group.window, self.page_tokens) + least_step)
        return 1 if group.kind is CacheKind.STATE else self.blocks_for(tokens)

    def group_index(self, spec: CacheSpec) -> int:
        return next(index for index, group in enumerate(self.groups) if spec in group.specs)

    def spec_extent(self, spec: CacheSpec) -> Extent:
        """Where a spec lies in a block of its group."""
        specs = self.groups[self.group_index(spec)].specs
        return Extent(sum(map(self._spec_bytes, specs[: specs.index(spec)])), self._spec_bytes(spec))

    def page_extent(self, spec: CacheSpec, layer: int, segment: Segment) -> Extent:
        """Where a layer's segment lies in one head's part of `spec_extent`."""
        sizes, index = [self._page_bytes(spec, other) for other in spec.segments], spec.segments.index(segment)
        return Extent(layer * sum(sizes) + sum(sizes[:index]), sizes[index])

    def describe(self) -> str:
        """The layout as JSON, for peers to compare. It gives logical widths, beside the rule that pads them.

        It is the same at every TP size.
        """
        return json.dumps(asdict(self.for_ranks(1)), separators=(",", ":"))

    def _group(self, kind: CacheKind, window: int) -> CacheGroup:
        specs = tuple(spec for spec in (*self.specs, *self.draft_specs) if (spec.kind, spec.window) == (kind, window))
        size = sum(map(self._spec_bytes, specs))
        return CacheGroup(kind, window, specs, round_up(size, _SLOT_ALIGNMENT) if kind is CacheKind.STATE else size)

    def _page_bytes(self, spec: CacheSpec, segment: Segment) -> int:
        rows = 1 if spec.recurrent else round_up(self.page_tokens, self.packing)
        return rows * round_up(segment.width, self.alignment) * spec.item_bytes

    def _spec_bytes(self, spec: CacheSpec) -> int:
        return spec.heads * spec.layers * sum(self._page_bytes(spec, segment) for segment in spec.segments)
