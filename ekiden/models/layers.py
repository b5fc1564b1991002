"""The layers that models are made of."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.activation import gate
from ekiden.kernels.attention import AttentionPlan, attend
from ekiden.kernels.matmul import library_is_stable, library_rows, matmul, pack
from ekiden.kernels.norm import add_norm
from ekiden.kernels.paging import KVPages, TokenPlaces
from ekiden.kernels.rope import HeadNorm, rotate_and_cache
from ekiden.models.weights import Weights


class ImageTokens(NamedTuple):
    indexes: torch.Tensor  # Into the batch.
    embeddings: torch.Tensor  # [levels, tokens, the model's width]


@dataclass(frozen=True)
class Batch:
    """One step's tokens, of any number of sequences, end to end."""

    places: TokenPlaces
    attention: AttentionPlan
    angles: torch.Tensor  # [tokens, head width], of the rotary embedding.
    images: ImageTokens | None = None
    near_end: torch.cuda.Event | None = None  # To record when about a layer's work is left.


class Heads(NamedTuple):
    queries: int
    kv: int
    width: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Heads":
        width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        heads = cls(config.num_attention_heads, config.num_key_value_heads, width)
        if heads.queries % heads.kv or heads.group > 64 or width % 8 or not 16 <= width <= 256:
            raise StartupError(
                f"{heads.queries} heads of width {width} on {heads.kv} KV heads are not supported: the width must be a "
                "multiple of 8 from 16 to 256, and each KV head must serve the same number of heads, at most 64"
            )
        return heads

    @property
    def group(self) -> int:
        return self.queries // self.kv


class Linear:
    """With `gating`, the first half of the outputs gates the second."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None = None, gating: bool = False) -> None:
        self.weight, self._bias, self._gating = pack(weight), bias, gating
        self.library_rows: Collection[int] = ()

    @classmethod
    def fused(
        cls, weights: Weights, inputs: int, outputs: Mapping[str, int], bias: bool, gating: bool = False
    ) -> "Linear":
        """Several of the checkpoint's projections as one."""
        weight = weights.take({f"{name}.weight": (width, inputs) for name, width in outputs.items()})
        biases = weights.take({f"{name}.bias": (width,) for name, width in outputs.items()}) if bias else None
        return cls(weight, biases, gating)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        library = x.shape[0] in self.library_rows
        if self._bias is None:
            return matmul(x, self.weight, gating=self._gating, library=library)
        out = matmul(x, self.weight, library=library).add_(self._bias)
        return gate(out) if self._gating else out


def prefer_library(linears: Iterable[Linear], row_counts: range) -> int:
    """Use the matrix library at these row counts where it keeps bits stable. Returns how many shapes it fails."""
    agreed: dict[torch.Size, Collection[int]] = {}
    for linear in linears:
        weight = linear.weight
        if weight.shape not in agreed:
            if weight.is_cuda:
                agreed[weight.shape] = library_rows(weight, row_counts)
                if len(agreed[weight.shape]) < len(row_counts):
                    linear(weight.new_zeros(row_counts[0], weight.shape[1]))  # Compiles what runs in its place.
            else:
                agreed[weight.shape] = row_counts if library_is_stable(weight) else ()
        linear.library_rows = agreed[weight.shape]
    return sum(len(rows) < len(row_counts) for rows in agreed.values())


class Norm:
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str) -> None:
        self._weight = weights.take({f"{name}.weight": (config.hidden_size,)})
        self._eps = config.rms_norm_eps

    def __call__(self, residual: torch.Tensor, update: torch.Tensor | None) -> torch.Tensor:
        """Adds `update` to `residual` first."""
        return add_norm(residual, update, self._weight, self._eps)


class Attention:
    def __init__(
        self, config: PreTrainedConfig, weights: Weights, name: str, *, qkv_bias: bool, out_bias: bool, head_norm: bool
    ) -> None:
        heads = Heads.of(config)
        wide, narrow = heads.queries * heads.width, heads.kv * heads.width
        widths = {f"{name}.q_proj": wide, f"{name}.k_proj": narrow, f"{name}.v_proj": narrow}
        self._qkv = Linear.fused(weights, config.hidden_size, widths, qkv_bias)
        self._out = Linear.fused(weights, wide, {f"{name}.o_proj": config.hidden_size}, out_bias)
        self.linears = self._qkv, self._out
        self._norm = None
        if head_norm:
            query, key = (weights.take({f"{name}.{part}_norm.weight": (heads.width,)}) for part in "qk")
            self._norm = HeadNorm(query, key, config.rms_norm_eps)

    def write_cache(self, x: torch.Tensor, batch: Batch, pages: KVPages) -> torch.Tensor:
        """Returns the queries."""
        return rotate_and_cache(self._qkv(x), batch.angles, self._norm, pages, batch.places)

    def __call__(self, x: torch.Tensor, batch: Batch, pages: KVPages) -> torch.Tensor:
        return self._out(attend(self.write_cache(x, batch, pages), pages, batch.places, batch.attention))


class GatedMlp:
    def __init__(self, config: PreTrainedConfig, weights: Weights, name: str, *, bias: bool) -> None:
        if config.hidden_act != "silu":
            raise StartupError(f"the activation {config.hidden_act!r} is not supported; silu is")
        hidden, inner = config.hidden_size, config.intermediate_size
        self._up = Linear.fused(
            weights, hidden, {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}, bias, gating=True
        )
        self._down = Linear.fused(weights, inner, {f"{name}.down_proj": hidden}, bias)
        self.linears = self._up, self._down

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._down(self._up(x))
