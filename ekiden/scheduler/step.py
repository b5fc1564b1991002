"""What the scheduler asks of the runner, and what comes back."""

from collections import abc
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ekiden.cache.blocks import index_in, pairs_in
from ekiden.core.images import PromptImage
from ekiden.core.sampling import Sampling, TokenLogprobs
from ekiden.scheduler.sequence import Failure, Sequence

TableWrite = tuple[int, int, list[int]]  # A row of a block table, an index in it, and the blocks from there on.


class BlockChanges(NamedTuple):
    """What a step does to one cache group before its forward pass, in this order."""

    table_writes: list[TableWrite]
    copies: list[tuple[int, int]]  # Source and target.
    zero: list[int]  # The other newly allocated blocks.
    published: list[int]  # Snapshots that are in the prefix cache already, and that its forward pass writes.

    def in_shard(self, shard: int) -> "BlockChanges":
        """What one rank does under data-parallel attention. Its tables have the spare for other ranks' blocks."""
        writes = [
            (row, first, [index_in(shard, block) for block in blocks]) for row, first, blocks in self.table_writes
        ]
        zero = [index for block in self.zero if (index := index_in(shard, block))]
        return BlockChanges(writes, pairs_in(shard, self.copies), zero, [])


class StepKind(NamedTuple):
    """Steps of streams that take about equally long. The counts are on a logarithmic scale."""

    streams: int
    tokens: int
    most_drafts: int


@dataclass(eq=False)
class Step:
    """The scheduler's output for one forward pass. The runner works through the fields in order.

    A sequence keeps its row in the runner's persistent tables, so a step carries only changes.
    """

    joined: list[Sequence] = field(default_factory=list)  # Newly admitted.
    blocks: list[BlockChanges] = field(default_factory=list)  # For each cache group.
    # Row, start, count, and samples: after how many of its last tokens one is drawn. All but the first are drafts.
    chunks: list[tuple[int, int, int, int]] = field(default_factory=list)
    embedded: list[tuple[int, int, int]] = field(default_factory=list)  # Chunk, token in it, row of the embedding pool.
    follows_drafts: bool = False  # Whether its starts take the drafts of the step before for accepted.

    # For the scheduler alone.
    sequences: list[Sequence] = field(default_factory=list)  # One for each chunk.
    retired: list[Sequence] = field(default_factory=list)  # To be released once this step has run.
    prompt_tokens: int = 0  # Beyond the one of each prompt, which costs what a stream's does.
    num_drafts: int = 0
    kind: StepKind | None = None  # If its time is to decide about drafts.

    def to_message(self) -> dict[str, Any]:
        """Serialise what the runner of a TP follower needs."""
        joined = [
            (
                sequence.row,
                sequence.tokens,
                sequence.prompt_length,
                sequence.sampling,
                [image[1:] for image in sequence.images],
                sequence.top_scores,
                sequence.matcher_id,
                sequence.shard,
            )
            for sequence in self.joined
        ]
        plain_fields = "blocks", "chunks", "embedded", "follows_drafts"
        return {"joined": joined, **{name: getattr(self, name) for name in plain_fields}}

    @classmethod
    def from_message(cls, fields: dict[str, Any]) -> "Step":
        joined = [
            Sequence(
                tokens, prompt_length, sampling and Sampling(*sampling), row=row, top_scores=top_scores,
                images=tuple(PromptImage(b"", *image) for image in images), matcher_id=matcher_id, shard=shard,
            )
            for row, tokens, prompt_length, sampling, images, top_scores, matcher_id, shard in fields["joined"]
        ]  # fmt: skip
        return replace(cls(**fields), joined=joined, blocks=[BlockChanges(*changes) for changes in fields["blocks"]])


@dataclass(frozen=True)
class StepResult:
    tokens: list[int]  # One for each sample.
    logprobs: dict[int, TokenLogprobs]  # By index into `tokens`.
    failures: abc.Mapping[int, Failure] = field(default_factory=dict)  # Why the token with this index is invalid.
    prompt_logprobs: abc.Sequence[tuple[int, TokenLogprobs]] = ()  # In order, each with the index of its chunk.
    drafts: abc.Sequence[int] = ()  # What stood in the place of each of `tokens`.
    seconds: float = 0.0
