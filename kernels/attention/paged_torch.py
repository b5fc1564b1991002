"""The torch form of paged attention, for CPUs.

Library kernels choose their order of summation by shape. To be batch-invariant, a token is always computed in one
shape, at one place in it, both fixed by its position: a tile of aligned positions, against the blocks up to its own.
Under a sliding window, those begin with the first that any token of its block sees. If it sees later tokens, they end
with the last of those.
"""

import math
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch

from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces


class _SdpaCall(NamedTuple):
    """One SDPA call, on tiles that attend to equally many blocks: one each of many sequences, or several of one."""

    pages: torch.Tensor  # [sequences * KV heads * blocks], into `_flatten_pages`
    batch: tuple[int, int]  # Sequences and KV heads, or KV heads and tiles.
    mask: torch.Tensor  # [sequences, tiles, rows of a tile, keys]


class CpuAttentionMetadata:
    """The indexes of a step's SDPA calls, computed once for all layers: small ops cost as much as the arithmetic."""

    def __init__(self, places: TokenPlaces, pages: KVPages, group: int, slices: int = 1) -> None:
        """If several TP slices share a KV head, it stands for as many heads here, so that each has a rank's shapes."""
        _, stored_heads, page_size, _ = pages.keys.shape
        self.kv_heads = kv_heads = max(stored_heads, slices)
        group //= (copies := kv_heads // stored_heads)
        # Eight rows at a time keep the library's buffers aligned alike in every thread.
        tile = 8 if group % 2 else 4
        positions, window = places.positions.tolist(), places.window
        last_keys = places.positions if places.ahead is None else places.positions + places.ahead
        token_blocks = torch.stack([places.rows, places.positions // page_size, last_keys // page_size], 1).tolist()
        by_shape = defaultdict(list)
        first_token = 0
        for (row, page, last_page), run in groupby(token_blocks):
            count, start = len(list(run)), positions[first_token]
            tiles = (start + count - 1) // tile - start // tile + 1
            first_page = max(0, page * page_size + 1 - window) // page_size if window else 0
            shape = last_page + 1 - first_page, tiles, first_token if tiles > 1 else 0
            by_shape[shape].append((row, first_token, start, count, first_page))
            first_token += count

        block_stride, head_stride, _ = _page_strides(pages.keys)
        heads = torch.arange(kv_heads)[:, None]
        self.calls, sources, is_real = [], [], []
        for (blocks, tiles, _), runs in by_shape.items():
            rows, firsts, starts, counts, first_pages = torch.tensor(runs).T[:, :, None, None]
            tile_positions = starts // tile * tile + torch.arange(tiles * tile).view(tiles, tile)
            nearest = tile_positions.clamp(starts, starts + counts - 1)
            keys = torch.arange(blocks * page_size)
            tokens = firsts + nearest - starts
            own, last = (
                (key - first_pages * page_size).repeat_interleave(group, dim=2)[..., None]
                for key in (nearest, last_keys[tokens])
            )
            masked = (keys > last) | (keys <= own - window) if window else keys > last
            block_ids = places.block_table[rows, first_pages + torch.arange(blocks)]
            page_ids = block_ids.long() * block_stride + heads // copies * head_stride
            batch = (len(runs), kv_heads) if tiles == 1 else (kv_heads, tiles)
            self.calls.append(_SdpaCall(page_ids.flatten(), batch, torch.where(masked, -torch.inf, 0.0)))
            sources.append((tokens.view(len(runs), 1, -1) * kv_heads + heads).flatten())
            is_real.append((tile_positions == nearest).view(len(runs), 1, -1).expand(-1, kv_heads, -1).flatten())

        # `sources` gathers queries into the calls and `results` gathers them back, in units of a token's KV head.
        self.sizes = [len(source) for source in sources]
        self.sources = torch.cat(sources)
        filled = torch.cat(is_real).nonzero()[:, 0]
        self.results = filled[self.sources[filled].argsort()]


def attend_torch(
    queries: torch.Tensor, pages: KVPages, metadata: CpuAttentionMetadata, scale: float, sinks: torch.Tensor | None
) -> torch.Tensor:
    (tokens, heads, head_dim), kv_heads = queries.shape, metadata.kv_heads
    group_width = heads // kv_heads * head_dim
    tiled = queries.reshape(-1, group_width).index_select(0, metadata.sources).float()
    flat_pages, results, log_sums = list(map(_flatten_pages, pages)), [], []
    for call, call_queries in zip(metadata.calls, tiled.split_with_sizes(metadata.sizes), strict=True):
        outer, inner = call.batch
        keys, values = (
            pool.index_select(0, call.pages).float().view(outer, -1, call.mask.shape[3], head_dim)
            for pool in flat_pages
        )
        by_tile = call_queries.view(outer, inner, -1, head_dim)
        result, log_sum = _attend_causally(by_tile, keys, values, call.mask, scale)
        results.append(result.reshape(-1, group_width))
        log_sums.append(log_sum.reshape(-1, heads // kv_heads))
    out = torch.cat(results).index_select(0, metadata.results).view(tokens, heads, -1)
    if sinks is not None:
        out /= (
            (sinks - torch.cat(log_sums).index_select(0, metadata.results).view(tokens, -1)).exp_().add_(1)[..., None]
        )
    return out.flatten(1).to(queries.dtype)


def _attend_causally(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run masked SDPA, keeping a later token's NaN out of earlier tokens. Also returns each softmax's log sum.

    A NaN gets through SDPA's mask, and the earlier tokens' blocks may serve other requests.
    """

    def attend(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shape = -1, queries.shape[1], -1, -1  # The public function calls this one, and drops the log sums.
        return torch._scaled_dot_product_flash_attention_for_cpu(
            queries, keys.expand(shape), values.expand(shape), attn_mask=mask, scale=scale
        )

    result, log_sums = attend(keys, values)
    if math.isfinite(result.sum()):
        return result, log_sums
    not_finite = ~(keys.isfinite() & values.isfinite()).all(dim=3)
    sees_not_finite = (not_finite[:, :, None] & (mask == 0)).any(dim=3, keepdim=True)
    clean, log_sums = attend(keys.nan_to_num(0, 0, 0), values.nan_to_num(0, 0, 0))
    return torch.where(sees_not_finite, result, clean), log_sums


def _page_strides(pages: torch.Tensor) -> tuple[int, int, int]:
    """Return the block stride and the head stride in a unit that divides both, and that unit."""
    unit = math.gcd(pages.stride(0), pages.stride(1))
    return pages.stride(0) // unit, pages.stride(1) // unit, unit


def _flatten_pages(pages: torch.Tensor) -> torch.Tensor:
    """View the pages so that one index finds any head of any block, which gathers three times as fast as two."""
    blocks, heads, tokens, width = pages.shape
    block_stride, head_stride, unit = _page_strides(pages)
    return pages.as_strided(((blocks - 1) * block_stride + (heads - 1) * head_stride + 1, tokens * width), (unit, 1))
