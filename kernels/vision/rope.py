"""Rotates patches' queries and keys in place. Each output depends on one pair of values, so its bits are stable."""

import torch
import triton
import triton.language as tl

from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.vision.packed import Packed


def rotate_patches(qkv: torch.Tensor, angles: torch.Tensor, packed: Packed) -> None:
    """`angles` holds each patch's cosines, then its sines, and is as wide as a head."""
    rotate_patches_triton(qkv, angles, packed) if qkv.is_cuda else rotate_patches_torch(qkv, angles)


def rotate_patches_torch(qkv: torch.Tensor, angles: torch.Tensor) -> None:
    low, high = qkv[:, : qkv.shape[1] // 3 * 2].unflatten(1, (-1, angles.shape[1])).chunk(2, dim=2)
    cos, sin = angles.unsqueeze(1).chunk(2, dim=2)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin


def rotate_patches_triton(qkv: torch.Tensor, angles: torch.Tensor, packed: Packed) -> None:
    rows, width = angles.shape
    heads = qkv.shape[1] // 3 // width
    _rotate_patches[(rows,)](
        qkv, angles, packed.real_tokens, rows // packed.tokens, heads, width,
        triton.next_power_of_2(2 * heads), triton.next_power_of_2(width // 2), **launch_options(qkv.device),
    )  # fmt: skip


@triton.jit
def _rotate_patches(
    qkv: tl.tensor,
    angles: tl.tensor,
    real_tokens: tl.tensor,
    ROWS_PER_TOKEN: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    half: tl.constexpr = WIDTH // 2
    row, rows = tl.program_id(0).to(tl.int64), tl.load(real_tokens) * ROWS_PER_TOKEN
    await_inputs(OVERLAP)
    if row < rows:
        head, lane = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, TILE_HALF)[None, :]
        at = qkv + (row * 3 * HEADS + head) * WIDTH + lane
        inside = (head < 2 * HEADS) & (lane < half)
        cos = tl.load(angles + row * WIDTH + lane, lane < half)
        sin = tl.load(angles + row * WIDTH + half + lane, lane < half)
        low, high = tl.load(at, inside).to(tl.float32), tl.load(at + half, inside).to(tl.float32)
        tl.store(at, low * cos - high * sin, inside)
        tl.store(at + half, high * cos + low * sin, inside)
