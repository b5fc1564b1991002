"""One choice of one request, on one worker."""

import math
import time
from bisect import bisect_left, bisect_right
from collections import abc
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import Literal

from ekiden.cache.blocks import block_key, salt_key
from ekiden.core.images import PromptImage
from ekiden.core.sampling import FinishReason, Sampling, TokenLogprobs

Failure = Literal["grammar_failed", "non_finite"]
EndReason = FinishReason | Failure | Literal["preempted", "removed"]
# However short it is, a sequence takes a row of every step, which costs about as much as reading this many blocks.
_ROW_BLOCKS = 4

queue_order = attrgetter("priority", "arrival")


def extend_keys(
    keys: list[bytes],
    blocks: int,
    tokens: abc.Sequence[int],
    page_tokens: int,
    salt: str,
    images: tuple[PromptImage, ...],
) -> None:
    """Add to the prefix-cache keys of a sequence's first blocks, until there are this many."""
    for index in range(len(keys), blocks):
        start, end = index * page_tokens, (index + 1) * page_tokens
        first = bisect_right(images, start, key=attrgetter("end"))
        last = bisect_left(images, end, key=lambda image: image.starts[0])
        within = [image._replace(encoder="", encoder_address="") for image in images[first:last]]
        previous = keys[-1] if keys else salt_key(salt)
        keys.append(block_key(previous, tokens[start:end], repr(within).encode() if within else b""))


def decode_load(tokens: int, page_tokens: int) -> int:
    """What a sequence adds to a decode worker's load, in blocks."""
    return -(-tokens // page_tokens) + _ROW_BLOCKS


class State(Enum):
    WAITING = auto()
    RECEIVING = auto()  # It has its blocks, and a KV hand-off or a pull fills them.
    RUNNING = auto()
    ENDED = auto()


class Source(Enum):
    """Where a prefix can be pulled from."""

    HOST = auto()  # This worker's host cache.
    PEER = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """A choice's tokens and progress.

    Without `sampling`, as on a prefill worker, it only computes its KV cache, and keeps that until it is removed.
    One with a `source` is a *pull*: it stands in for a waiting sequence, and fills the prefix cache for it.
    """

    tokens: list[int]  # The prompt, and what has been generated here or elsewhere.
    prompt_length: int
    sampling: Sampling | None = None
    cache_salt: str = ""
    arrival: float = field(default_factory=time.monotonic)
    may_receive: bool = False  # Whether its KV cache can come by a hand-off,
    local_tokens: float = 0  # and up to how many uncached tokens it computes them here all the same.
    peer_tokens: int = 0  # The prefix that a peer has cached.
    cache_tokens: int | None = None  # Without `sampling`, for how many of its tokens it makes KV cache, if not all.
    top_scores: int | None = None  # With how many alternatives its prompt's tokens are scored, if they are.
    source: Source | None = None
    sibling: "Sequence | None" = None  # A choice of the same prompt, whose KV cache it waits for.
    images: tuple[PromptImage, ...] = ()
    priority: int = 0  # The lowest goes first, and of those the oldest.
    matcher_id: int = 0  # Under which every rank has the matcher of its grammar.

    # Only the scheduler writes these.
    state: State = State.WAITING
    pulls: dict[Source, "Sequence"] = field(default_factory=dict)  # That have stood in for it. Each is tried once.
    end_reason: EndReason | None = None
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # Of the tokens generated here, if asked for.
    prompt_logprobs: list[bytes] = field(default_factory=list)  # Packed, from the prompt's second token on.
    started: float = 0.0  # When it began to run.
    row: int = -1  # In the runner's persistent tables, from admission on.
    shard: int = 0  # Under data-parallel attention, the rank that has its KV cache.
    capacity: int = 0  # Tokens that the cache has made room for.
    # Block boundaries where others are likely to resume: its prompt's last, and where it parts from other prompts.
    resume_points: set[int] = field(default_factory=set)
    forked: bool = False  # Whether it got its KV cache from its sibling.
    abandoned: bool = False  # Whether its transfer was given up. It keeps its blocks until the last read has ended.
    zeroed: bool = False  # Whether the blocks that it was admitted with have been cleared.
    cached: int = 0  # Tokens that were found in a prefix cache, or taken from its sibling.
    computed: int = 0  # Tokens whose KV cache is written.
    scheduled: int = 0  # The same, once the steps in flight have run, if their drafts are accepted.
    num_output_placeholders: int = 0  # Tokens that steps in flight will sample, likewise.
    is_streaming: bool = False  # Whether a step here has sampled for it. From then on it may get drafts.
    streak: int = 0  # Its last drafts in a row that were right.
    full_blocks: int = 0  # Those that the cache groups know to be filled.
    embedded: int = 0  # With images, it can be computed only this far,
    embeddings: Mapping[int, int] = field(default_factory=dict)  # from these rows of the embedding pool, by position.
    whole_images: bool = False  # Whether no step may end within one.
    masked_length: float = math.inf  # If it is longer, it waits for a grammar mask that is made beside the steps.
    _keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.sampling and len(self.tokens) == self.prompt_length:
            self.top_scores = self.sampling.prompt_logprobs

    @property
    def length(self) -> int:
        """Its number of tokens, with those that steps in flight will sample."""
        return len(self.tokens) + self.num_output_placeholders

    @property
    def reusable(self) -> int:
        """How many tokens' KV cache may be reused or received. The last token must be computed to be sampled from."""
        return len(self.tokens) - (self.sampling is not None) if self.cache_tokens is None else self.cache_tokens

    @property
    def is_going_on(self) -> bool:
        """Whether more of its cache is to come, so that others may wait for it."""
        return self.state is not State.ENDED and not self.abandoned

    @property
    def needs_exact_positions(self) -> bool:
        """Whether the host must know a token's position to prepare its step, as for all that reads its history."""
        assert self.sampling
        return bool(self.images) or len(self.tokens) - self.prompt_length < self.sampling.tokens_that_read_history

    @property
    def images_end(self) -> int:
        return self.images[-1].end if self.images else 0

    @property
    def num_new_tokens(self) -> int:
        """How many tokens the next step could compute."""
        if self.sampling and self.length - self.prompt_length >= self.sampling.max_tokens:
            return 0
        if self.length > self.masked_length:
            return 0
        if self.images and max(self.scheduled, self.embedded) < self.images_end:
            return max(0, self.embedded - self.scheduled)
        return (self.length if self.sampling else self.reusable) - self.scheduled

    def image_around(self, tokens: int) -> range:
        """If a step that computes this many more tokens may not end there, those of them that the image has."""
        if self.whole_images:
            index = bisect_right(self.images, end := self.scheduled + tokens, key=attrgetter("end"))
            if index < len(self.images) and (image := self.images[index]).starts[0] < end:
                return range(max(0, image.starts[0] - self.scheduled), image.end - self.scheduled)
        return range(tokens, tokens)

    def resubmitted(self) -> "Sequence":
        """A new sequence that resumes this one after a preemption, from the same place in the queue."""
        request = self.prompt_length, self.sampling, self.cache_salt, self.arrival
        return Sequence(
            list(self.tokens), *request, images=self.images, priority=self.priority, matcher_id=self.matcher_id
        )

    def make_pull(self, source: Source, blocks: int, page_tokens: int) -> "Sequence":
        """A pull of its first blocks. It has all the tokens, so that it takes the room that this one will need."""
        place = self.cache_salt, self.arrival
        pull = Sequence(self.tokens, 0, None, *place, priority=self.priority, images=self.images, source=source)
        pull.cache_tokens, pull._keys = blocks * page_tokens, self.keys(blocks, page_tokens)
        return pull

    def keys(self, blocks: int, page_tokens: int) -> list[bytes]:
        """The prefix-cache keys of the first `blocks` blocks."""
        extend_keys(self._keys, blocks, self.tokens, page_tokens, self.cache_salt, self.images)
        return self._keys[:blocks]

    def inherit_keys(self, sibling: "Sequence", blocks: int) -> None:
        """Take the keys of the first `blocks` blocks from a sequence with the same prompt, in place of hashing it."""
        self._keys = sibling._keys[:blocks]

    def common_blocks(self, keys: list[bytes]) -> int:
        """How many leading blocks it has in common with these keys. Each key covers all the blocks before it."""
        indexes = range(min(len(keys), len(self._keys)))
        return bisect_left(indexes, True, key=lambda index: keys[index] != self._keys[index])
