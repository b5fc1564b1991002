"""The torch form of paged attention.

Library kernels choose their order of summation by shape. So a token is always computed in one shape, at one place
in it, both fixed by its position: a tile of aligned positions, against the blocks up to its own.
"""

import math
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces


class _Call(NamedTuple):
    """Tiles that attend to the same number of blocks: one each of many sequences, or several of one."""

    pages: torch.Tensor  # [sequences * KV heads * blocks], into `_list_pages`
    batch: tuple[int, int]  # Sequences and KV heads, or KV heads and tiles.
    mask: torch.Tensor  # [sequences, tiles, rows of a tile, keys]


class CpuAttentionMetadata:
    """Every index is worked out once for all layers, as small operations cost as much as the arithmetic."""

    def __init__(self, places: TokenPlaces, pages: KVPages, group: int) -> None:
        _, kv_heads, page_size, _ = pages.keys.shape
        # Eight rows at a time keep the library's buffers aligned alike in every thread.
        tile = 8 if group % 2 else 4
        positions = places.positions.tolist()
        homes = zip(places.rows.tolist(), (position // page_size for position in positions), strict=True)
        by_shape = defaultdict(list)
        first_token = 0
        for (row, page), run in groupby(homes):
            count, start = len(list(run)), positions[first_token]
            tiles = (start + count - 1) // tile - start // tile + 1
            by_shape[page + 1, tiles, first_token if tiles > 1 else 0].append((row, first_token, start, count))
            first_token += count

        block_step, head_step, _ = _page_steps(pages.keys)
        heads = torch.arange(kv_heads)[:, None]
        self.calls, sources, real = [], [], []
        for (blocks, tiles, _), runs in by_shape.items():
            rows, firsts, starts, counts = torch.tensor(runs).T[:, :, None, None]
            wanted = starts // tile * tile + torch.arange(tiles * tile).view(tiles, tile)
            nearest = wanted.clamp(starts, starts + counts - 1)
            hidden = torch.arange(blocks * page_size) > nearest.repeat_interleave(group, dim=2)[..., None]
            listed = places.block_table[rows[:, 0], :blocks].long() * block_step + heads * head_step
            batch = (len(runs), kv_heads) if tiles == 1 else (kv_heads, tiles)
            self.calls.append(_Call(listed.flatten(), batch, torch.where(hidden, -torch.inf, 0.0)))
            sources.append(((firsts + nearest - starts).view(len(runs), 1, -1) * kv_heads + heads).flatten())
            real.append((wanted == nearest).view(len(runs), 1, -1).expand(-1, kv_heads, -1).flatten())

        # Both count in a token's queries for one KV head: where each place in the calls gets its own, and back.
        self.sizes = [len(source) for source in sources]
        self.sources = torch.cat(sources)
        filled = torch.cat(real).nonzero()[:, 0]
        self.results = filled[self.sources[filled].argsort()]


def attend_torch(queries: torch.Tensor, pages: KVPages, plan: CpuAttentionMetadata) -> torch.Tensor:
    _, kv_heads, _, width = pages.keys.shape
    tokens, heads, _ = queries.shape
    group_width = heads // kv_heads * width
    tiled = queries.reshape(-1, group_width).index_select(0, plan.sources).float()
    listed, results = list(map(_list_pages, pages)), []
    for call, own in zip(plan.calls, tiled.split_with_sizes(plan.sizes), strict=True):
        outer, inner = call.batch
        keys, values = (
            every.index_select(0, call.pages).float().view(outer, -1, call.mask.shape[3], width) for every in listed
        )
        result = _attend_causally(own.view(outer, inner, -1, width), keys, values, call.mask)
        results.append(result.reshape(-1, group_width))
    return torch.cat(results).index_select(0, plan.results).view(tokens, -1).to(queries.dtype)


def _attend_causally(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor
) -> torch.Tensor:
    """A NaN gets through the mask. Earlier tokens must not take it up, as their blocks may serve other requests."""

    def attend(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        shape = -1, queries.shape[1], -1, -1
        return torch.nn.functional.scaled_dot_product_attention(queries, keys.expand(shape), values.expand(shape), mask)

    if math.isfinite((result := attend(keys, values)).sum()):
        return result
    not_finite = ~(keys.isfinite() & values.isfinite()).all(dim=3)
    sees_one = (not_finite[:, :, None] & (mask == 0)).any(dim=3, keepdim=True)
    return torch.where(sees_one, result, attend(keys.nan_to_num(0, 0, 0), values.nan_to_num(0, 0, 0)))


def _page_steps(pages: torch.Tensor) -> tuple[int, int, int]:
    """The distances from block to block and from head to head, in a unit that divides both, and that unit."""
    unit = math.gcd(pages.stride(0), pages.stride(1))
    return pages.stride(0) // unit, pages.stride(1) // unit, unit


def _list_pages(pages: torch.Tensor) -> torch.Tensor:
    """A view in which one index finds any head's page of any block, which gathers three times as fast as two."""
    blocks, heads, tokens, width = pages.shape
    block_step, head_step, unit = _page_steps(pages)
    return pages.as_strided(((blocks - 1) * block_step + (heads - 1) * head_step + 1, tokens * width), (unit, 1))
