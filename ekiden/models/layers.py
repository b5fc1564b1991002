"""The layers that models are made of."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from transformers import PreTrainedConfig

from ekiden.cache.layout import CacheSpec
from ekiden.core.errors import StartupError
from ekiden.kernels.activation import GEGLU, SWIGLU, Activation, gate
from ekiden.kernels.attention.kv_cache import TokenPlaces
from ekiden.kernels.attention.paged import AttentionMetadata
from ekiden.kernels.fp8 import Rows, Scaling
from ekiden.kernels.norm import add_norm, add_norm_for
from ekiden.models.linear import Linear, RowParallelLinear
from ekiden.models.rotary import Rotary
from ekiden.models.shards import Shard
from ekiden.models.weights import Weights
from ekiden.models.windows import NO_WINDOW
from ekiden.parallel.ranks import Ranks


class ImageTokens(NamedTuple):
    """Which tokens of a step are images'. It has the same shape whichever are, so a CUDA graph serves them all."""

    rows: torch.Tensor  # [tokens]: in the pool, or -1 for text.
    pool: torch.Tensor  # [rows, levels, hidden size]

    def merge(self, x: torch.Tensor, level: int) -> torch.Tensor:
        """Replace the image tokens' rows of `x` with their first level of embeddings, or add a later level to them."""
        embeddings = self.pool[:, level].index_select(0, self.rows.clamp(min=0))
        return torch.where(self.rows[:, None] >= 0, embeddings.add_(x) if level else embeddings, x)


class GroupBatch(NamedTuple):
    """A step as the attention layers of one kind see it."""

    places: TokenPlaces
    metadata: AttentionMetadata | None  # MLA needs none on a CPU.


@dataclass(frozen=True)
class Batch:
    """The flattened tokens of one step, of any number of sequences, with the metadata that layers need."""

    rows: torch.Tensor  # [tokens]: of each token's sequence, in the runner's tables.
    positions: torch.Tensor  # [tokens]
    groups: Mapping["AttentionKind", GroupBatch]
    cos_sin: Mapping[Rotary, torch.Tensor]  # [tokens, head width]: RoPE's cosines, then its sines.
    ssm_metadata: torch.Tensor  # For Mamba layers.
    images: ImageTokens | None = None
    attends: torch.Tensor | None = None  # [tokens]: under data-parallel attention, 1 for this rank's own.
    topk_indices: list[torch.Tensor] = field(default_factory=list)  # The last DSA indexer's, for the layers after it.


class StepSize(NamedTuple):
    """Upper bounds on the size of a step."""

    tokens: int
    requests: int
    length: int
    on_gpu: bool


class Heads(NamedTuple):
    """The numbers of query heads and KV heads, and the head dimension."""

    queries: int
    kv: int
    width: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Heads":
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = cls(config.num_attention_heads, config.num_key_value_heads, width)
        if heads.queries % heads.kv or heads.group > 64 or width % 8 or not 16 <= width <= 512:
            raise StartupError(
                f"{heads.queries} heads of width {width} on {heads.kv} KV heads are not supported: the width must be a "
                "multiple of 8 from 16 to 512, and each KV head must serve the same number of heads, at most 64"
            )
        return heads

    @property
    def group(self) -> int:
        """The GQA group size: query heads for each KV head."""
        return self.queries // self.kv

    def share(self, ranks: Ranks) -> tuple[range, range]:
        """A TP rank's query heads and KV heads. With fewer KV heads than ranks, each is replicated on several."""
        queries = ranks.share(self.queries, "count of heads")
        if ranks.slices % self.kv:
            ranks.share(self.kv, "count of KV heads")
        if ranks.size % self.kv:
            return queries, Ranks(ranks.rank, ranks.size).share(self.kv, "count of KV heads")
        return queries, range(kv_head := queries.start // self.group, kv_head + 1)

    def rows(self, heads: range) -> range:
        """The rows of a projection that give these heads."""
        return range(heads.start * self.width, heads.stop * self.width)


class AttentionKind(NamedTuple):
    """Layers that agree in these divide a step's attention into the same work."""

    window: int
    heads: Heads


class Mixer(ABC):
    """An attention or SSM layer: it reads earlier tokens through the KV cache or the state that it declares."""

    heads: Heads | None = None  # Of this rank, if it attends.
    rotary: Rotary  # If it attends.
    window: int = NO_WINDOW
    most_keys: int | None = None  # The most keys that one token attends to, under DSA.
    part_tokens: int = 1  # How many neighbours share a read of their context in split-KV attention.
    linears: Sequence[Linear]
    scaling: Scaling | None  # If it takes its input in FP8, which the norm before it then writes too.
    cache: Sequence[CacheSpec]  # Each of one layer. With none, it reads that of the last layer with its RoPE.

    @property
    def kind(self) -> AttentionKind:
        assert self.heads
        return AttentionKind(self.window, self.heads)

    @abstractmethod
    def view(self, pages: Sequence[torch.Tensor], page_tokens: int) -> Any:
        """Shape its pages for its kernels, from a [blocks, heads, values of a page] tensor for each segment."""

    @abstractmethod
    def write_cache(self, x: Rows, batch: Batch, pages: Any) -> object: ...

    @abstractmethod
    def __call__(self, x: Rows, batch: Batch, pages: Any) -> torch.Tensor: ...

    @abstractmethod
    def working_bytes(self, size: StepSize) -> int:
        """The memory that it needs beside its linear layers' inputs and outputs."""

    def attend(self, queries: torch.Tensor, batch: Batch, pages: Any) -> torch.Tensor:
        """If it has `heads`, run its attention kernel alone on [tokens, heads, width] queries, and write no cache."""
        raise NotImplementedError

    def check(self, dtype: torch.dtype) -> list[str]:
        """On a GPU, check its other kernels than `linears` and attention. Returns the fallbacks."""
        return []


class Mlp(Protocol):
    """A dense MLP or an MoE layer."""

    linears: Sequence[Linear]
    scaling: Scaling | None  # As a mixer's.
    values_per_token: int  # The activations that it holds at once, beside its linear layers' outputs.

    def __call__(self, x: Rows) -> torch.Tensor: ...

    def check(self, dtype: torch.dtype) -> list[str]:
        """On a GPU, check that its other kernels than `linears` are batch-invariant. Returns the fallbacks."""
        return []


class Norm:
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        self._weight = take_gamma(config, weights, name, config.hidden_size)
        self._eps = config.rms_norm_eps

    def __call__(self, residual: torch.Tensor, update: torch.Tensor | None, scaling: Scaling | None) -> Rows:
        """Add `update` to `residual` in place, and return the RMSNorm of the sum."""
        return add_norm_for(scaling, residual, update, self._weight, self._eps)

    def of(self, x: torch.Tensor) -> torch.Tensor:
        return add_norm(x, None, self._weight, self._eps)


class GatedMlp(Mlp):
    """An MLP with a gated unit, such as SwiGLU."""

    values_per_token = 0

    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, *, bias: bool, inner: int = 0) -> None:
        self._activation = read_activation(config)
        hidden, inner, self._ranks = config.hidden_size, inner or config.intermediate_size, weights.ranks
        shard = weights.ranks.share(inner, "MLP width")
        parts = dict.fromkeys([f"{name}.gate_proj", f"{name}.up_proj"], Shard((inner, hidden), shard))
        self._up = Linear.fused(weights, parts, bias, gating=self._activation == SWIGLU)
        self._down = RowParallelLinear.load(weights, f"{name}.down_proj", hidden, inner, bias)
        self.linears, self.scaling = (self._up, self._down), self._up.scaling

    def __call__(self, x: Rows) -> torch.Tensor:
        return self._ranks.all_reduce(self.partial_output(x))

    def partial_output(self, x: Rows) -> torch.Tensor:
        """This TP rank's terms of the output, one for each slice, before the all-reduce."""
        if self._activation == SWIGLU:  # Only this one is fused into the GEMM.
            return self._down(self._up.feed(x, self._down.scaling))
        return self._down(gate(self._up(x), self._activation))


def take_gamma(config: PreTrainedConfig, weights: Weights, name: str, width: int) -> torch.Tensor:
    """Take a norm's weight. A zero-centred one is stored less 1, which 16 bits could not add exactly."""
    part = Shard((width,)).of(f"{name}.weight")
    if not getattr(config, "zero_centered_norms", False):
        return weights.take_parts([part])
    return weights.take_parts([part._replace(make=lambda stored: part.make(stored).float() + 1)], torch.float32)


def layer_index(name: str) -> int:
    return int(name.rpartition(".")[2])


def read_activation(config: PreTrainedConfig) -> Activation:
    match config.hidden_act:
        case "silu":
            return SWIGLU
        case "gelu_pytorch_tanh":
            return GEGLU
        case "situ":  # Kimi K3's: SwiGLU with soft caps.
            gate_cap, up_cap = (getattr(config, f"activation_situ_{name}", None) for name in ("beta", "linear_beta"))
            return Activation(gate_cap=float(gate_cap or 1), up_cap=float(up_cap or 0))
    raise StartupError(f"the activation {config.hidden_act!r} is not supported; silu, gelu_pytorch_tanh and situ are")


def check_activation(config: PreTrainedConfig) -> None:
    if config.hidden_act != "silu":
        raise StartupError(f"the activation {config.hidden_act!r} is not supported; silu is")
