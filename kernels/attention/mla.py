"""Multi-head latent attention (MLA) with absorbed weights: all heads share the cached latents as keys and values.

It is batch-invariant as paged.py is: a token's softmax runs over fixed segments that fold in order. Under DSA, the
segments are those of the token's selected positions. Every sum is a `tl.dot`, whose order does not depend on the tile,
so a prompt can take many tokens at a time and a stream one. The torch form computes each token alone.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention import mla_hopper
from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces, widen
from ekiden.kernels.attention.metadata import TILE_ROWS, GpuAttentionMetadata, tile_tokens
from ekiden.kernels.attention.paged import FEW_TOKENS, fold_parts
from ekiden.kernels.attention.softmax import PART, SEGMENT, Shape, empty_state, finish, fold, weigh
from ekiden.kernels.launch import await_inputs, has_hoppers_shared_memory, launch_options

_FEW_ROWS = 16


class _Tile(NamedTuple):
    """What a program takes at a time. Its rows are the heads of several tokens, or some heads of one."""

    rows: int
    tokens: int
    head_tiles: int
    keys: int
    rotary: int  # The rotary key's width, and that padded.
    padded_rotary: int
    top_k: int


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
    slices: int = 1,
) -> torch.Tensor:
    """Run MLA over the KV cache, and return [tokens, heads, the latent's width].

    `selection` is DSA's, [tokens, top k]: the positions that each token attends to, as far as it has that many.
    The torch form takes the heads of each of these `slices` apart, as a library's bits depend on the shape.
    """
    if metadata:
        return mla_attention_triton(queries, pages, places, metadata, selection)
    out, full_queries = torch.empty_like(queries.latent), torch.cat(queries[:2], dim=2).float()
    for token, (row, position) in enumerate(zip(places.rows.tolist(), places.positions.tolist(), strict=True)):
        key_positions = torch.arange(position + 1) if selection is None else selection[token, : position + 1]
        slots = places.block_table[row, key_positions // places.page_size], key_positions % places.page_size
        keys = torch.cat([pages.latents[slots].float(), pages.rotary[slots].float()], dim=1).expand(slices, 1, -1, -1)
        query = full_queries[token].clone().unflatten(0, (slices, 1, -1))  # A copy is aligned alike wherever it lay.
        attended = torch.nn.functional.scaled_dot_product_attention(query, keys, keys, scale=queries.scale)
        out[token] = attended.flatten(0, 2)[:, : out.shape[2]]
    return out


def mla_attention_triton(
    queries: LatentQueries,
    pages: LatentPages,
    places: TokenPlaces,
    metadata: GpuAttentionMetadata,
    selection: torch.Tensor | None,
) -> torch.Tensor:
    """Launch the MLA kernel. The metadata's parts must have one token each, and index into any selection."""
    (_, heads, width), (latent, rotary, _), out = queries.latent.shape, queries, torch.empty_like(queries.latent)
    if pages.latents.itemsize == 1 and out.itemsize == 2:  # As in paged.py, but the kernel has no registers for it.
        latent, rotary = latent.half(), rotary.half()
    shape = Shape(
        places.block_table.stride(0), pages.latents.stride(0), places.page_size, heads, heads, width,
        triton.next_power_of_2(width), math.log2(math.e) * queries.scale, on_gpu=out.is_cuda,
    )  # fmt: skip
    top_k, split = 0 if selection is None else selection.shape[1], len(metadata.first_parts)
    last_keys = places.positions.clamp(max=top_k - 1) if top_k else places.positions
    is_roomy = out.itemsize == 2 and has_hoppers_shared_memory(out.device)  # For two pages of keys beside 64 rows.

    def launch(work: torch.Tensor, items: int, item_tokens: int, is_split: bool) -> None:
        """Take the parts or the tiles. Tokens share keys unless each has its own selection."""
        tokens = max(1, item_tokens // 2) if is_roomy and not top_k else 1
        rows = TILE_ROWS if is_roomy and tokens * heads > 32 else _FEW_ROWS
        tile = _Tile(
            rows, tokens, triton.cdiv(heads, rows), places.page_size if is_roomy else 64 // out.itemsize,
            rotary.shape[2], max(16, triton.next_power_of_2(rotary.shape[2])), top_k,
        )  # fmt: skip
        # Each look-up before the keys takes stages too. Few streams wait on latency, so they load further ahead.
        pages_ahead = 2 if is_roomy and rows == _FEW_ROWS and is_split and split <= FEW_TOKENS else 1
        stages = 1 + pages_ahead * (3 if top_k else 2)
        _attend[tile.head_tiles * item_tokens // tokens, items](
            latent, rotary, pages.latents, pages.rotary, places.block_table, last_keys, selection, work,
            metadata.first_parts, metadata.partials, out, *rotary.stride()[:2], shape, tile, is_split,
            num_warps=8 if rows == TILE_ROWS else 4, num_stages=stages, **launch_options(out.device),
        )  # fmt: skip

    if split:
        launch(metadata.parts, max(3 * split, min(32 * split, 256)), 1, is_split=True)
        fold_parts(metadata, last_keys, out, shape)
    if len(metadata.tiles) and metadata.hopper_forms and not top_k and mla_hopper.suits(pages):
        mla_hopper.attend_tiles(latent, rotary, pages, places, metadata.tiles, out, shape)
    elif len(metadata.tiles):
        launch(metadata.tiles, len(metadata.tiles), tile_tokens(heads), is_split=False)
    return out


@triton.jit
def _attend_segment(
    queries: tl.tuple,
    last_keys: tl.tensor,
    latents: tl.tensor,
    rotary: tl.tensor,
    blocks: tl.tensor,
    selected: tl.tensor,
    start: int,
    length: int,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The online softmax over one segment of the context or of the `selected` positions, up to each row's last key."""
    rows: tl.constexpr = TILE.rows
    keys: tl.constexpr = TILE.keys
    lane, rotary_lane = tl.arange(0, SHAPE.padded_dim)[None, :], tl.arange(0, TILE.padded_rotary)[None, :]
    acc, row_max, _ = empty_state(rows, SHAPE.padded_dim)
    sums, ones = tl.zeros((rows, 16), tl.float32), tl.full((keys, 16), 1, queries[0].dtype)
    for first in range(start, tl.minimum(start + SEGMENT, length), keys):
        key = first + tl.arange(0, keys)
        if selected is None:
            page = tl.load(blocks + first // SHAPE.page).to(tl.int64) * SHAPE.block_stride
            slot = first % SHAPE.page + tl.arange(0, keys)[:, None]
        else:
            position = tl.load(selected + tl.minimum(key, length - 1)).to(tl.uint32)
            page = tl.load(blocks + position // SHAPE.page).to(tl.int64)[:, None] * SHAPE.block_stride
            slot = (position % SHAPE.page).to(tl.int32)[:, None]
        values = tl.load(latents + page + (slot * SHAPE.head_dim + lane), lane < SHAPE.head_dim, other=0.0)
        rope_keys = tl.load(rotary + page + (slot * TILE.rotary + rotary_lane), rotary_lane < TILE.rotary, other=0.0)
        values, rope_keys = widen(values, SHAPE.on_gpu).to(ones.dtype), widen(rope_keys, SHAPE.on_gpu).to(ones.dtype)
        scores = tl.dot(queries[1], rope_keys.T, tl.dot(queries[0], values.T, input_precision="ieee"), "ieee")
        scores = tl.where(key[None, :] <= last_keys[:, None], scores, float("-inf"))
        weights, decay, row_max = weigh(scores, tl.max(scores, axis=1), row_max, SHAPE)
        weights, decay = weights.to(ones.dtype), decay[:, None]
        sums = tl.dot(weights, ones, sums * decay, "ieee")
        acc = tl.dot(weights, values, acc * decay, "ieee")
    return acc, row_max, tl.max(sums, axis=1)  # Its columns are equal.


@triton.jit
def _attend(
    latent_queries: tl.tensor,
    rotary_queries: tl.tensor,
    latents: tl.tensor,
    rotary: tl.tensor,
    block_table: tl.tensor,
    last_keys: tl.tensor,
    selection: tl.tensor,
    work: tl.tensor,
    first_parts: tl.tensor,
    partials: tl.tensor,
    out: tl.tensor,
    ROTARY_TOKEN: tl.constexpr,
    ROTARY_HEAD: tl.constexpr,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    IS_SPLIT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """With `IS_SPLIT`, a program takes parts (split-KV). Otherwise it takes a tile through its whole context."""
    row = tl.program_id(0) % TILE.head_tiles * TILE.rows + tl.arange(0, TILE.rows)
    own_token, head = row // SHAPE.heads, row % SHAPE.heads
    skipped = tl.program_id(0) // TILE.head_tiles * TILE.tokens
    lane, rotary_lane = tl.arange(0, SHAPE.padded_dim)[None, :], tl.arange(0, TILE.padded_rotary)[None, :]
    await_inputs(OVERLAP)
    if IS_SPLIT:
        items, count, work = tl.load(work), 1, work + PART
    else:
        count = tl.minimum(tl.load(work + tl.program_id(1) * 4 + 3) - skipped, TILE.tokens)
        items = tl.where(count > 0, tl.num_programs(1), 0)
    for index in range(tl.program_id(1), items, tl.num_programs(1)):
        item = work + index * (PART if IS_SPLIT else 4)
        first_token = (tl.load(item) + skipped).to(tl.int64)
        blocks = block_table + tl.load(item + 1) * SHAPE.table_stride
        selected = None if selection is None else selection + first_token * TILE.top_k
        token, is_real = first_token + tl.minimum(own_token, count - 1), own_token < count
        length = tl.load(last_keys + first_token + count - 1) + 1
        offsets, mask = (token * SHAPE.heads + head)[:, None] * SHAPE.head_dim + lane, lane < SHAPE.head_dim
        rope_ptrs = rotary_queries + (token * ROTARY_TOKEN + head * ROTARY_HEAD)[:, None] + rotary_lane
        queries = (
            tl.load(latent_queries + offsets, mask, other=0.0),
            tl.load(rope_ptrs, rotary_lane < TILE.rotary, other=0.0),
        )
        own_last = length - count + tl.minimum(own_token, count - 1)
        if IS_SPLIT:
            slot = tl.load(item + 3)
            start = (slot - tl.load(first_parts + first_token)) * SEGMENT
            state = _attend_segment(queries, own_last, latents, rotary, blocks, selected, start, length, SHAPE, TILE)
            partial = partials + (slot * SHAPE.heads + head).to(tl.int64) * (SHAPE.head_dim + 4)
            tl.store(partial[:, None] + lane, state[0], mask & is_real[:, None])
            tl.store(partial + SHAPE.head_dim, state[1], is_real)
            tl.store(partial + SHAPE.head_dim + 1, state[2], is_real)
        else:
            state = empty_state(TILE.rows, SHAPE.padded_dim)
            for start in range(0, length, SEGMENT):
                segment = _attend_segment(
                    queries, own_last, latents, rotary, blocks, selected, start, length, SHAPE, TILE
                )
                state = fold(state, segment)
            tl.store(out + offsets, finish(state), mask & is_real[:, None])
