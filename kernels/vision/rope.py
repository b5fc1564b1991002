"""2D RoPE for a vision tower. Each output depends on one pair of values, so it is batch-invariant."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.vision.packed import Packed


def rotate_patches(qkv: torch.Tensor, cos_sin: torch.Tensor, packed: Packed) -> None:
    """Rotate queries and keys in place. `cos_sin` has each patch's cosines, then its sines, and is a head wide."""
    rotate_patches_triton(qkv, cos_sin, packed) if qkv.is_cuda else rotate_patches_torch(qkv, cos_sin)


def rotate_patches_torch(qkv: torch.Tensor, cos_sin: torch.Tensor) -> None:
    low, high = qkv[:, : qkv.shape[1] // 3 * 2].unflatten(1, (-1, cos_sin.shape[1])).chunk(2, dim=2)
    cos, sin = cos_sin.unsqueeze(1).chunk(2, dim=2)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def rotate_patches_triton(qkv: torch.Tensor, cos_sin: torch.Tensor, packed: Packed) -> None:
    rows, head_dim = cos_sin.shape
    heads = qkv.shape[1] // 3 // head_dim
    _rotate_patches[(rows,)](
        qkv, cos_sin, packed.real_tokens, rows // packed.tokens, heads, head_dim,
        triton.next_power_of_2(2 * heads), triton.next_power_of_2(head_dim // 2), **launch_options(qkv.device),
    )  # fmt: skip


@triton.jit
def _rotate_patches(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    real_tokens: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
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
        qk_ptrs = qkv + (row * 3 * HEADS + head) * HEAD_DIM + lane
        mask = (head < 2 * HEADS) & (lane < half)
        cos = tl.load(cos_sin + row * HEAD_DIM + lane, lane < half)
        sin = tl.load(cos_sin + row * HEAD_DIM + half + lane, lane < half)
        low, high = tl.load(qk_ptrs, mask).to(tl.float32), tl.load(qk_ptrs + half, mask).to(tl.float32)
        tl.store(qk_ptrs, low * cos - high * sin, mask)
        tl.store(qk_ptrs + half, high * cos + low * sin, mask)
