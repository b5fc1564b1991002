"""How large a step can be, the sizes that it is padded to, and the memory that this takes."""

from dataclasses import dataclass
from functools import cached_property

from ekiden.cache.layout import round_up
from ekiden.kernels.attention.metadata import SEGMENT_TOKENS
from ekiden.kernels.gemm.matmul import FEW_ROWS
from ekiden.models.layers import StepSize
from ekiden.models.model import Model

# Penalties and logprobs work on copies of the logits, this many rows at a time.
COPIED_ROWS = 32
_ROW_STEP = 16
_MAX_GRAPH_TOKENS = 512
# A prefill graph has room for this many sequences. Larger steps outlast their launch by far, and need no graph.
GRAPH_PROMPTS, _MAX_GRAPH_PROMPT_TOKENS = 32, 2048
_MAX_PARTS = 8192
# For the allocator's rounding, and the GEMM library's workspace.
SLACK_BYTES = 128 * 2**20


@dataclass(frozen=True)
class StepShapes:
    on_gpu: bool
    max_length: int
    max_requests: int
    max_step_tokens: int
    samples: bool
    eager: bool

    @property
    def max_samples(self) -> int:
        return min(self.max_requests, self.max_step_tokens) if self.samples else 0

    @cached_property
    def graph_sizes(self) -> tuple[int, ...]:
        """The token counts that have a CUDA graph: of decode steps for a worker that samples, or else of prefill."""
        if self.eager or not self.on_gpu:
            return ()
        if self.samples:
            largest = self.padded(min(max(self.max_requests, FEW_ROWS), self.max_step_tokens, _MAX_GRAPH_TOKENS))
            sizes = (1, 2, 4, 8, *range(_ROW_STEP, 256, _ROW_STEP), *range(256, largest, 2 * _ROW_STEP))
        else:
            largest = self.padded(min(self.max_step_tokens, _MAX_GRAPH_PROMPT_TOKENS))
            sizes = (_ROW_STEP, *range(64, 1024, 64), *range(1024, largest, 128))
        return (*(size for size in sizes if size < largest), largest)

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
        heads, item_bytes = model.heads, model.weights.dtype.itemsize if self.on_gpu else 4
        widest, ranks = max(linear.weight.shape[0] for linear in model.linears), model.weights.ranks.size
        token_bytes = (4 * model.hidden_size + 4 * heads.queries * heads.width + 3 * widest) * item_bytes
        token_bytes += model.values_per_token * item_bytes * (1 if self.on_gpu else 4)
        if ranks > 1:  # The all-reduce's buffers.
            token_bytes += (ranks + 3) * model.hidden_size * item_bytes
        if model.images:  # Its embedding, and the look-up of its M-RoPE positions.
            token_bytes += (model.images.levels + 1) * model.hidden_size * item_bytes + 8 * heads.width
        steps = self.padded(self.max_step_tokens), *self.graph_sizes[-1:]  # Graphs have memory of their own.
        activations = sum(steps) * token_bytes
        graph_outputs = sum(self.graph_sizes) * model.hidden_size * item_bytes if self.samples else 0
        logits_copies = min(self.max_samples, COPIED_ROWS) * (model.vocab_size * 8 + self.max_length * 6) * 4
        logits = (3 if ranks == 1 else 5) * self.padded(
            self.max_samples
        ) * model.vocab_size * item_bytes + logits_copies
        block_tables = len(model.first_attention) * model.layout.blocks_for(self.max_length)
        tables = (self.max_requests + 1) * (self.max_length + 1 + block_tables) * 4
        rope_cache = (self.max_length + self.padded(self.max_step_tokens)) * model.rotary.width * 4
        attention = self.attention_parts * heads.queries * (heads.width + 4) * 4
        for tokens in steps:
            attention += model.mixing_bytes(StepSize(tokens, self.max_requests, self.max_length, self.on_gpu))
        if not self.on_gpu:  # The CPU's kernels upcast 16-bit weights.
            if model.weights.dtype.itemsize < 4 or model.vocabulary.tied:  # A tied head is packed into a copy.
                activations += max(model.vocab_size, widest) * model.hidden_size * 4
            activations += model.weights.unpacking_bytes
        return activations + graph_outputs + logits + tables + rope_cache + attention + SLACK_BYTES
