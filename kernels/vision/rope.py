"""2D RoPE for a vision tower, after an RMSNorm of each head if it has one. A patch is computed alone, in one order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch
from ekiden.kernels.vision.packed import Packed


class HeadNorm(NamedTuple):
    """An RMSNorm of each head of the queries, the keys and the values."""

    gammas: torch.Tensor  # [2, a head's width], for queries and for keys. Values have none.
    eps: float


def rotate_patches(qkv: torch.Tensor, cos_sin: torch.Tensor, packed: Packed, norm: HeadNorm | None = None) -> None:
    """Rotate queries and keys in place. `cos_sin` has each patch's cosines, then its sines, and is a head wide."""
    rotate_patches_triton(qkv, cos_sin, packed, norm) if qkv.is_cuda else rotate_patches_torch(qkv, cos_sin, norm)


def rotate_patches_torch(qkv: torch.Tensor, cos_sin: torch.Tensor, norm: HeadNorm | None = None) -> None:
    heads = qkv.unflatten(1, (3, -1, cos_sin.shape[1]))
    if norm:
        heads[:] = norm_torch(heads, torch.nn.functional.pad(norm.gammas, (0, 0, 0, 1), value=1)[:, None], norm.eps)
    low, high = heads[:, :2].chunk(2, dim=3)
    cos, sin = cos_sin[:, None, None].chunk(2, dim=3)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def rotate_patches_triton(
    qkv: torch.Tensor, cos_sin: torch.Tensor, packed: Packed, norm: HeadNorm | None = None
) -> None:
    rows, head_dim = cos_sin.shape
    heads, (gammas, eps) = qkv.shape[1] // 3 // head_dim, norm or (None, 0.0)
    _rotate_patches[(rows,)](
        qkv, cos_sin, gammas, packed.real_tokens, rows // packed.tokens, eps, heads, head_dim,
        triton.next_power_of_2((3 if norm else 2) * heads), triton.next_power_of_2(head_dim // 2),
        **launch_options(qkv.device),
    )  # fmt: skip


@triton.jit
def _rotate_patches(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    gammas: tl.tensor,
    real_tokens: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    EPS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    half: tl.constexpr = HEAD_DIM // 2
    row, rows = tl.program_id(0).to(tl.int64), tl.load(real_tokens) * ROWS_PER_TOKEN
    await_inputs(OVERLAP)
    if row < rows:
        head, lane = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE_HALF)[None, :]
        head_ptrs = qkv + (row * 3 * HEADS + head) * HEAD_DIM + lane
        qk_mask = (head < 2 * HEADS) & (lane < half)
        mask = qk_mask if gammas is None else (head < 3 * HEADS) & (lane < half)
        cos = tl.load(cos_sin + row * HEAD_DIM + lane, lane < half)
        sin = tl.load(cos_sin + row * HEAD_DIM + half + lane, lane < half)
        low = tl.load(head_ptrs, mask, other=0.0).to(tl.float32)
        high = tl.load(head_ptrs + half, mask, other=0.0).to(tl.float32)
        if gammas is not None:
            scale = norm_scale(tl.sum(low * low + high * high, axis=1, keep_dims=True) / HEAD_DIM + EPS)
            gamma_ptrs = gammas + head // HEADS * HEAD_DIM + lane
            low *= scale * tl.load(gamma_ptrs, qk_mask, other=1.0).to(tl.float32)
            high *= scale * tl.load(gamma_ptrs + half, qk_mask, other=1.0).to(tl.float32)
            cos, sin = tl.where(qk_mask, cos, 1.0), tl.where(qk_mask, sin, 0.0)
        tl.store(head_ptrs, low * cos - high * sin, mask)
        tl.store(head_ptrs + half, high * cos + low * sin, mask)
