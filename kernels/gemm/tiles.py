"""The GEMM kernel's tiles, as chosen on an H100 and an H200. None changes a bit of the result."""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
import triton

# A tile's height is its class of row counts. These are the most rows per expert, on average, of each but the last.
ROW_CLASSES = 16, 64, 512
HEIGHTS = len(ROW_CLASSES) + 1
# Hopper's wgmma takes this many columns. A narrower quantised tile is padded with zeros.
WGMMA_COLUMNS = 64


class Tile(NamedTuple):
    """A GEMM's launch configuration. `rows`, `columns` and `depth` are the tile's M, N and K."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    halvings: int = 0  # How often an expert's last tile may halve its rows. Each adds a copy of the code.


# For each height. Tiles that are unpacked are small, so that one unpacks while another multiplies.
# "w8a8" multiplies FP8 by FP8, and "w8a8 by block" also applies scales after every 128 columns.
_FOUR_BITS = (16, 64, 256, 4, 3), (64, 64, 256, 4, 3), (128, 64, 128, 4, 3)
TILES = {
    "plain": ((16, 64, 128, 4, 3), (64, 128, 64, 4, 3), (128, 128, 64, 8, 4), (128, 128, 64, 8, 4)),
    "fp8": ((16, 64, 256, 4, 3), (64, 64, 128, 4, 4), (128, 64, 128, 4, 3), (256, 64, 64, 4, 3)),
    "nvfp4": (*_FOUR_BITS, (256, 64, 64, 4, 3)),
    "mxfp4": (*_FOUR_BITS, (128, 64, 128, 4, 3)),
    "int4": (*_FOUR_BITS, (256, 64, 64, 4, 3)),
    "w8a8": ((16, 64, 256, 4, 3), (64, 128, 128, 4, 3), (128, 128, 128, 8, 3), (256, 128, 128, 8, 4)),
    "w8a8 by block": ((16, 64, 128, 4, 6), (64, 64, 128, 4, 4), (128, 64, 128, 4, 4), (128, 64, 128, 4, 4)),
}
# Those that differ for experts and heads. Their rows are gathered, and fill tall tiles badly.
GROUPED_TILES = {
    "plain": ((16, 64, 128, 4, 4), (64, 64, 128, 4, 3), *2 * [(128, 128, 64, 8, 3, 2)]),
    "mxfp4": ((32, 64, 128, 4, 4, 1), (64, 128, 64, 4, 4, 2), *2 * [(128, 128, 64, 8, 5, 2)]),
    "w8a8 by block": ((32, 128, 128, 4, 4, 1), *3 * [(64, 128, 128, 4, 4, 2)]),
}
# A narrow matrix needs narrow tiles to fill the SMs, and so deep pipelines. By kind and height: the most columns of the
# matrix for each SM, and the tile.
_Narrow = dict[int, dict[int, tuple[int, ...]]]
_NARROW_FOUR_BITS: _Narrow = {0: {32: (16, 32, 512, 4, 5), 64: (16, 64, 256, 4, 5)}, 1: {32: (32, 64, 512, 4, 3)}}
NARROW_TILES: dict[str, _Narrow] = {
    "plain": {
        0: {4: (16, 16, 512, 2, 5), 32: (16, 32, 256, 4, 6), 64: (16, 64, 128, 4, 6)},
        1: {2: (16, 16, 512, 2, 5), 32: (64, 32, 128, 4, 6), 64: (64, 32, 128, 4, 4), 128: (64, 128, 64, 4, 6)},
        2: {2: (16, 32, 256, 4, 4)},
        3: {2: (64, 64, 128, 4, 4)},
    },
    "fp8": {0: {32: (16, 32, 512, 4, 4)}},
    **dict.fromkeys(("nvfp4", "mxfp4", "int4"), _NARROW_FOUR_BITS),
    "w8a8": {
        0: {32: (16, 32, 512, 4, 5), 64: (16, 64, 256, 4, 6)},
        1: {32: (64, 32, 256, 4, 6), 64: (64, 64, 256, 4, 6)},
    },
    "w8a8 by block": {0: {32: (16, 32, 128, 4, 12), 64: (16, 64, 128, 4, 12)}, 1: {64: (32, 64, 128, 4, 8)}},
}
# Those of few_rows.py, by the most columns of the matrix for each SM. The first holds that divides the matrix's depth
# into several steps: Triton 3.6 cannot compile that kernel with one.
FEW_ROWS_TILES = (
    (32, Tile(16, 32, 1024, 4, 3)),
    (64, Tile(16, 32, 512, 4, 3)),
    (math.inf, Tile(16, 64, 256, 4, 4)),
)
FEW_ROWS_DEPTH = 256
_BYTES_PER_WEIGHT = {"plain": 2, "nvfp4": 0.5, "mxfp4": 0.5, "int4": 0.5}


@cache
def choose_tile(
    height: int, kind: str, is_grouped: bool, all_columns: int, item_bytes: int, device: torch.device
) -> Tile:
    """Choose the tile and its pipeline depth. `all_columns` counts every expert's and slice's. `item_bytes` is x's."""
    if device.type != "cuda" or item_bytes == 4:
        is_dense = kind == "plain" and not is_grouped
        return Tile(32, 64, 32, 4, 2) if is_dense else Tile(16, 32, 64 if kind == "plain" else 128, 4, 1)
    gpu: Any = torch.cuda.get_device_properties(device)
    is_tuned = not is_grouped and (kind == "plain" or gpu.major == 9)
    narrow = NARROW_TILES.get(kind, {}).get(height, {}) if is_tuned else {}
    usual = (TILES | GROUPED_TILES if is_grouped else TILES)[kind][height]
    columns_per_sm = triton.cdiv(all_columns, gpu.multi_processor_count)
    tile = Tile(*next((tile for most, tile in narrow.items() if columns_per_sm <= most), usual))
    columns = max(tile.columns, WGMMA_COLUMNS) if item_bytes == 1 else tile.columns
    stage_bytes = (tile.rows * item_bytes + columns * _BYTES_PER_WEIGHT.get(kind, 1)) * tile.depth
    shared_bytes = gpu.shared_memory_per_block_optin - tile.rows * tile.columns * item_bytes
    return tile._replace(stages=max(1, min(tile.stages, int(shared_bytes // stage_bytes))))


@cache
def choose_few_rows_tile(columns: int, depth: int, device: torch.device) -> Tile:
    columns_per_sm = columns / torch.cuda.get_device_properties(device).multi_processor_count
    wide_enough = (tile for most, tile in FEW_ROWS_TILES if columns_per_sm <= most)
    return next(tile for tile in wide_enough if depth % tile.depth == 0 and depth > tile.depth)
