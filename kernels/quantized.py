"""Weights that stay packed in memory, as NVFP4 or FP8, and how a matrix product unpacks a tile of them."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import triton
import triton.language as tl

NVFP4_GROUP, FP8_BLOCK = 16, 128
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Bit 3 of a code is its sign.
# The kernel's NVFP4 values are smaller by this factor, as the whole one would overflow.
NVFP4_SHORTFALL = tl.constexpr(256.0)


@dataclass(frozen=True)
class Quantized:
    """A matrix whose values are code * group scale * row scale."""

    codes: torch.Tensor  # uint8 with an even column in each low nibble, or FP8.
    group_scales: torch.Tensor | None  # FP8 for each 16 columns of NVFP4, or float32 for each 128 of FP8.
    row_scales: torch.Tensor | None  # float32, [rows, 1]. Matrices that are joined each bring their own.
    divides: bool = False  # Whether the row scales divide instead.

    @property
    def is_nvfp4(self) -> bool:
        return self.codes.dtype == torch.uint8

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.codes.shape[1] * (2 if self.is_nvfp4 else 1)])

    def __getitem__(self, rows: slice) -> "Quantized":
        groups, own = (None if scales is None else scales[rows] for scales in (self.group_scales, self.row_scales))
        return replace(self, codes=self.codes[rows], group_scales=groups, row_scales=own)

    def unpack(self) -> torch.Tensor:
        """The torch form, in float32."""
        values = _look_up(self.codes, _byte_values(self.is_nvfp4, self.codes.device)).view(self.shape)
        if self.group_scales is None:
            assert self.row_scales is not None
            return values.mul_(self.row_scales)
        if self.row_scales is None:
            return values.mul_(self.group_scales.repeat_interleave(FP8_BLOCK, dim=1)[:, : self.shape[1]])
        scales = _look_up(self.group_scales, _byte_values(False, self.codes.device)).view(self.group_scales.shape)
        scales = scales.div_(self.row_scales) if self.divides else scales.mul_(self.row_scales)
        values.unflatten(1, (-1, NVFP4_GROUP)).mul_(scales[:, :, None])
        return values


Matrix = torch.Tensor | Quantized


def _look_up(codes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(torch.float32)


@cache
def _byte_values(nvfp4: bool, device: torch.device) -> torch.Tensor:
    """What each byte stands for. A pair of NVFP4 values is one word, so that it is looked up at once."""
    byte = torch.arange(256, device=device)
    if not nvfp4:
        return byte.to(torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=device)
    return torch.stack([values[byte % 16], values[byte // 16]], dim=1).view(torch.int64)[:, 0]


@triton.jit
def unpack_nvfp4(words: tl.tensor, scale_words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """[rows, 8 * words]: code * group scale / NVFP4_SHORTFALL, exactly. A word holds eight codes, or four scales.

    A code's three bits, put at the low end of a 16-bit float's exponent, are its value times a power of two.
    """
    is_bfloat: tl.constexpr = DTYPE.is_bf16()
    half: tl.constexpr = tl.bfloat16 if is_bfloat else tl.float16
    low: tl.constexpr = 6 if is_bfloat else 9
    rows: tl.constexpr = words.shape[0]
    count: tl.constexpr = words.shape[1]
    byte = (scale_words[:, :, None] >> (tl.arange(0, 8) // 2 * 8)[None, None, :]).reshape(rows, count) & 0x7F
    scales = (byte << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    scales = (scales * (2.0**126 if is_bfloat else 2.0**14)).to(half)

    upper = words >> 8
    even, odd = (
        tl.join(_spread(words, 0, low), _spread(upper, 0, low)),
        tl.join(_spread(words, 4, low), _spread(upper, 4, low)),
    )
    pairs = tl.join(even, odd).reshape(rows, count, 4)
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).permute(0, 1, 3, 2).reshape(rows, count, 8)
    return (codes.to(half, bitcast=True) * scales[:, :, None]).reshape(rows, 8 * count).to(DTYPE)


@triton.jit
def _spread(words: tl.tensor, AT: tl.constexpr, LOW: tl.constexpr) -> tl.tensor:
    """The codes at this bit of both halves of a word, as two 16-bit floats."""
    codes = words.to(tl.uint32, bitcast=True) & (0x000F000F << AT)
    if LOW == 6:  # The two copies do not overlap, so one multiplication makes both.
        moved = codes * (0x1040 >> AT) & 0x81C081C0
    else:
        moved = (codes << (12 - AT) & 0x80008000) | (codes << (9 - AT) & 0x0E000E00)
    return moved.to(tl.int32, bitcast=True)
