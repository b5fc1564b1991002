"""How large a step can be, the sizes that it is padded to, and the memory that this takes."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter, ge
from typing import NamedTuple

from ekiden.cache.layout import round_up
from ekiden.kernels.attention.metadata import SEGMENT_TOKENS
from ekiden.kernels.gemm.matmul import FEW_ROWS
from ekiden.kernels.sampling.top_k_top_p import CANDIDATES
from ekiden.models.layers import StepSize
from ekiden.models.model import Model

# Penalties and logprobs work on copies of the logits, this many rows at a time.
COPIED_ROWS = 32
_ROW_STEP = 16
_MAX_GRAPH_TOKENS = 512
# A graph with prompts has room for this many. Larger steps outlast their launch by far, and need no graph.
GRAPH_PROMPTS, _MAX_GRAPH_PROMPT_TOKENS = 32, 4096
_MAX_PARTS = 8192
# On a CPU and on a GPU: a larger step is bound by arithmetic, so that its drafts cost what they yield.
_PAYING_SAMPLES = 16, 256
# For the allocator's rounding, and the GEMM library's workspace.
SLACK_BYTES = 128 * 2**20


class BatchShape(NamedTuple):
    """The counts that fix a forward pass's kernel grids and buffer addresses."""

    tokens: int
    split: int  # Tokens that may run split-KV attention.
    tiles: int
    sequences: int  # Or samples, if those are more.
    images: bool = False


class GraphShapes(NamedTuple):
    """The batches that have a CUDA graph, each kind by size."""

    streams: list[BatchShape]  # Of streams and short prompts.
    prompts: list[BatchShape]  # Of prompts, and any streams beside them.

    @property
    def all(self) -> set[BatchShape]:
        return {*self.streams, *self.prompts}

    def holding(self, exact: BatchShape) -> BatchShape | None:
        """The graph that a step is padded to, if it has one."""
        for shapes in self:
            index = bisect_left(shapes, exact.tokens, key=attrgetter("tokens"))
            if index < len(shapes) and all(map(ge, shapes[index], exact)):
                return shapes[index]
        return None


@dataclass(frozen=True)
class StepShapes:
    on_gpu: bool
    max_length: int
    max_requests: int
    max_step_tokens: int
    samples: bool
    eager: bool
    max_drafts: int = 0  # Of one sequence in a step.
    always_drafts: bool = False

    @property
    def max_samples(self) -> int:
        samples = self.max_requests * (1 + self.max_drafts)
        if not self.always_drafts:
            samples = min(samples, max(self.max_requests, _PAYING_SAMPLES[self.on_gpu]))
        return min(samples, self.max_step_tokens) if self.samples else 0

    def sample_rows(self, shape: BatchShape) -> int:
        """The rows of a batch that may be sampled from, with their padding."""
        return min(shape.sequences, self.padded(self.max_samples))

    @property
    def max_scores(self) -> int:
        """How many tokens of a prompt are scored at a time."""
        return max(self.max_samples, min(COPIED_ROWS, self.max_step_tokens))

    @property
    def largest_stream_size(self) -> int:
        """The most tokens of a graph of streams. More go into a graph with prompts."""
        return self.padded(
            min(max(self.max_requests, self.max_samples, FEW_ROWS), self.max_step_tokens, _MAX_GRAPH_TOKENS)
        )

    @cached_property
    def stream_sizes(self) -> tuple[int, ...]:
        """The token counts of the graphs of streams."""
        sizes = 1, 2, 4, 8, *range(_ROW_STEP, 256, _ROW_STEP), *range(256, _MAX_GRAPH_TOKENS, 2 * _ROW_STEP)
        return self._graph_sizes(sizes, self.largest_stream_size) if self.samples else ()

    @cached_property
    def prompt_sizes(self) -> tuple[int, ...]:
        """The token counts of the graphs with prompts."""
        sizes = _ROW_STEP, *range(64, 1024, 64), *range(1024, 2048, 128), *range(2048, _MAX_GRAPH_PROMPT_TOKENS, 256)
        return self._graph_sizes(sizes, self.padded(min(self.max_step_tokens, _MAX_GRAPH_PROMPT_TOKENS)))

    @cached_property
    def sample_sizes(self) -> tuple[int, ...]:
        """The row counts of the graphs of the LM head and the sampler."""
        largest = self.padded(min(self.max_samples, _MAX_GRAPH_TOKENS))
        return self._graph_sizes(self.stream_sizes, largest) if self.samples else ()

    def graph_shapes(self, tile_tokens: int, most_split: int, images: bool) -> GraphShapes:
        """`most_split` is the most tokens of a step that run split-KV attention."""
        streams = [
            BatchShape(size, size, 0, size) if most_split else BatchShape(size, 0, size, size)
            for size in self.stream_sizes
        ]
        prompts = []
        for size in self.prompt_sizes:
            split, count = min(size, most_split), min(size, GRAPH_PROMPTS)  # Each may end in a partial tile.
            prompts.append(BatchShape(size, split, size // tile_tokens + count, min(size, split + count), images))
        return GraphShapes(streams, prompts)

    @property
    def attention_parts(self) -> int:
        """Slots for the partial results of split-KV attention. Prefill splits none."""
        tokens = max(self.max_samples, FEW_ROWS) if self.samples else 0
        return min(tokens * -(-self.max_length // SEGMENT_TOKENS), _MAX_PARTS) if self.on_gpu else 0

    def padded(self, rows: int) -> int:
        """Pad a GEMM's row count. So few counts then reach cuBLASLt that each can be checked at start."""
        return round_up(rows, _ROW_STEP) if self.on_gpu and rows > FEW_ROWS else rows

    def library_rows(self, max_rows: int) -> range:
        """The row counts, up to `max_rows`, at which a GPU would use cuBLASLt."""
        return range(FEW_ROWS + _ROW_STEP, self.padded(max_rows) + 1, _ROW_STEP)

    def working_bytes(self, model: Model) -> int:
        """An upper bound on every tensor but the weights and the KV cache. The engine checks it at start."""
        item_bytes, ranks = model.weights.dtype.itemsize if self.on_gpu else 4, model.weights.ranks.size
        logits_copies = min(self.max_scores, COPIED_ROWS) * (model.vocab_size * 8 + self.max_length * 6) * 4
        sample_bytes = (model.hidden_size + (3 if ranks == 1 else 5) * model.vocab_size) * item_bytes
        graph_sample_bytes = (1 if ranks == 1 else 3) * model.vocab_size * item_bytes
        logits = self.padded(self.max_scores) * sample_bytes + logits_copies
        logits += sum(self.sample_sizes[-1:]) * (graph_sample_bytes + 2 * 4 * CANDIDATES)
        block_tables = len(model.part_tokens) * model.layout.blocks_for(self.max_length)
        tables = (self.max_requests + 1) * (self.max_length + 1 + block_tables) * 4
        return self.forward_bytes(model) + logits + tables + SLACK_BYTES

    def forward_bytes(self, model: Model) -> int:
        """The part of `working_bytes` that the layers take."""
        heads, item_bytes = model.widest_heads, model.weights.dtype.itemsize if self.on_gpu else 4
        widest, ranks = max(linear.width for linear in model.linears), model.weights.ranks.size
        token_bytes = (4 * model.hidden_size + 4 * heads.queries * heads.width + 3 * widest) * item_bytes
        token_bytes += model.values_per_token * item_bytes * (1 if self.on_gpu else 4)
        if ranks > 1:  # The all-reduce's buffers.
            token_bytes += (ranks + 3) * model.hidden_size * item_bytes
        token_bytes += 3 * (model.weights.ranks.own_slices - 1) * model.hidden_size * item_bytes  # Partial sums.
        if model.images:  # Its embedding, and the look-up of its M-RoPE positions.
            token_bytes += 2 * model.hidden_size * item_bytes + 8 * heads.width
        steps = self.padded(self.max_step_tokens), *self.prompt_sizes[-1:]  # Graphs have memory of their own.
        activations = sum(steps) * token_bytes
        rope_cache = sum(4 * (self.max_length * one.width + steps[0] * one.head_width) for one in model.rotaries)
        attention = self.attention_parts * heads.queries * (heads.width + 4) * 4
        for tokens in steps:
            attention += model.mixing_bytes(StepSize(tokens, self.max_requests, self.max_length, self.on_gpu))
        if not self.on_gpu:  # The CPU's kernels upcast 16-bit weights.
            if model.weights.dtype.itemsize < 4 or model.vocabulary.tied:  # A tied head is packed into a copy.
                activations += max(model.vocab_size, widest) * model.hidden_size * 4
            activations += model.weights.unpacking_bytes
        return activations + rope_cache + attention

    def _graph_sizes(self, sizes: tuple[int, ...], largest: int) -> tuple[int, ...]:
        return (*(size for size in sizes if size < largest), largest) if self.on_gpu and not self.eager else ()
