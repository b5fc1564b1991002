"""Weight-only quantisation: matrices that stay packed as NVFP4 or FP8, and how a GEMM dequantises a tile."""

from dataclasses import dataclass, replace
from functools import cache

import torch
import triton
import triton.language as tl

NVFP4_GROUP, FP8_BLOCK = 16, 128
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Bit 3 of a code is its sign.
# The kernel's NVFP4 values are smaller by this factor, as the whole one would overflow.
NVFP4_SHORTFALL = tl.constexpr(256.0)

# On a GPU, NVFP4 codes are swizzled over words, so that a thread loads just the ones that its matrix instructions take.
# Of each 32 columns, word t holds the pairs t, t + 4, t + 8 and t + 12, with the even column in its low half.
SWIZZLE_COLUMNS = 32
# The bit of a half at which each of those pairs has its magnitude, and its sign. bfloat16 wants them at 6 and 15.
_MAGNITUDES, _SIGNS = tl.constexpr((6, 3, 0, 9)), tl.constexpr((15, 12, 14, 13))

# In bfloat16 the compiler would work on half a register at a time. These do the same on pairs.
_MULTIPLY = tl.constexpr("mul.bf16x2 $0, $1, $2;")
# A pair of scales, each times 2^-120, becomes them times 2^118. Each comes out as two copies.
_FACTORS = tl.constexpr("""{
    .reg .b32 pair, first, second;
    .reg .b16 low, high;
    mov.b32 first, 0x7B807B80; mov.b32 second, 0x7A807A80;
    mul.bf16x2 pair, $2, first;
    mul.bf16x2 pair, pair, second;
    mov.b32 {low, high}, pair; mov.b32 $0, {low, low}; mov.b32 $1, {high, high};
}""")


@dataclass(frozen=True)
class Quantized:
    """A quantised matrix, whose values are code * group scale * row scale."""

    codes: torch.Tensor  # FP8, or NVFP4: uint8 with an even column in each low nibble, or swizzled into int32.
    group_scales: torch.Tensor | None  # FP8 for each 16 columns of NVFP4, or float32 for each 128 of FP8.
    row_scales: torch.Tensor | None  # float32, [rows, 1]. Matrices that are joined each bring their own.
    divides: bool = False  # Whether the row scales divide instead.

    @property
    def is_nvfp4(self) -> bool:
        return not self.codes.is_floating_point()

    @property
    def format(self) -> str:
        if self.is_nvfp4:
            return "NVFP4"
        return "FP8" if self.group_scales is None else "block FP8"

    @property
    def shape(self) -> torch.Size:
        if self.group_scales is None or not self.is_nvfp4:
            return self.codes.shape
        return torch.Size([len(self.codes), NVFP4_GROUP * self.group_scales.shape[1]])

    def __getitem__(self, rows: slice) -> "Quantized":
        group_scales, row_scales = (
            None if scales is None else scales[rows] for scales in (self.group_scales, self.row_scales)
        )
        return replace(self, codes=self.codes[rows], group_scales=group_scales, row_scales=row_scales)

    def unpack(self) -> torch.Tensor:
        """Dequantise the whole matrix to float32. This is the torch form."""
        codes = _unswizzle(self.codes)[:, : self.shape[1] // 2] if self.codes.dtype == torch.int32 else self.codes
        values = _look_up(codes, _byte_values(self.is_nvfp4, codes.device)).view(self.shape)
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


def swizzle(codes: torch.Tensor) -> torch.Tensor:
    """Reorder NVFP4 bytes into the int32 words that the kernel loads. Zeros pad the last four."""
    pairs = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (SWIZZLE_COLUMNS // 2))).unflatten(1, (-1, 4, 4))
    words = torch.zeros_like(pairs[:, :, 0], dtype=torch.int32)
    for pair, magnitude, sign in zip(pairs.unbind(2), _MAGNITUDES.value, _SIGNS.value, strict=True):
        halves = pair.int() * 0x1001
        words |= (halves & 0x70007) << magnitude | (halves & 0x80008) << sign - 3
    return words.flatten(1)


def _unswizzle(words: torch.Tensor) -> torch.Tensor:
    """Undo `swizzle`."""
    pairs = []
    for magnitude, sign in zip(_MAGNITUDES.value, _SIGNS.value, strict=True):
        halves = words >> magnitude & 0x70007 | words >> sign - 3 & 0x80008
        pairs.append((halves | halves >> 12).to(torch.uint8).unflatten(1, (-1, 4)))
    return torch.stack(pairs, dim=2).flatten(1)


def _look_up(codes: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(torch.float32)


@cache
def _byte_values(nvfp4: bool, device: torch.device) -> torch.Tensor:
    """Build the table from a byte to its value. A pair of NVFP4 values is one word, so it takes one look-up."""
    byte = torch.arange(256, device=device)
    if not nvfp4:
        return byte.to(torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.tensor([*E2M1, *(-value for value in E2M1)], device=device)
    return torch.stack([values[byte % 16], values[byte // 16]], dim=1).view(torch.int64)[:, 0]


@triton.jit
def unpack_nvfp4(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Dequantise words of swizzled codes and of four scales to code * group scale / NVFP4_SHORTFALL, exactly.

    A small float's bits, put at the low end of a wider one's exponent, are its value times a power of two.
    """
    rows: tl.constexpr = words.shape[0]
    groups: tl.constexpr = 4 * scales.shape[1]
    scale_pairs = tl.join(scales, scales >> 8).to(tl.uint32, bitcast=True) & 0xFF00FF
    if HOPPER and DTYPE.is_bf16():
        low, high = tl.inline_asm_elementwise(_FACTORS, "=r,=r,r", [scale_pairs << 4], (tl.uint32,) * 2, True, 1)
        factors = tl.join(low, high).permute(0, 1, 3, 2).reshape(rows, groups, 1)
        pairs = tl.inline_asm_elementwise(_MULTIPLY, "=r,r,r", [_pairs(words, 6), factors], tl.uint32, True, 1)
        values = _split_pairs(pairs, DTYPE)
    else:
        factors = _split_pairs(scale_pairs << 7, tl.float16).permute(0, 1, 3, 2).reshape(rows, groups, 1, 1)
        factors *= tl.full((), 2.0**14, tl.float16)
        values = _split_pairs(_pairs(words, 9), tl.float16) * factors
    return values.reshape(rows, 16 * groups).to(DTYPE)


@triton.jit
def _pairs(words: tl.tensor, TO: tl.constexpr) -> tl.tensor:
    """Extract [rows, groups, 8] pairs in column order, each half with its magnitude at bit TO and its sign on top."""
    quads = words.to(tl.uint32, bitcast=True).reshape(words.shape[0], words.shape[1] // 4, 4)
    pairs = tl.join(
        tl.join(_pair(quads, 0, TO), _pair(quads, 2, TO)), tl.join(_pair(quads, 1, TO), _pair(quads, 3, TO))
    )
    return pairs.permute(0, 1, 3, 4, 2).reshape(words.shape[0], words.shape[1] // 2, 8)


@triton.jit
def _pair(words: tl.tensor, INDEX: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    shift: tl.constexpr = TO - _MAGNITUDES[INDEX]
    magnitudes = words << shift if shift >= 0 else words >> -shift
    return magnitudes & 0x70007 << TO | words << 15 - _SIGNS[INDEX] & 0x80008000


@triton.jit
def _split_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
