"""Quantised matrices, which stay packed in memory, and their torch form. unpack.py has the kernel's."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import torch

from ekiden.kernels.fp8 import FP8, Scaling

NVFP4_GROUP, MXFP4_GROUP = 16, 32
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # Bit 3 of a code is its sign.

# On a GPU, 4-bit codes are swizzled over words, so that a thread loads just the ones that its matrix instructions take.
# Of each 32 columns, word t holds the pairs t, t + 4, t + 8 and t + 12, with the even column in its low half.
SWIZZLE_COLUMNS = 32
# The bit of a half at which each of those pairs has its three low bits, and its high one. bfloat16 wants a float's at 6
# and 15.
FLOAT_BITS, _INTEGER_BITS = ((6, 15), (3, 12), (0, 14), (9, 13)), ((0, 3), (4, 7), (8, 11), (12, 15))


class Encoding(NamedTuple):
    """What a matrix's codes and scales mean.

    kind   code                       group scale                                          row scale
    fp8    E4M3                       float32, or none                                     if there is no other
    nvfp4  E2M1                       E4M3                                                 yes
    mxfp4  E2M1                       E8M0, a byte                                         no
    int4   0 to 15, less a zero point float32, whose four low bits are that zero point     no
    """

    kind: Literal["plain", "fp8", "nvfp4", "mxfp4", "int4"]
    group: int = 0  # The columns that share a group scale.
    divides: bool = False  # Whether the row scales divide instead.


@dataclass(frozen=True)
class Quantized:
    """A quantised matrix, whose values are code * group scale * row scale."""

    encoding: Encoding
    codes: torch.Tensor  # FP8, or 4-bit codes: uint8 with an even column in each low nibble, or swizzled into int32.
    group_scales: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None  # float32, [rows, 1]. Matrices that are joined each bring their own.
    activations: Scaling | None = None  # If it multiplies FP8 activations.
    block_scales: torch.Tensor | None = None  # For cuBLASLt: the group scales once for each 128 rows that share them.

    @property
    def format(self) -> str:
        kind, group, divides = self.encoding
        unit = group if self.block_scales is None else f"{group}x{group}"
        name = kind.upper() + f" by {unit}" * bool(group) + " with dividing scales" * divides
        if not self.activations:
            return name
        return f"{name} and FP8 activations by {'group' if self.activations.by_group else 'token'}"

    @property
    def shape(self) -> torch.Size:
        if self.group_scales is None or self.encoding.kind == "fp8":
            return self.codes.shape
        return torch.Size([len(self.codes), self.encoding.group * self.group_scales.shape[1]])

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def __getitem__(self, rows: slice) -> "Quantized":
        group_scales, row_scales = (
            None if scales is None else scales[rows] for scales in (self.group_scales, self.row_scales)
        )
        return Quantized(self.encoding, self.codes[rows], group_scales, row_scales, self.activations)

    def float(self) -> torch.Tensor:
        """Dequantise the whole matrix."""
        (kind, group, divides), codes, scales = self.encoding, self.codes, self.group_scales
        if codes.dtype == torch.int32:
            codes = _unswizzle(codes, kind)[:, : self.shape[1] // 2]
        values = _look_up(codes, kind)
        if scales is None:
            assert self.row_scales is not None
            return values.mul_(self.row_scales)
        if kind == "fp8":
            return values.mul_(scales.repeat_interleave(group, dim=1)[:, : self.shape[1]])
        by_group = values.unflatten(1, (-1, group))
        if kind == "int4":
            by_group.sub_((scales.view(torch.int32) & 15)[:, :, None])
            scales = (scales.view(torch.int32) & ~15).view(torch.float32)
        elif kind == "mxfp4":
            scales = (scales.int() << 23).view(torch.float32)
        elif self.row_scales is not None:
            scales = _look_up(scales, "fp8") / self.row_scales if divides else _look_up(scales, "fp8") * self.row_scales
        by_group.mul_(scales[:, :, None])
        return values


Matrix = torch.Tensor | Quantized


def activations_of(weight: Matrix) -> Scaling | None:
    return weight.activations if isinstance(weight, Quantized) else None


def split_columns(weight: Matrix, count: int) -> list[Matrix]:
    """Copy a matrix on a CPU into this many, each with whole groups of its columns."""
    if not isinstance(weight, Quantized):
        return [piece.contiguous() for piece in weight.chunk(count, dim=1)]
    groups = [None] * count if weight.group_scales is None else weight.group_scales.chunk(count, dim=1)
    weight = replace(weight, block_scales=None)
    return [
        replace(weight, codes=codes.contiguous(), group_scales=None if scales is None else scales.contiguous())
        for codes, scales in zip(weight.codes.chunk(count, dim=1), groups, strict=True)
    ]


def with_zero_points(scales: torch.Tensor, zero_points: torch.Tensor | int) -> torch.Tensor:
    """Make INT4's group scales. A 16-bit scale loses nothing, and the kernel needs one load for both."""
    return (scales.float().view(torch.int32) & ~15 | zero_points).view(torch.float32)


def swizzle(codes: torch.Tensor, kind: str) -> torch.Tensor:
    """Reorder bytes of 4-bit codes into the int32 words that the kernel loads. Zeros pad the last four."""
    pairs = torch.nn.functional.pad(codes, (0, -codes.shape[1] % (SWIZZLE_COLUMNS // 2))).unflatten(1, (-1, 4, 4))
    words = torch.zeros_like(pairs[:, :, 0], dtype=torch.int32)
    for pair, (low, high) in zip(pairs.unbind(2), _INTEGER_BITS if kind == "int4" else FLOAT_BITS, strict=True):
        halves = pair.int() * 0x1001
        words |= (halves & 0x70007) << low | (halves & 0x80008) << high - 3
    return words.flatten(1)


def _unswizzle(words: torch.Tensor, kind: str) -> torch.Tensor:
    pairs = []
    for low, high in _INTEGER_BITS if kind == "int4" else FLOAT_BITS:
        halves = words >> low & 0x70007 | words >> high - 3 & 0x80008
        pairs.append((halves | halves >> 12).to(torch.uint8).unflatten(1, (-1, 4)))
    return torch.stack(pairs, dim=2).flatten(1)


def _look_up(codes: torch.Tensor, kind: str) -> torch.Tensor:
    values = _byte_values(kind, codes.device).index_select(0, codes.view(torch.uint8).flatten().int())
    return values.view(torch.float32).view(len(codes), -1)


@cache
def _byte_values(kind: str, device: torch.device) -> torch.Tensor:
    """Build the table from a byte to its value. A pair of 4-bit values is one word, so it takes one look-up."""
    byte = torch.arange(256, device=device)
    if kind == "fp8":
        return byte.to(torch.uint8).view(FP8).float()
    nibbles = range(16) if kind == "int4" else [*E2M1, *(-value for value in E2M1)]
    values = torch.tensor(nibbles, dtype=torch.float32, device=device)
    return torch.stack([values[byte % 16], values[byte // 16]], dim=1).view(torch.int64)[:, 0]
