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

# In bfloat16 the compiler would work on half a register at a time. These do the same on pairs.
# A scale's byte becomes two copies of it times 2^-120, and then times 2^118.
_FACTORS = tl.constexpr("""{
    .reg .b32 pair, first, second;
    mov.b32 first, 0x7B807B80; mov.b32 second, 0x7A807A80;
    mul.lo.u32 pair, $1, 0x100010;
    mul.bf16x2 pair, pair, first;
    mul.bf16x2 $0, pair, second;
}""")
# A byte's codes go to the halves of a word, and each is copied to both its sign and its exponent.
_PAIR = tl.constexpr("""{
    .reg .b32 pair;
    mul.lo.u32 pair, $1, 0x1001; and.b32 pair, pair, 0x000F000F;
    mul.lo.u32 pair, pair, 0x1040; and.b32 pair, pair, 0x81C081C0;
    mul.bf16x2 $0, pair, $2;
}""")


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
def unpack_nvfp4(codes: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """From the bytes of both, code * group scale / NVFP4_SHORTFALL, exactly.

    A small float's bits, put at the low end of a wider one's exponent, are its value times a power of two.
    """
    rows: tl.constexpr = codes.shape[0]
    groups: tl.constexpr = scales.shape[1]
    if HOPPER and DTYPE.is_bf16():
        factors = tl.inline_asm_elementwise(_FACTORS, "=r,r", [scales.to(tl.uint32)], tl.uint32, True, 1)
        factors = factors[:, :, None].broadcast_to(rows, groups, 8).reshape(codes.shape)
        pairs = tl.inline_asm_elementwise(_PAIR, "=r,r,r", [codes.to(tl.uint32), factors], tl.uint32, True, 1)
        values = _split_pairs(pairs, DTYPE)
    else:
        pairs = codes.to(tl.uint32) * 0x1001 & 0x000F000F
        values = _split_pairs((pairs << 12 & 0x80008000) | (pairs << 9 & 0x0E000E00), tl.float16)
        factors = (scales.to(tl.uint16) << 7).to(tl.float16, bitcast=True) * tl.full((1, 1), 2.0**14, tl.float16)
        values = values.reshape(rows, groups, 16) * factors[:, :, None]
    return values.reshape(rows, 16 * groups).to(DTYPE)


@triton.jit
def _split_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
