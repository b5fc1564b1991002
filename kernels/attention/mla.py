"""Multi-head latent attention (MLA) with absorbed weights: all heads share the cached latents as keys and values.

Prefill and decode use the same kernel. It is batch-invariant as paged.py is: a token's softmax runs over fixed segments
that fold in order. Under DSA, the segments are those of the token's selected positions. The torch form computes each
token alone.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import GpuAttentionMetadata
from ekiden.kernels.attention.paged import SEGMENT, Shape, empty_state, finish, fold, fold_parts
from ekiden.kernels.launch import await_inputs, launch_options

_HEAD_ROWS = 16


class LatentQueries(NamedTuple):
    """MLA's queries: the part absorbed into the latent space, the RoPE part, and the softmax scale."""

    latent: torch.Tensor  # [tokens, heads, the latent's width]
    rotary: torch.Tensor  # [tokens, heads, the rotary key's width], which may be a view.
    scale: float


def mla_attention(
    queries: LatentQueries,
    pages: LatentPages,
    places: TokenPlaces,
    metadata: GpuAttentionMetadata | None,
    selection: torch.Tensor | None,
) -> torch.Tensor:
    """Run MLA over the KV cache, and return [tokens, heads, the latent's width].

    `selection` is DSA's, [tokens, top k]: the positions that each token attends to, as far as it has that many.
    """
    if metadata:
        return mla_attention_triton(queries, pages, places, metadata, selection)
    out, full_queries = torch.empty_like(queries.latent), torch.cat(queries[:2], dim=2).float()
    for token, (row, position) in enumerate(zip(places.rows.tolist(), places.positions.tolist(), strict=True)):
        key_positions = torch.arange(position + 1) if selection is None else selection[token, : position + 1]
        slots = places.block_table[row, key_positions // places.page_size], key_positions % places.page_size
        keys = torch.cat([pages.latents[slots], pages.rotary[slots]], dim=1).float()[None, None]
        query = full_queries[token].clone()[None, None]  # A copy is aligned alike wherever the token lay.
        attended = torch.nn.functional.scaled_dot_product_attention(query, keys, keys, scale=queries.scale)
        out[token] = attended[0, 0, :, : out.shape[2]]
    return out


def mla_attention_triton(
    queries: LatentQueries,
    pages: LatentPages,
    places: TokenPlaces,
    metadata: GpuAttentionMetadata,
    selection: torch.Tensor | None,
) -> torch.Tensor:
    """Launch the MLA kernel. With a selection, the metadata's parts must index into it. Tiles go token by token."""
    (tokens, heads, width), rotary, out = queries.latent.shape, queries.rotary, torch.empty_like(queries.latent)
    shape = Shape(
        places.block_table.stride(0), pages.latents.stride(0), places.page_size, heads, heads, width,
        triton.next_power_of_2(width), math.log2(math.e) * queries.scale,
    )  # fmt: skip
    top_k, split, options = (
        0 if selection is None else selection.shape[1],
        len(metadata.first_parts),
        launch_options(out.device),
    )
    last_keys = places.positions.clamp(max=top_k - 1) if top_k else places.positions

    def launch(programs: int, parts: torch.Tensor | None) -> None:
        _attend[triton.cdiv(heads, _HEAD_ROWS), programs](
            *queries[:2], pages.latents, pages.rotary, places.block_table, places.rows, last_keys, selection, parts,
            metadata.first_parts, metadata.partials, out, split, shape, *rotary.stride()[:2], rotary.shape[2], top_k,
            _HEAD_ROWS, 32 if out.itemsize == 2 else 16, max(16, triton.next_power_of_2(rotary.shape[2])),
            num_warps=4, num_stages=4 if top_k else 3, **options,
        )  # fmt: skip

    if split:
        launch(max(3 * split, min(32 * split, 256)), metadata.parts)
        fold_parts(metadata, last_keys, out, shape)
    if tokens > split or len(metadata.tiles):
        launch(tokens, None)
    return out


@triton.jit
def _attend_segment(
    queries: tl.tuple,
    latents: tl.tensor,
    rotary: tl.tensor,
    blocks: tl.tensor,
    selected: tl.tensor,
    start: int,
    length: int,
    SHAPE: tl.constexpr,
    ROTARY: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The online softmax over one segment of the context, or of the `selected` positions."""
    lane, rotary_lane = tl.arange(0, SHAPE.padded_dim)[None, :], tl.arange(0, queries[1].shape[1])[None, :]
    acc, row_max, row_sum = empty_state(queries[0].shape[0], SHAPE.padded_dim)
    for first in range(start, tl.minimum(start + SEGMENT, length), KEYS):
        present = first + tl.arange(0, KEYS) < length
        if selected is None:
            page = tl.load(blocks + first // SHAPE.page).to(tl.int64) * SHAPE.block_stride
            slot = first % SHAPE.page + tl.arange(0, KEYS)[:, None]
        else:
            position = tl.load(selected + tl.minimum(first + tl.arange(0, KEYS), length - 1)).to(tl.uint32)
            page = tl.load(blocks + position // SHAPE.page).to(tl.int64)[:, None] * SHAPE.block_stride
            slot = (position % SHAPE.page).to(tl.int32)[:, None]
        latent_mask = lane < SHAPE.head_dim
        if selected is None:  # A later token's NaN would survive its weight of 0. A list repeats its last key instead.
            latent_mask = latent_mask & present[:, None]
        values = tl.load(latents + page + (slot * SHAPE.head_dim + lane), latent_mask, other=0.0)
        rope_keys = tl.load(rotary + page + (slot * ROTARY + rotary_lane), rotary_lane < ROTARY, other=0.0)
        scores = tl.dot(queries[1], rope_keys.T, tl.dot(queries[0], values.T, input_precision="ieee"), "ieee")
        scores = tl.where(present[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1) * SHAPE.scale)
        weights, decay = tl.exp2(tl.fma(scores, SHAPE.scale, -new_max[:, None])), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, tl.fma(row_sum, decay, tl.sum(weights, axis=1))
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], "ieee")
    return acc, row_max, row_sum


@triton.jit(do_not_specialize=["split"])
def _attend(
    latent_queries: tl.tensor,
    rotary_queries: tl.tensor,
    latents: tl.tensor,
    rotary: tl.tensor,
    block_table: tl.tensor,
    rows: tl.tensor,
    last_keys: tl.tensor,
    selection: tl.tensor,
    parts: tl.tensor,
    first_parts: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    split: int,
    SHAPE: tl.constexpr,
    ROTARY_TOKEN: tl.constexpr,
    ROTARY_HEAD: tl.constexpr,
    ROTARY: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    TILE_ROTARY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Attend for `ROWS` heads.

    With `parts`, a program takes segments of the tokens that are split (split-KV). Without, it takes its own token
    whole, unless that is one of those.
    """
    head = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    lane, rotary_lane = tl.arange(0, SHAPE.padded_dim)[None, :], tl.arange(0, TILE_ROTARY)[None, :]
    head_mask = head < SHAPE.heads
    mask = head_mask[:, None] & (lane < SHAPE.head_dim)
    await_inputs(OVERLAP)
    if parts is None:
        is_split = tl.load(first_parts + tl.program_id(1), tl.program_id(1) < split, other=-1) >= 0
        count = tl.where(is_split, 0, tl.num_programs(1))
    else:
        count = tl.load(parts)
    for index in range(tl.program_id(1), count, tl.num_programs(1)):
        token = tl.cast(index if parts is None else tl.load(parts + 4 + index * 4), tl.int64)
        blocks, length = block_table + tl.load(rows + token) * SHAPE.table_stride, tl.load(last_keys + token) + 1
        selected = None if selection is None else selection + token * TOP_K
        offsets = (token * SHAPE.heads + head)[:, None] * SHAPE.head_dim + lane
        rope_ptrs = rotary_queries + token * ROTARY_TOKEN + head[:, None] * ROTARY_HEAD + rotary_lane
        queries = (
            tl.load(latent_queries + offsets, mask, other=0.0),
            tl.load(rope_ptrs, head_mask[:, None] & (rotary_lane < ROTARY), other=0.0),
        )
        if parts is None:
            state = empty_state(ROWS, SHAPE.padded_dim)
            for start in range(0, length, SEGMENT):
                state = fold(
                    state,
                    _attend_segment(queries, latents, rotary, blocks, selected, start, length, SHAPE, ROTARY, KEYS),
                )
            tl.store(out + offsets, finish(state), mask)
        else:
            slot = tl.load(parts + 7 + index * 4)
            start = (slot - tl.load(first_parts + token)) * SEGMENT
            state = _attend_segment(queries, latents, rotary, blocks, selected, start, length, SHAPE, ROTARY, KEYS)
            partial = partials + (slot * SHAPE.heads + head).to(tl.int64) * (SHAPE.head_dim + 4)
            tl.store(partial[:, None] + lane, state[0], mask)
            tl.store(partial + SHAPE.head_dim, state[1], head_mask)
            tl.store(partial + SHAPE.head_dim + 1, state[2], head_mask)
