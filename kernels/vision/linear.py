"""A vision tower's GEMM, with a fused epilogue: bias, clamp, activation, and an add or multiply into the output.

The kernel is persistent and has no split-K, so it is batch-invariant. The torch form computes each image alone.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ekiden.kernels.gemm.tiles import Tile
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.vision.packed import Packed

Activation = Literal["none", "gelu", "gelu_pytorch_tanh", "silu"]
Merge = Literal["replace", "add", "multiply"]
_TILES = (
    Tile(64, 64, 64, warps=4, stages=6),
    Tile(128, 128, 64, warps=8, stages=5),
    Tile(128, 256, 64, warps=8, stages=3),
)
# The outputs per SM from which the next tile is taken.
_OUTPUTS_PER_SM = 64 * 64, 6 * 128 * 128
FORMS = len(_TILES)
# oneDNN's own activations, unlike torch's, round alike wherever a value lies.
_ONE_DNN = {
    "none": ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_pytorch_tanh": ("gelu", "tanh"),
    "silu": ("swish", ""),
}
# It cannot clamp before one. These are made of operations that also round alike.
_AFTER_CLAMP: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    "none": lambda x: x,
    "gelu": lambda x: (x * 0.7071067811865476).erf_().add_(1).mul_(x).mul_(0.5),
    "gelu_pytorch_tanh": lambda x: (
        x / (x * x).mul_(-0.07135481627260025).sub_(1.5957691216057308).mul_(x).exp_().add_(1)
    ),
    "silu": lambda x: x / x.neg().exp_().add_(1),
}


def dense(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    packed: Packed,
    activation: Activation,
    out: torch.Tensor,
    merge: Merge,
    form: int | None,
    bounds: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute activation(x @ weight.T + bias), and `merge` it into `out`. `form` pins the tile.

    `bounds` are the least and the greatest value that the activation gets.
    """
    if x.is_cuda:
        dense_triton(x, weight, bias, packed, activation, out, merge, form, bounds)
    else:
        dense_torch(x, weight, bias, packed, activation, out, merge, bounds)
    return out


def dense_torch(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    packed: Packed,
    activation: Activation,
    out: torch.Tensor,
    merge: Merge,
    bounds: torch.Tensor | None = None,
) -> None:
    function, variant = _ONE_DNN[activation if bounds is None else "none"]
    weight_and_bias = weight.float().contiguous(), None if bias is None else bias.float()
    for rows, target in zip(packed.split(x), packed.split(out), strict=True):
        result = torch.ops.mkldnn._linear_pointwise.default(
            rows.float().contiguous(), *weight_and_bias, function, [], variant
        )
        if bounds is not None:
            result = _AFTER_CLAMP[activation](result.clamp_(*bounds.tolist()))
        (target.add_ if merge == "add" else target.mul_ if merge == "multiply" else target.copy_)(result)


@cache
def choose_tile(rows: int, columns: int, item_bytes: int, device: torch.device, form: int | None) -> tuple[Tile, int]:
    """Choose the tile and the count of programs.

    Tuned on an H100: a larger tile spares the L2 cache, and wastes more of a wave.
    """
    if device.type != "cuda":
        return Tile(32, 64, 32, warps=4, stages=2), 3
    gpu: Any = torch.cuda.get_device_properties(device)
    outputs_per_sm = rows * columns / gpu.multi_processor_count
    if item_bytes == 4:
        return Tile(32, 64, 32, warps=4, stages=2), 4 * gpu.multi_processor_count
    tile = _TILES[bisect_right(_OUTPUTS_PER_SM, outputs_per_sm) if form is None else form]
    shared_items = gpu.shared_memory_per_block_optin // item_bytes - tile.rows * tile.columns
    stages = max(1, min(tile.stages, shared_items // ((tile.rows + tile.columns) * tile.depth)))
    return tile._replace(stages=stages), gpu.multi_processor_count


def dense_triton(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    packed: Packed,
    activation: Activation,
    out: torch.Tensor,
    merge: Merge,
    form: int | None = None,
    bounds: torch.Tensor | None = None,
) -> None:
    rows, (columns, depth) = len(x), weight.shape
    tile, programs = choose_tile(rows, columns, x.itemsize, x.device, form)
    _dense[(min(programs, triton.cdiv(columns, tile.columns) * triton.cdiv(rows, tile.rows)),)](
        TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
        TensorDescriptor.from_tensor(weight, [tile.columns, tile.depth]),
        TensorDescriptor.from_tensor(out, [tile.rows, tile.columns // 2]),
        bias, bounds, packed.real_tokens, rows // packed.tokens, columns, depth, activation, merge, *tile[:3],
        num_warps=tile.warps, num_stages=tile.stages, **launch_options(x.device),
    )  # fmt: skip


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_pytorch_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u. The constants include -2 log2(e).
        x = x / (1.0 + tl.exp2(x * tl.fma(x * x, -0.10294323958083856, -2.302208198144325)))
    elif ACTIVATION == "silu":
        x = x / (1.0 + tl.exp(-x))
    return x


@triton.jit
def _epilogue(
    acc: tl.tensor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    bounds: tl.tensor,
    row: int,
    column: int,
    columns: int,
    ACTIVATION: tl.constexpr,
    MERGE: tl.constexpr,
) -> None:
    if bias is not None:
        offsets = column + tl.arange(0, acc.shape[1])
        acc += tl.load(bias + offsets, offsets < columns, other=0.0).to(tl.float32)[None, :]
    if bounds is not None:
        least, greatest = tl.load(bounds).to(tl.float32), tl.load(bounds + 1).to(tl.float32)
        acc = tl.clamp(acc, least, greatest, tl.PropagateNan.ALL)
    acc = _activate(acc, ACTIVATION)
    if MERGE == "add":
        acc += out.load([row, column]).to(tl.float32)
    elif MERGE == "multiply":
        acc *= out.load([row, column]).to(tl.float32)
    out.store([row, column], acc.to(out.dtype))


@triton.jit(do_not_specialize=["rows_per_token", "columns", "depth"])
def _dense(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    bias: tl.tensor,
    bounds: tl.tensor,
    real_tokens: tl.tensor,
    rows_per_token: int,
    columns: int,
    depth: int,
    ACTIVATION: tl.constexpr,
    MERGE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    column_tiles = tl.cdiv(columns, TILE_COLUMNS)
    tiles = tl.cdiv(tl.load(real_tokens) * rows_per_token, TILE_ROWS) * column_tiles
    await_inputs(OVERLAP)
    # Flattened, the loops load a program's next tile while it finishes the last.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row, column = tile // column_tiles * TILE_ROWS, tile % column_tiles * TILE_COLUMNS
        acc = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for start in range(0, depth, TILE_DEPTH):
            acc = tl.dot(x.load([row, start]), weight.load([column, start]).T, acc, input_precision="ieee")
        # In halves, it leaves shared memory for those loads.
        left, right = acc.reshape(TILE_ROWS, 2, TILE_COLUMNS // 2).permute(0, 2, 1).split()
        _epilogue(left, out, bias, bounds, row, column, columns, ACTIVATION, MERGE)
        _epilogue(right, out, bias, bounds, row, column + TILE_COLUMNS // 2, columns, ACTIVATION, MERGE)
