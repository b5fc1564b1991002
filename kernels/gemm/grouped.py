"""The grouped GEMM of MoE experts, which also runs dense GEMMs on quantised weights.

As in matmul.py there is no split-K, so it is batch-invariant: a row's bits depend on neither the tile nor the rows
beside it. Quantised weights are the left operand of Hopper's wgmma in every tile, as for the narrower mma Triton would
reorder the inner dimension. The torch forms are `Quantized.unpack` and a GEMM for each expert.
"""

from functools import cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.kernels.activation import gate_torch, gated
from ekiden.kernels.gemm.matmul import Tile
from ekiden.kernels.gemm.quantized import FP8_BLOCK, NVFP4_SHORTFALL, Matrix, Quantized, unpack_nvfp4
from ekiden.kernels.launch import await_dot, await_inputs, launch_options
from ekiden.kernels.moe.routing import Routes

WeightFormat = Literal["plain", "fp8", "nvfp4"]
_BYTES_PER_WEIGHT = {"plain": 2, "fp8": 1, "nvfp4": 0.5}
_FP8_BLOCK = tl.constexpr(FP8_BLOCK)
# A tile's height is its class of row counts. These are the most rows per expert, on average, of each but the last.
ROW_CLASSES = 16, 64, 512
HEIGHTS = len(ROW_CLASSES) + 1
# Hopper's wgmma takes this many columns. A narrower quantised tile is padded with zeros.
_WGMMA_COLUMNS = 64
# Rows, columns, depth, warps and stages. Quantised tiles are small, so that one unpacks while another multiplies.
TILES = {
    "plain": ((16, 64, 128, 4, 4), (64, 64, 128, 4, 3), (128, 128, 64, 8, 3), (128, 128, 64, 8, 3)),
    "fp8": ((16, 64, 256, 4, 3), (64, 64, 128, 4, 4), (128, 64, 128, 4, 3), (256, 64, 64, 4, 3)),
    "nvfp4": ((16, 64, 256, 4, 3), (64, 64, 256, 4, 3), (128, 64, 128, 4, 3), (256, 64, 64, 4, 3)),
}
# By format and height, for a matrix so narrow that each program gets an SM to itself, where deep steps pay.
NARROW_TILES = {
    ("fp8", 0): [(16, 32, 512, 4, 4)],
    ("nvfp4", 0): [(16, 32, 512, 4, 5), (16, 64, 512, 4, 4)],
    ("nvfp4", 1): [(32, 64, 512, 4, 3)],
}


@cache
def choose_tile(
    height: int, weight_format: WeightFormat, all_columns: int, item_bytes: int, device: torch.device
) -> Tile:
    """Choose the tile and its pipeline depth.

    `height` indexes ROW_CLASSES, or is one more. `all_columns` counts those of every expert.
    """
    if device.type != "cuda" or item_bytes == 4:
        return Tile(16, 32, 64, warps=4, stages=1)
    gpu: Any = torch.cuda.get_device_properties(device)

    def programs(tile: Tile) -> int:
        return triton.cdiv(ROW_CLASSES[height], tile.rows) * triton.cdiv(all_columns, tile.columns)

    narrow_tiles = map(Tile._make, NARROW_TILES.get((weight_format, height), []) if gpu.major == 9 else [])
    tile = next(
        (narrow for narrow in narrow_tiles if programs(narrow) <= gpu.multi_processor_count),
        Tile(*TILES[weight_format][height]),
    )
    stage_bytes = (tile.rows * item_bytes + tile.columns * _BYTES_PER_WEIGHT[weight_format]) * tile.depth
    shared_bytes = gpu.shared_memory_per_block_optin - tile.rows * tile.columns * item_bytes
    return tile._replace(stages=max(1, min(tile.stages, int(shared_bytes // stage_bytes))))


def grouped_gemm(
    x: torch.Tensor, weight: Matrix, gating: bool = False, routes: Routes | None = None, height: int | None = None
) -> torch.Tensor:
    """Compute x @ weight.T, with SwiGLU fused if `gating`. `height` pins the tile. NVFP4 codes must be swizzled.

    With `routes`, `weight` holds the experts end to end, and the result has a row for each assignment of a token to an
    expert. `x` then has a row for each token, or one for each assignment.
    """
    experts, (tokens, top_k) = (routes.experts, routes.ids.shape) if routes else (1, (len(x), 1))
    out_rows, columns, depth = tokens * top_k, weight.shape[0] // experts, weight.shape[1]
    codes, groups, scales, divides, weight_format = _operands(weight)
    height = sum(out_rows > limit * experts for limit in ROW_CLASSES) if height is None else height
    tile = choose_tile(height, weight_format, weight.shape[0], x.itemsize, x.device)
    out = x.new_empty(out_rows, columns // 2 if gating else columns)
    # Each expert may end on a tile that it does not fill.
    row_tiles = min(out_rows, (out_rows + experts * (tile.rows - 1)) // tile.rows)
    if routes and routes.assignments is None:
        row_tiles = out_rows
    # Many contiguous rows are loaded by TMA, which leaves the threads to unpack.
    use_tma = not routes and height > 0 and depth * x.itemsize % 16 == 0
    padded = weight_format != "plain" and tile.columns < _WGMMA_COLUMNS
    _grouped_gemm[(row_tiles * triton.cdiv(columns, tile.columns),)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if use_tma else x, codes, groups, scales,
        routes and routes.ids, routes and routes.assignments, routes and routes.counts, out, tokens,
        out_rows // len(x), columns, depth, experts, triton.next_power_of_2(experts), codes.stride(0),
        0 if groups is None else groups.stride(0), weight_format, divides, gating, *tile[:3], use_tma, padded,
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip
    return out


def is_accurate(weight: Matrix, x: torch.Tensor, out: torch.Tensor, gating: bool, experts: int = 1) -> bool:
    """Whether the kernel's row `out` is close to the torch form's for the row `x`, sent to the first expert."""
    count = min(64, len(out))
    parts = [weight[start : start + count] for start in ((0, weight.shape[0] // experts // 2) if gating else (0,))]
    values = torch.cat([part.unpack() if isinstance(part, Quantized) else part.float() for part in parts])
    projected = (values * x.float()).sum(dim=1)
    expected = gate_torch(projected) if gating else projected
    return bool((out[:count] - expected).norm() <= 0.05 * expected.norm())


def _operands(weight: Matrix) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None, bool, WeightFormat]:
    """Return the codes, group scales, row scales, whether those divide, and the format, as the kernel takes them."""
    if not isinstance(weight, Quantized):
        return weight, None, None, False, "plain"
    if not weight.is_nvfp4:
        return weight.codes, weight.group_scales, weight.row_scales, False, "fp8"
    assert weight.group_scales is not None
    (rows, groups), stride = weight.group_scales.shape, weight.group_scales.stride(0)
    width = 4 * triton.cdiv(groups, 4)  # The padding of a row completes its last word.
    scales = weight.group_scales.as_strided((rows, width), (max(stride, width), 1)).view(torch.int32)
    return weight.codes, scales, weight.row_scales, weight.divides, "nvfp4"


@triton.jit
def _load_columns(
    rows: tl.tensor, start: int, COUNT: tl.constexpr, END: tl.constexpr, present: tl.tensor = None
) -> tl.tensor:
    offsets = start + tl.arange(0, COUNT)[None, :]
    mask = present
    if END % COUNT:
        mask = offsets < END if present is None else present & (offsets < END)
    return tl.load(rows + offsets) if mask is None else tl.load(rows + offsets, mask, other=0.0)


@triton.jit
def _load_weights(
    codes: tl.tensor,
    groups: tl.tensor,
    start: int,
    DEPTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """Load and dequantise a tile, [columns, TILE_DEPTH], with all but the row scales applied."""
    if FORMAT == "nvfp4":
        words = _load_columns(codes, start // 8, TILE_DEPTH // 8, (DEPTH + 31) // 32 * 4)
        scales = _load_columns(groups, start // 64, TILE_DEPTH // 64, (DEPTH + 63) // 64)
        weights = unpack_nvfp4(words, scales, DTYPE, HOPPER)
    else:
        weights = _load_columns(codes, start, TILE_DEPTH, DEPTH)
        if FORMAT == "fp8":  # Straight to bfloat16, it would go through a slow unit, a value at a time.
            weights = weights.to(tl.float32)
        if groups is not None:
            blocks: tl.constexpr = (TILE_DEPTH + _FP8_BLOCK - 1) // _FP8_BLOCK
            scales = _load_columns(groups, start // _FP8_BLOCK, blocks, (DEPTH + _FP8_BLOCK - 1) // _FP8_BLOCK)
            by_block = weights.reshape(codes.shape[0], blocks, TILE_DEPTH // blocks)
            weights = (by_block * scales[:, :, None]).reshape(codes.shape[0], TILE_DEPTH)
    return weights.to(DTYPE)


@triton.jit
def _pad_rows(weights: tl.tensor) -> tl.tensor:
    """Insert eight rows of zeros after each eight. A warp multiplies 16 rows, so each has half as much to unpack."""
    rows: tl.constexpr = weights.shape[0]
    pairs = tl.join(weights, tl.zeros_like(weights)).reshape(rows // 8, 8, weights.shape[1], 2)
    return pairs.permute(0, 3, 1, 2).reshape(2 * rows, weights.shape[1])


@triton.jit
def _drop_padding(acc: tl.tensor) -> tl.tensor:
    """Undo `_pad_rows` on the accumulator."""
    rows: tl.constexpr = acc.shape[0] // 2
    pairs = acc.reshape(rows // 8, 2, 8, acc.shape[1]).permute(0, 2, 3, 1)
    return tl.split(pairs.reshape(rows, acc.shape[1], 2))[0]


@triton.jit(do_not_specialize=["tokens"])
def _grouped_gemm(
    x: tl.tensor,
    codes: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    ids: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    CODES_STRIDE: tl.constexpr,
    GROUPS_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    DIVIDES: tl.constexpr,
    GATING: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    USE_TMA: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column_tiles: tl.constexpr = (COLUMNS + TILE_COLUMNS - 1) // TILE_COLUMNS
    row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
    await_inputs(OVERLAP, LAUNCH_NEXT=FORMAT == "plain" or not GATING)  # Another GEMM follows a gated one at once.
    expert, count = 0, tokens
    if counts is not None:
        expert_ids = tl.arange(0, TILE_EXPERTS)
        sizes = tl.load(counts + expert_ids, expert_ids < EXPERTS, other=0)
        tiles = tl.cdiv(sizes, TILE_ROWS)
        earlier = tl.cumsum(tiles) <= row_tile
        expert, row_tile = tl.sum(earlier.to(tl.int32)), row_tile - tl.sum(tl.where(earlier, tiles, 0))
        if expert >= EXPERTS:
            return
        count = tl.load(counts + expert)
    first = row_tile * TILE_ROWS
    if ids is not None and counts is None:
        expert, first, count = tl.load(ids + row_tile), row_tile, row_tile + 1
    row = first + tl.arange(0, TILE_ROWS)[:, None]
    present = row < count
    if counts is not None:
        row = tl.load(assignments + expert * tokens + row, present, other=0)
    row = row.to(tl.int64)

    column = tl.minimum(column_tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), COLUMNS - 1)
    if GATING:  # Put each gate beside its value.
        column = column // 2 + column % 2 * (COLUMNS // 2)
    column = (expert * COLUMNS + column).to(tl.int64)
    x_ptrs, code_ptrs = (
        None if USE_TMA else x + row // ASSIGNMENTS_PER_ROW * DEPTH,
        codes + column[:, None] * CODES_STRIDE,
    )
    group_ptrs = None if groups is None else groups + column[:, None] * GROUPS_STRIDE
    scale = None if scales is None else tl.load(scales + column)[None, :]
    acc_columns: tl.constexpr = 2 * TILE_COLUMNS if PADDED else TILE_COLUMNS
    acc = tl.zeros((TILE_ROWS, acc_columns) if FORMAT == "plain" else (acc_columns, TILE_ROWS), tl.float32)
    for step in range((DEPTH + TILE_DEPTH - 1) // TILE_DEPTH):
        if USE_TMA:
            values = x.load([first, step * TILE_DEPTH])
        else:
            values = _load_columns(x_ptrs, step * TILE_DEPTH, TILE_DEPTH, DEPTH, present)
        weights = _load_weights(
            code_ptrs, group_ptrs, step * TILE_DEPTH, DEPTH, TILE_DEPTH, FORMAT, values.dtype, OVERLAP
        )
        if PADDED:
            weights = _pad_rows(weights)
        if FORMAT == "plain":
            acc = tl.dot(values, weights.T, acc, input_precision="ieee")
        else:
            acc = await_dot(tl.dot(weights, values.T, acc, input_precision="ieee"), OVERLAP)
    if PADDED:
        acc = _drop_padding(acc)
    if FORMAT != "plain":
        acc = acc.T

    if scale is not None:
        if DIVIDES:
            scale = 1.0 / scale
        acc *= scale * (NVFP4_SHORTFALL if FORMAT == "nvfp4" else 1.0)
    result = acc.to(out.dtype.element_ty)
    if GATING:
        gates, values = tl.split(tl.reshape(result, (TILE_ROWS, TILE_COLUMNS // 2, 2)))
        result = gated(gates, values)
    width: tl.constexpr = COLUMNS // 2 if GATING else COLUMNS
    offsets = column_tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row * width + offsets, result, present & (offsets < width))
