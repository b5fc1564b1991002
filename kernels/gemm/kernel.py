"""The GEMM kernel of the language models: dense, grouped by MoE expert, or batched by head, on weights of any encoding.

It has no split-K, so each output is one running sum in one order, and it is batch-invariant: a row's bits depend on
neither the tile nor the rows beside it. Quantised weights are the left operand of Hopper's wgmma in every tile, as for
the narrower mma Triton would reorder the inner dimension.
"""

from bisect import bisect_left
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.kernels.activation import SWIGLU, Activation, gated
from ekiden.kernels.fp8 import Fp8Rows, Rows
from ekiden.kernels.gemm import few_rows
from ekiden.kernels.gemm.quantized import Matrix
from ekiden.kernels.gemm.tiles import ROW_CLASSES, WGMMA_COLUMNS, choose_tile
from ekiden.kernels.gemm.unpack import Operands, apply_row_scales, load_columns, load_weights, weight_rows
from ekiden.kernels.launch import await_dot, await_inputs, launch_options
from ekiden.kernels.moe.routing import Routes

# About what memory could deliver while the kernel before a GEMM ends.
_PREFETCH_BYTES = 2**22
_LINE_BYTES, _WGMMA_COLUMNS = tl.constexpr(64), tl.constexpr(WGMMA_COLUMNS)


class _Shape(NamedTuple):
    """The kernel's compile-time sizes. Those of the weights are of one expert or head, and of one slice."""

    columns: int
    depth: int
    experts: int
    padded_experts: int
    heads: int
    slices: int
    outputs_per_row: int  # Of x.
    x_stride: int
    x_scales: int  # In a row of x.
    codes_stride: int
    codes_per_slice: int
    groups_stride: int
    groups_per_slice: int


def gemm(
    x: Rows,
    weight: Matrix,
    gating: bool = False,
    routes: Routes | None = None,
    height: int | None = None,
    *,
    heads: int = 1,
    slices: int = 1,
    bias: torch.Tensor | None = None,
    dtype: torch.dtype | None = None,
    activation: Activation = SWIGLU,
) -> torch.Tensor:
    """Compute x @ weight.T, and if `gating` the `activation`. `height` pins the tile. 4-bit codes must be swizzled.

    With `routes`, `weight` holds the experts end to end, and the result has a row for each assignment of a token to an
    expert. `x` then has a row for each token, or one for each assignment.
    With `heads`, `weight` holds theirs end to end, and `x` has a row for each head of each token.
    With `slices`, the inner dimension is cut into that many, and the result is [slices, rows, columns]. Each has the
    bits of a TP rank that holds only that slice.
    `bias` has a value for each row of `weight`. It is added to the rounded result, of the first slice only.
    """
    values, x_scales = (x.codes, x.scales) if isinstance(x, Fp8Rows) else (x, None)
    codes, groups, scales, encoding = operands = Operands.of(weight)
    experts, (tokens, top_k) = (routes.experts, routes.ids.shape) if routes else (heads, (len(x) // heads, heads))
    out_rows, columns, depth = tokens * top_k, weight.shape[0] // experts, weight.shape[1] // slices
    shape = _Shape(
        columns, depth, experts, triton.next_power_of_2(experts), heads, slices, out_rows // len(x), values.stride(0),
        0 if x_scales is None else x_scales.shape[1], *_strides(codes, slices), *_strides(groups, slices),
    )  # fmt: skip
    x_by_group = isinstance(x, Fp8Rows) and x.scaling.by_group
    kind: str = encoding.kind
    if x_scales is not None:
        kind = "w8a8 by block" if x_by_group or groups is not None else "w8a8"
    height = bisect_left(ROW_CLASSES, out_rows / experts) if height is None else height
    unit = activation if gating else None
    if height == 0 and heads == slices == 1 and not (routes or dtype) and few_rows.suits(values, weight):
        return few_rows.gemm(values, operands, unit, bias)
    tile = choose_tile(height, kind, experts > 1, weight.shape[0] * slices, values.itemsize, values.device)
    if routes and routes.assignments is None:  # A tile has a single row.
        tile = tile._replace(rows=tile.rows >> tile.halvings)

    row_tiles = triton.cdiv(tokens, tile.rows) * heads
    if routes:  # Each expert may end on a tile that it does not fill.
        listed = min(out_rows, (out_rows + experts * (tile.rows - 1)) // tile.rows)
        row_tiles = out_rows if routes.assignments is None else listed
    # Many contiguous rows are loaded by TMA, which leaves the threads to unpack.
    is_aligned = depth * values.itemsize % 16 == 0 and (slices == 1 or depth % tile.depth == 0)
    use_tma = encoding.kind != "plain" and not routes and height > 0 and is_aligned
    most_lines = min(_PREFETCH_BYTES // weight.shape[0], shape.codes_per_slice * codes.itemsize) // _LINE_BYTES.value
    prefetch_lines = 0 if routes else next(count for count in (16, 8, 4, 2, 1, 0) if count <= most_lines)
    out = values.new_empty(slices, out_rows, columns // 2 if gating else columns, dtype=dtype or x.dtype)
    _gemm[row_tiles * triton.cdiv(columns, tile.columns), slices](
        TensorDescriptor.from_tensor(values, [tile.rows, tile.depth]) if use_tma else values, x_scales, codes, groups,
        scales, bias, *((routes.ids, routes.assignments, routes.counts) if routes else (None,) * 3), out, tokens,
        out_rows, shape, encoding, tile, x_by_group, unit, use_tma, prefetch_lines,
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(out.device),
    )  # fmt: skip
    return out if slices > 1 else out[0]


def _strides(tensor: torch.Tensor | None, slices: int) -> tuple[int, int]:
    """The distance between rows, and between slices. A slice must hold whole words of codes and of scales."""
    if tensor is None:
        return 0, 0
    assert tensor.shape[1] % slices == 0
    return tensor.stride(0), tensor.shape[1] // slices


@triton.jit(do_not_specialize=["tokens", "out_rows"])
def _gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    assignments: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    out_rows: int,
    SHAPE: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
    X_BY_GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USE_TMA: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program finds its expert or head, and its tile of the output."""
    column_tiles: tl.constexpr = (SHAPE.columns + TILE.columns - 1) // TILE.columns
    # Another GEMM follows a gated one at once.
    launch_next: tl.constexpr = ENCODING.kind == "plain" or x_scales is not None or ACTIVATION is None
    if ids is None:  # Neighbouring programs share their weights.
        row_tiles = tl.cdiv(tokens, TILE.rows)
        first, weight_tile = tl.program_id(0) % row_tiles * TILE.rows, tl.program_id(0) // row_tiles
        expert, column_tile, count = weight_tile // column_tiles, weight_tile % column_tiles, tokens
    else:
        row_tile, column_tile = tl.program_id(0) // column_tiles, tl.program_id(0) % column_tiles
        await_inputs(OVERLAP, launch_next)
        if counts is None:
            expert, first, count = tl.load(ids + row_tile), row_tile, row_tile + 1
        else:
            expert, first = _find_expert(counts, row_tile, SHAPE, TILE)
            if expert >= SHAPE.experts:
                return
            count = tl.load(counts + expert)

    # An expert's last rows take the shortest tile that holds them.
    most: tl.constexpr = 0 if counts is None else TILE.halvings
    halvings = tl.full((), 0, tl.int32)
    for times in tl.static_range(1, most + 1):
        halvings += (count - first <= TILE.rows >> times).to(tl.int32)
    for times in tl.static_range(most + 1):
        if most == 0 or halvings == times:
            row = first + tl.arange(0, TILE.rows >> times)[:, None]
            present = row < count
            if counts is not None:
                row = tl.load(assignments + expert * tokens + row, present, other=0)
            elif SHAPE.heads > 1:
                row = row * SHAPE.heads + expert
            _compute_tile(
                x, x_scales, codes, groups, scales, bias, out, out_rows, expert, column_tile, first, row.to(tl.int64),
                present, SHAPE, ENCODING, TILE, X_BY_GROUP, ACTIVATION, USE_TMA, PREFETCH_LINES, ids is None,
                launch_next, OVERLAP,
            )  # fmt: skip


@triton.jit
def _compute_tile(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    groups: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_rows: int,
    expert: tl.tensor,
    column_tile: tl.tensor,
    first: tl.tensor,
    row: tl.tensor,
    present: tl.tensor,
    SHAPE: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
    X_BY_GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    USE_TMA: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,
    AWAIT: tl.constexpr,
    LAUNCH_NEXT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    is_w8a8: tl.constexpr = x_scales is not None
    gating: tl.constexpr = ACTIVATION is not None
    slice_index = tl.program_id(1) if SHAPE.slices > 1 else 0

    # FP8 goes to wgmma from shared memory, where a narrow tile is padded by a mask.
    lanes: tl.constexpr = _WGMMA_COLUMNS if is_w8a8 and TILE.columns < _WGMMA_COLUMNS else TILE.columns
    column = weight_rows(column_tile * TILE.columns + tl.arange(0, lanes), SHAPE.columns, gating)
    column = (expert * SHAPE.columns + column).to(tl.int64)
    codes += column[:, None] * SHAPE.codes_stride + slice_index * SHAPE.codes_per_slice
    if groups is not None:
        groups += column[:, None] * SHAPE.groups_stride + slice_index * SHAPE.groups_per_slice
    scale = None if scales is None else tl.load(scales + column)[None, :]
    if AWAIT:
        if OVERLAP and PREFETCH_LINES:
            lines = codes.to(tl.int64) + tl.arange(0, PREFETCH_LINES)[None, :] * _LINE_BYTES
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
        await_inputs(OVERLAP, LAUNCH_NEXT)

    x_row = row // SHAPE.outputs_per_row
    if not USE_TMA:
        x += x_row * SHAPE.x_stride + slice_index * SHAPE.depth
    rows = x, first, slice_index * SHAPE.depth, present
    if is_w8a8:  # A scale for a whole row holds in every slice.
        x_scales += tl.where(present, x_row, 0).reshape(row.shape[0]) * SHAPE.x_scales
        x_scales += slice_index * (SHAPE.x_scales // SHAPE.slices)
        acc = _multiply_fp8(rows, x_scales, codes, groups, SHAPE, TILE, X_BY_GROUP, USE_TMA)
    else:
        acc = _multiply(rows, codes, groups, SHAPE, ENCODING, TILE, USE_TMA, OVERLAP)
    acc = apply_row_scales(acc, scale, ENCODING, OVERLAP and (x.dtype if USE_TMA else x.dtype.element_ty).is_bf16())
    if is_w8a8 and not X_BY_GROUP:  # In the order of PyTorch's `_scaled_mm`.
        acc *= tl.load(x_scales)[:, None]

    result = acc.to(out.dtype.element_ty)
    if bias is not None:
        biased = (result.to(tl.float32) + tl.load(bias + column)[None, :].to(tl.float32)).to(result.dtype)
        result = tl.where(slice_index == 0, biased, result) if SHAPE.slices > 1 else biased
    if gating:
        gates, values = tl.split(tl.reshape(result, (acc.shape[0], lanes // 2, 2)))
        result = gated(gates, values, ACTIVATION)
    width: tl.constexpr = SHAPE.columns // 2 if gating else SHAPE.columns
    tile_width: tl.constexpr = TILE.columns // 2 if gating else TILE.columns
    lane = tl.arange(0, result.shape[1])[None, :]
    offsets = column_tile * tile_width + lane
    out += (slice_index * out_rows + row) * width
    tl.store(out + offsets, result, present & (lane < tile_width) & (offsets < width))


@triton.jit
def _find_expert(counts: tl.tensor, row_tile: int, SHAPE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The expert that a tile of rows belongs to, and the index of the tile's first row among that one's."""
    experts = tl.arange(0, SHAPE.padded_experts)
    tiles = tl.cdiv(tl.load(counts + experts, experts < SHAPE.experts, other=0), TILE.rows)
    earlier = tl.cumsum(tiles) <= row_tile
    return tl.sum(earlier.to(tl.int32)), (row_tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE.rows


@triton.jit
def _load_rows(rows: tl.tuple, start: int, SHAPE: tl.constexpr, TILE: tl.constexpr, USE_TMA: tl.constexpr) -> tl.tensor:
    """Load a tile of x. `rows` has pointers or a descriptor, the latter's first row and column, and the rows' mask."""
    if USE_TMA:
        values = rows[0].load([rows[1], rows[2] + start])
    else:
        values = load_columns(rows[0], start, TILE.depth, SHAPE.depth, rows[3])
    return values


@triton.jit
def _multiply(
    rows: tl.tuple,
    codes: tl.tensor,
    groups: tl.tensor,
    SHAPE: tl.constexpr,
    ENCODING: tl.constexpr,
    TILE: tl.constexpr,
    USE_TMA: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """The main loop for activations in the model's dtype. It returns [rows, columns]."""
    is_plain: tl.constexpr = ENCODING.kind == "plain"
    is_padded: tl.constexpr = not is_plain and TILE.columns < _WGMMA_COLUMNS
    columns: tl.constexpr = 2 * TILE.columns if is_padded else TILE.columns
    height: tl.constexpr = rows[3].shape[0]
    acc = tl.zeros((height, columns) if is_plain else (columns, height), tl.float32)
    for step in range((SHAPE.depth + TILE.depth - 1) // TILE.depth):
        start = step * TILE.depth
        values = _load_rows(rows, start, SHAPE, TILE, USE_TMA)
        weights = load_weights(codes, groups, start, SHAPE.depth, TILE.depth, ENCODING, values.dtype, HOPPER)
        if is_padded:
            weights = _pad_rows(weights)
        if is_plain:
            acc = tl.dot(values, weights.T, acc, input_precision="ieee")
        else:
            acc = await_dot(tl.dot(weights, values.T, acc, input_precision="ieee"), HOPPER)
    if is_padded:
        acc = _drop_padding(acc)
    return acc if is_plain else acc.T


@triton.jit
def _multiply_fp8(
    rows: tl.tuple,
    x_scales: tl.tensor,
    codes: tl.tensor,
    groups: tl.tensor,
    SHAPE: tl.constexpr,
    TILE: tl.constexpr,
    X_BY_GROUP: tl.constexpr,
    USE_TMA: tl.constexpr,
) -> tl.tensor:
    """The main loop for FP8 activations. Where either side has group scales, a step is one group."""
    lanes: tl.constexpr = codes.shape[0]
    is_real = tl.arange(0, lanes)[:, None] < TILE.columns if lanes > TILE.columns else None
    height: tl.constexpr = rows[3].shape[0]
    acc = tl.zeros((lanes, height), tl.float32)
    # With stages of its own, a loop also loads ahead what feeds no dot: the scales.
    for step in tl.range((SHAPE.depth + TILE.depth - 1) // TILE.depth, num_stages=TILE.stages):
        values = _load_rows(rows, step * TILE.depth, SHAPE, TILE, USE_TMA)
        weights = load_columns(codes, step * TILE.depth, TILE.depth, SHAPE.depth, is_real)
        if groups is None and not X_BY_GROUP:
            acc = tl.dot(weights, values.T, acc)
        elif groups is None:
            acc += tl.dot(weights, values.T) * tl.load(x_scales + step)[None, :]
        else:
            product, scale = tl.dot(weights, values.T), tl.load(groups + step)
            if X_BY_GROUP:  # In the order of cuBLASLt, which rounds the product of the scales.
                scale *= tl.load(x_scales[None, :] + step)  # After a load in 1D, Triton 3.6 makes many more copies.
            acc = tl.fma(product, scale, acc)
    return acc.T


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
