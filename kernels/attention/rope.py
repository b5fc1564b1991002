"""Fused QK norm, RoPE and KV cache write, from the output of the QKV projection.

Each head of each token is computed alone, so it is batch-invariant.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces, is_finite, store_cached
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale, norm_torch


class HeadNorm(NamedTuple):
    """The weights of QK norm: an RMSNorm over each head of the queries and of the keys."""

    query: torch.Tensor
    key: torch.Tensor
    eps: float
    values: bool = False  # Whether the values' heads are normed too, with no weight.


def rotate_and_cache(
    qkv: torch.Tensor, cos_sin: torch.Tensor, norm: HeadNorm | None, pages: KVPages, places: TokenPlaces, span: int
) -> torch.Tensor:
    """Apply QK norm and RoPE, write keys and values to the KV cache, and return the queries.

    The queries are [tokens, heads, head dim]. `cos_sin` holds each token's cosines, then its sines. `qkv` may be some
    columns of a wider matrix. If `pages` has no heads, it holds only queries. The halves of a head's first `span`
    values form the first pairs. So do the halves of the rest, whose angles are 0.
    """
    return (rotate_and_cache_triton if qkv.is_cuda else rotate_and_cache_torch)(qkv, cos_sin, norm, pages, places, span)


def rotate_and_cache_torch(
    qkv: torch.Tensor, cos_sin: torch.Tensor, norm: HeadNorm | None, pages: KVPages, places: TokenPlaces, span: int
) -> torch.Tensor:
    _, kv_heads, _, head_dim = pages.keys.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    qk, values = qkv.float().unflatten(1, (-1, head_dim)).tensor_split([heads + kv_heads], dim=1)
    if norm:
        queries, keys = qk.tensor_split([heads], dim=1)
        values = norm_torch(values, torch.ones(()), norm.eps) if norm.values else values
        qk = torch.cat([norm_torch(queries, norm.query, norm.eps), norm_torch(keys, norm.key, norm.eps)], dim=1)
    cos, sin = (part[..., : span // 2] for part in cos_sin.unsqueeze(1).chunk(2, dim=-1))
    low, high, rest = qk.tensor_split([span // 2, span], dim=-1)
    rotated = torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(qkv.dtype)
    queries, keys = rotated.tensor_split([heads], dim=1)
    for cache, new in (pages.keys, keys), (pages.values, values.to(qkv.dtype)):
        places.write(cache.transpose(1, 2), new)
    return queries


def rotate_and_cache_triton(
    qkv: torch.Tensor, cos_sin: torch.Tensor, norm: HeadNorm | None, pages: KVPages, places: TokenPlaces, span: int
) -> torch.Tensor:
    _, kv_heads, page_size, head_dim = pages.keys.shape
    all_heads = qkv.shape[1] // head_dim
    queries = qkv.new_empty(len(qkv), all_heads - 2 * kv_heads, head_dim)
    _rotate_and_cache[len(qkv), triton.cdiv(all_heads, 16)](
        qkv, cos_sin, queries, *pages, places.block_table, places.rows, places.positions,
        *(norm or (None, None, 0.0, False)), qkv.stride(0), places.block_table.stride(0), *pages.keys.stride()[:2],
        page_size, queries.shape[1], kv_heads, head_dim, span, 16, triton.next_power_of_2(head_dim // 2),
        **launch_options(qkv.device),
    )  # fmt: skip
    return queries


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    cos_sin: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    query_gamma: tl.tensor,
    key_gamma: tl.tensor,
    EPS: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    PAGE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    SPAN: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    TILE_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    half: tl.constexpr = HEAD_DIM // 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    pair = tl.arange(0, TILE_HALF)[None, :]
    in_head, lower, upper = pair < half, pair, pair + half
    if SPAN < HEAD_DIM:
        lower = tl.where(pair < SPAN // 2, pair, pair + SPAN // 2)
        upper = tl.where(pair < SPAN // 2, pair + SPAN // 2, pair + half)
    mask = in_head & (head < HEADS + 2 * KV_HEADS)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    position = tl.load(positions + token)
    block = tl.load(block_table + tl.load(rows + token) * TABLE_STRIDE + position // PAGE).to(tl.int64)
    cos = tl.load(cos_sin + token * HEAD_DIM + pair, in_head)
    sin = tl.load(cos_sin + token * HEAD_DIM + half + pair, in_head)
    if query_gamma is not None:
        gamma_low = tl.where(is_query, tl.load(query_gamma + lower, in_head), tl.load(key_gamma + lower, in_head))
        gamma_high = tl.where(is_query, tl.load(query_gamma + upper, in_head), tl.load(key_gamma + upper, in_head))
    await_inputs(OVERLAP)

    source = qkv + token * QKV_STRIDE + head * HEAD_DIM
    raw_low = tl.load(source + lower, mask, other=0.0).to(tl.float32)
    raw_high = tl.load(source + upper, mask, other=0.0).to(tl.float32)
    low, high = raw_low, raw_high
    if query_gamma is not None:
        scale = norm_scale(tl.sum(low * low + high * high, axis=1, keep_dims=True) / HEAD_DIM + EPS)
        low, high = low * scale * gamma_low.to(tl.float32), high * scale * gamma_high.to(tl.float32)
        if NORMS_VALUES:
            raw_low, raw_high = raw_low * scale, raw_high * scale

    # Attention can hide a later token's NaN key, but not its NaN value: 0 x NaN. So the key stands in for the value.
    is_key = ~is_query & ~is_value
    value_low = tl.load(source + KV_HEADS * HEAD_DIM + lower, in_head & is_key, other=0.0).to(tl.float32)
    value_high = tl.load(source + KV_HEADS * HEAD_DIM + upper, in_head & is_key, other=0.0).to(tl.float32)
    is_sound = is_finite(value_low) & is_finite(value_high)
    if NORMS_VALUES:
        is_sound &= is_finite(tl.sum(value_low * value_low + value_high * value_high, axis=1, keep_dims=True))
    low = tl.where(is_sound, low, float("nan"))
    raw_low, raw_high = tl.where(is_finite(raw_low), raw_low, 0.0), tl.where(is_finite(raw_high), raw_high, 0.0)
    slot = block * BLOCK_STRIDE + position % PAGE * HEAD_DIM
    key_ptrs = keys + slot + (head - HEADS) * HEAD_STRIDE
    value_ptrs = values + slot + (head - HEADS - KV_HEADS) * HEAD_STRIDE
    rotated = (low * cos - high * sin).to(qkv.dtype.element_ty), (high * cos + low * sin).to(qkv.dtype.element_ty)
    query_ptrs = queries + (token * HEADS + head) * HEAD_DIM
    cache_ptrs = tl.where(is_value, value_ptrs, key_ptrs)
    for side in tl.static_range(2):
        lane = upper if side else lower
        tl.store(query_ptrs + lane, rotated[side], mask & is_query)
        raw = (raw_high if side else raw_low).to(qkv.dtype.element_ty)
        store_cached(cache_ptrs + lane, tl.where(is_value, raw, rotated[side]), mask & ~is_query)
