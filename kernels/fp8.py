"""Quantises activations to FP8 (E4M3). A scale depends on one token at most, so it is batch-invariant."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.activation import SWIGLU, gate, gate_torch, gated
from ekiden.kernels.launch import await_inputs, launch_options

FP8, FP8_MAX, FP8_BLOCK = torch.float8_e4m3fn, 448.0, 128
_MAX, _BLOCK = tl.constexpr(FP8_MAX), tl.constexpr(FP8_BLOCK)
_LEAST_SCALE = tl.constexpr(2.0**-40)  # For a row of zeros.
_GROUPED_TILE = 2048


class Scaling(NamedTuple):
    """How a layer's input is scaled to FP8: by default, each token by its largest value."""

    by_group: bool = False  # Each 128 columns of a token by theirs.
    power_of_two: bool = False  # Rounded up, as DeepSeek's UE8M0.
    static: torch.Tensor | None = None  # A calibrated scale instead, past which values saturate.

    def equals(self, other: "Scaling") -> bool:
        return self[:2] == other[:2] and self.static is other.static


@dataclass(frozen=True)
class Fp8Rows:
    """Activations whose values are code * scale."""

    codes: torch.Tensor
    scales: torch.Tensor  # float32, [rows, groups or 1]
    scaling: Scaling
    dtype: torch.dtype  # Of the values that they stand for.
    original: torch.Tensor | None = None  # A norm keeps those, for the layers that take them otherwise.

    @classmethod
    def empty(cls, x: torch.Tensor, width: int, scaling: Scaling) -> "Fp8Rows":
        scales = x.new_empty(len(x), triton.cdiv(width, FP8_BLOCK) if scaling.by_group else 1, dtype=torch.float32)
        return cls(x.new_empty(len(x), width, dtype=FP8), scales, scaling, x.dtype)

    @property
    def is_cuda(self) -> bool:
        return self.codes.is_cuda

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice) -> "Fp8Rows":
        return replace(self, codes=self.codes[rows], scales=self.scales[rows], original=None)

    def float(self) -> torch.Tensor:
        return self.codes.float().mul_(_by_column(self.scales, self.codes.shape[1], self.scaling))


Rows = torch.Tensor | Fp8Rows


@cache
def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


def unquantized(x: Rows) -> torch.Tensor:
    if isinstance(x, torch.Tensor):
        return x
    assert x.original is not None
    return x.original


def quantize(x: Rows, scaling: Scaling | None, gating: bool = False) -> Rows:
    """Give `x` the form in which a layer takes it, unless it has that already. With `gating`, SwiGLU comes first."""
    if scaling and isinstance(x, Fp8Rows) and x.scaling.equals(scaling):
        return x
    x = unquantized(x)
    if not scaling:
        return gate(x) if gating else x
    return quantize_triton(x, scaling, gating) if x.is_cuda else quantize_torch(gate_torch(x) if gating else x, scaling)


def quantize_slices(x: torch.Tensor, scaling: Scaling | None, slices: int) -> Rows:
    """Do as `quantize`, with scales of its own for each slice of a row."""
    rows = quantize(x.view(len(x) * slices, -1), scaling)
    if not isinstance(rows, Fp8Rows):
        return x
    return replace(rows, codes=rows.codes.view(x.shape), scales=rows.scales.view(len(x), -1))


def quantize_torch(x: torch.Tensor, scaling: Scaling) -> Fp8Rows:
    values, width = x.float(), x.shape[1]
    if scaling.static is not None:
        scales = scaling.static.expand(len(x), 1)
    else:
        group = FP8_BLOCK if scaling.by_group else width
        magnitudes = torch.nn.functional.pad(values.abs(), (0, -width % group))
        scales = magnitudes.unflatten(1, (-1, group)).amax(dim=2).mul_(1 / FP8_MAX)
    scales = scales.clamp(min=_LEAST_SCALE.value)
    if scaling.power_of_two:
        scales = (scales.view(torch.int32) + 0x7FFFFF & 0x7F800000).view(torch.float32)
    return Fp8Rows(saturate(values * _by_column(1 / scales, width, scaling)), scales, scaling, x.dtype)


def saturate(values: torch.Tensor) -> torch.Tensor:
    """Round to the nearest FP8 value. It has no infinity, which becomes a NaN so that it does not pass unnoticed."""
    return values.clamp(-FP8_MAX, FP8_MAX).add_(values * 0).to(FP8)


def _by_column(scales: torch.Tensor, width: int, scaling: Scaling) -> torch.Tensor:
    return scales.repeat_interleave(FP8_BLOCK, dim=1)[:, :width] if scaling.by_group else scales


def quantize_triton(x: torch.Tensor, scaling: Scaling, gating: bool = False) -> Fp8Rows:
    out = Fp8Rows.empty(x, width := x.shape[1] // 2 if gating else x.shape[1], scaling)
    tile = max(FP8_BLOCK, triton.next_power_of_2(width))
    if scaling.by_group or scaling.static is not None:
        tile = min(tile, _GROUPED_TILE)
    _quantize[len(x), triton.cdiv(width, tile)](
        x, out.codes, out.scales, scaling.static, *scaling[:2], SWIGLU if gating else None, width, tile,
        num_warps=min(16, max(1, tile // 512)), **launch_options(x.device),
    )  # fmt: skip
    return out


@triton.jit
def to_fp8(values: tl.tensor) -> tl.tensor:
    """The kernels' form of `saturate`."""
    return (tl.clamp(values, -_MAX, _MAX) + values * 0.0).to(tl.float8e4nv)


@triton.jit
def store_fp8(
    values: tl.tensor,
    row: tl.tensor,
    start: int,
    codes: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    BY_GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Quantise and store a row's values from column `start` on. Past its width they must be zero."""
    tile: tl.constexpr = values.shape[0]
    group: tl.constexpr = _BLOCK if BY_GROUP else tile
    groups: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK if BY_GROUP else 1
    by_group = values.to(tl.float32).reshape(tile // group, group)
    if static is None:
        scale = tl.max(tl.abs(by_group), axis=1) * (1 / _MAX)
    else:
        scale = tl.full((1,), tl.load(static), tl.float32)
    scale = tl.maximum(scale, _LEAST_SCALE)
    if POWER_OF_TWO:
        scale = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
    scaled = (by_group * tl.div_rn(1.0, scale)[:, None]).reshape(tile)
    column, index = start + tl.arange(0, tile), start // group + tl.arange(0, tile // group)
    tl.store(codes + row * WIDTH + column, to_fp8(scaled), column < WIDTH)
    tl.store(scales + row * groups + index, scale, index < groups)


@triton.jit
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    BY_GROUP: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    column = start + tl.arange(0, TILE)
    source = x + row * (WIDTH if ACTIVATION is None else 2 * WIDTH) + column
    await_inputs(OVERLAP)
    values = tl.load(source, column < WIDTH, other=0.0)
    if ACTIVATION is not None:
        values = gated(values, tl.load(source + WIDTH, column < WIDTH, other=0.0), ACTIVATION)
    store_fp8(values, row, start, codes, scales, static, BY_GROUP, POWER_OF_TWO, WIDTH)
