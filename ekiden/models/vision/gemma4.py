"""Gemma 4: a ViT made of Gemma's own blocks, with 2D RoPE, whose patches are averaged into tokens."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig

from ekiden.core.errors import StartupError
from ekiden.kernels.vision.attention import attend_patches
from ekiden.kernels.vision.linear import Merge
from ekiden.kernels.vision.pool import Pooling
from ekiden.kernels.vision.rope import HeadNorm, rotate_patches
from ekiden.models.model import ImageFormat
from ekiden.models.shards import Expected, Part, Shape, Shard
from ekiden.models.vision.gemma4_resizer import BudgetResizer, most_tokens
from ekiden.models.vision.layers import Block, ClippedGemm, Dense, Gemm, Merger, PatchNorm
from ekiden.models.vision.patches import PatchBatch, PatchShape
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights

_ROOT = "vision_tower"
_BOUNDS = "input_min", "input_max", "output_min", "output_max"


@dataclass(frozen=True, kw_only=True)
class SandwichBlock(Block):
    """A block that also normalises its heads, and the outputs of attention and of the MLP."""

    head_norm: HeadNorm
    post_attention_norm: PatchNorm
    post_mlp_norm: PatchNorm
    _MERGE: ClassVar[Merge] = "replace"

    def __call__(self, x: torch.Tensor, batch: PatchBatch, cos_sin: torch.Tensor | None) -> None:
        assert cos_sin is not None
        packed = batch.packed
        qkv = self.qkv(self.attention_norm(x, packed), packed)
        rotate_patches(qkv, cos_sin, packed, self.head_norm)
        update = self.out(attend_patches(qkv, self.heads, batch.segments[0], scaled=False), packed)
        self.post_attention_norm(update, packed, residual=x)
        del qkv, update
        self.post_mlp_norm(self.down(self._widen(x, packed), packed), packed, residual=x)


def gemma4_format(config: PreTrainedConfig) -> ImageFormat:
    if config.text_config.use_bidirectional_attention != "vision":
        return ImageFormat()
    return ImageFormat(two_way_tokens=most_tokens(_shape(config.vision_config)), two_way_without_window=False)


def gemma4(config: PreTrainedConfig, weights: Weights, settings: Mapping[str, Any], max_tokens: int | None) -> Tower:
    vision = config.vision_config
    width, size, learned = vision.hidden_size, vision.patch_size, vision.position_embedding_size
    if (
        vision.num_key_value_heads != vision.num_attention_heads
        or vision.num_attention_heads * vision.head_dim != width
    ):
        raise StartupError("a vision tower whose queries, keys or values differ from it in width is not supported")
    if vision.head_dim % 8:
        raise StartupError(
            f"a vision tower with heads of {vision.head_dim} is not supported: they must be multiples of 8"
        )
    shape = _shape(vision)
    stem = Part(
        (width, 3 * size**2),
        {f"{_ROOT}.patch_embedder.input_proj.weight": Expected((width, 3 * size**2))},
        lambda by_pixel: by_pixel.view(width, -1, 3).transpose(1, 2).flatten(1),
    )
    positions = weights.take({f"{_ROOT}.patch_embedder.position_embedding_table": (2, learned, width)})
    blocks = [_block(vision, weights, f"{_ROOT}.encoder.layers.{index}") for index in range(vision.num_hidden_layers)]
    standardization = None
    if vision.standardize:
        stored = dict.fromkeys([f"{_ROOT}.std_bias", f"{_ROOT}.std_scale"], (width,))
        standardization = weights.take(stored, dtype=torch.float32).view(2, width)
    merger = Merger(
        None,
        [Dense(weights, "embed_vision.embedding_projection", (config.text_config.hidden_size, width), bias=False)],
        Pooling(vision.rms_norm_eps, gain=width**0.5, standardization=standardization),
    )
    return Tower(
        weights,
        BudgetResizer(settings, shape, max_tokens),
        shape,
        Gemm(weights.take_parts([stem], aligned_rows=True)),
        blocks,
        [(len(blocks) - 1, merger)],
        positions.flatten(0, 1),
        rope_theta=vision.rope_parameters["rope_theta"],
        signed_pixels=True,
    )


def _shape(vision: PreTrainedConfig) -> PatchShape:
    return PatchShape(vision.patch_size, vision.pooling_kernel_size, vision.position_embedding_size, axial=True)


def _block(vision: PreTrainedConfig, weights: Weights, name: str) -> SandwichBlock:
    width, inner, head_dim = vision.hidden_size, vision.intermediate_size, vision.head_dim
    # A stored head rotates its first half with the column and its second with the row, and pairs values within each.
    # Queries and keys are put in the kernel's order, which changes no score.
    order = np.arange(width).reshape(-1, 2, 2, head_dim // 4)[:, ::-1].transpose(0, 2, 1, 3).ravel().tolist()
    rotated, head = Shard((width, width), order), Shard((head_dim,), order[:head_dim])

    def norm(module: str) -> PatchNorm:
        return PatchNorm(weights, f"{name}.{module}_layernorm", width, vision.rms_norm_eps, centred=False)

    def linear(modules: Mapping[str, Shape | Shard], activation: str = "none") -> Gemm:
        stored = {f"{name}.{module}_proj.linear.weight": shape for module, shape in modules.items()}
        weight = weights.take(stored, aligned_rows=True)
        if not vision.use_clipped_linears:
            return Gemm(weight, None, activation)
        bounds = weights.take_parts([_bounds(f"{name}.{module}_proj", weights.dtype) for module in modules])
        return ClippedGemm(weight, bounds, activation)

    gammas = weights.take({f"{name}.self_attn.{part}_norm.weight": head for part in "qk"})
    return SandwichBlock(
        vision.num_attention_heads,
        norm("input"),
        linear({"self_attn.q": rotated, "self_attn.k": rotated, "self_attn.v": (width, width)}),
        linear({"self_attn.o": (width, width)}),
        norm("pre_feedforward"),
        linear({"mlp.up": (inner, width)}),
        linear({"mlp.down": (width, inner)}),
        linear({"mlp.gate": (inner, width)}, vision.hidden_activation),
        head_norm=HeadNorm(gammas.view(2, head_dim), vision.rms_norm_eps),
        post_attention_norm=norm("post_attention"),
        post_mlp_norm=norm("post_feedforward"),
    )


def _bounds(module: str, dtype: torch.dtype) -> Part:
    """A clipped linear layer's row of bounds. One that was never set is infinite, which no loaded weight may be."""

    def make(*bounds: torch.Tensor) -> torch.Tensor:
        row = torch.stack([bound.float().reshape(()) for bound in bounds])[None]
        return row.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)

    return Part((1, len(_BOUNDS)), {f"{module}.{bound}": Expected((), squeezed=True) for bound in _BOUNDS}, make)
