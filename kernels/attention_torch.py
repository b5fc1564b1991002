"""The torch form of paged attention.

Library kernels choose their order of summation by shape. So a token is always computed in one shape, at one place
in it, both fixed by its position: a tile of aligned positions, against the blocks up to its own.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

import torch

from ekiden.kernels.paging import KVPages, TokenPlaces


@dataclass(frozen=True)
class _Call:
    """Runs of tokens, each within one block, that have the same count of tiles and of blocks to attend to."""

    blocks: torch.Tensor  # [runs, blocks]
    tokens: torch.Tensor  # [runs, tiles, tile tokens]: the token whose query fills each place
    real: torch.Tensor  # The same shape: false where a place only fills up its tile.
    mask: torch.Tensor  # [runs, tiles, tile tokens * group, keys]


class CpuAttentionPlan:
    def __init__(self, places: TokenPlaces, group: int, page_size: int) -> None:
        # Eight rows at a time keep the library's buffers aligned alike in every thread.
        tile = 8 if group % 2 else 4
        positions = places.positions.tolist()
        pages = zip(places.rows.tolist(), (position // page_size for position in positions), strict=True)
        by_shape = defaultdict(list)
        first_token = 0
        for (row, page), run in groupby(pages):
            count, start = len(list(run)), positions[first_token]
            tiles = (start + count - 1) // tile - start // tile + 1
            by_shape[page + 1, tiles].append((row, first_token, start, count))
            first_token += count

        self.calls = []
        for (blocks, tiles), runs in by_shape.items():
            rows, firsts, starts, counts = torch.tensor(runs).T[:, :, None, None]
            wanted = starts // tile * tile + torch.arange(tiles * tile).view(tiles, tile)
            nearest = wanted.clamp(starts, starts + counts - 1)
            hidden = torch.arange(blocks * page_size) > nearest.repeat_interleave(group, dim=2)[..., None]
            mask = torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            table = places.block_table[rows.flatten(), :blocks]
            self.calls.append(_Call(table, firsts + nearest - starts, wanted == nearest, mask))


def attend_torch(queries: torch.Tensor, pages: KVPages, plan: CpuAttentionPlan) -> torch.Tensor:
    _, kv_heads, _, width = pages.keys.shape
    grouped = queries.unflatten(1, (kv_heads, -1))
    out = torch.empty_like(grouped)
    for call in plan.calls:
        runs, tiles, tile = call.tokens.shape
        by_head = grouped[call.tokens].permute(3, 0, 1, 2, 4, 5).reshape(kv_heads * runs, tiles, -1, width).float()
        keys, values = (
            page.transpose(0, 1)[:, call.blocks].view(kv_heads * runs, 1, -1, width).float().expand(-1, tiles, -1, -1)
            for page in pages
        )
        mask = call.mask if runs == 1 else call.mask.repeat(kv_heads, 1, 1, 1)
        result = torch.nn.functional.scaled_dot_product_attention(by_head, keys, values, mask)
        by_token = result.reshape(kv_heads, runs, tiles, tile, -1, width).permute(1, 2, 3, 0, 4, 5)
        out[call.tokens[call.real]] = by_token[call.real].to(out.dtype)
    return out.flatten(1)
