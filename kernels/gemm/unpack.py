"""How the GEMM kernels load a tile of weights in each encoding, and dequantise it in registers.

A small float's bits, put at the low end of a wider one's exponent, are its value times a power of two.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.fp8 import FP8, has_fp8
from ekiden.kernels.gemm.quantized import FLOAT_BITS, Encoding, Matrix, Quantized

# The kernel's values are smaller by these factors, as the whole one would overflow. MXFP4's scales are below 2^40.
_NVFP4_SHORTFALL, _MXFP4_SHORTFALL = tl.constexpr(2.0**8), tl.constexpr(2.0**40)
_LOW_BITS, _SIGN_BITS = (tl.constexpr(bits) for bits in zip(*FLOAT_BITS, strict=True))

# In bfloat16 the compiler would work on half a register at a time. These do the same on pairs.
_MULTIPLY = tl.constexpr("mul.bf16x2 $0, $1, $2;")
# A pair of scales, each times 2^-120, becomes them times 2^118. Each comes out as two copies.
_NVFP4_FACTORS = tl.constexpr("""{
    .reg .b32 pair, first, second;
    .reg .b16 low, high;
    mov.b32 first, 0x7B807B80; mov.b32 second, 0x7A807A80;
    mul.bf16x2 pair, $2, first;
    mul.bf16x2 pair, pair, second;
    mov.b32 {low, high}, pair; mov.b32 $0, {low, low}; mov.b32 $1, {high, high};
}""")
_2_TO_86 = tl.constexpr(86 * 0x800080)  # Added to two bfloat16, it multiplies both by that.
# These make two copies of an INT4 group's offset and of its factor, and apply them to a pair of codes. With the bits of
# `base`, 128 in bfloat16 and 1,024 in float16, the last bit counts ones.
_INT4 = """{{
    .reg .b32 sum;
    lop3.b32 sum, $1, 0x000F000F, {base}, 0xEA; sub.{pair} sum, sum, $2; mul.{pair} $0, sum, $3;
}}"""
_INT4_GROUP = """{{
    .reg .b32 zero, scale;
    and.b32 zero, $2, 15; xor.b32 scale, $2, zero;
    mad.lo.u32 $0, zero, 0x10001, {base}; cvt.rn.{pair}.f32 $1, scale, scale;
}}"""
_INT4_BF16, _INT4_FP16 = (
    tl.constexpr((_INT4_GROUP.format(pair=pair, base=base), _INT4.format(pair=pair, base=base)))
    for pair, base in (("bf16x2", "0x43004300"), ("f16x2", "0x64006400"))
)


class Operands(NamedTuple):
    """A matrix as the kernels take it."""

    codes: torch.Tensor
    group_scales: torch.Tensor | None  # Those of one byte come four in a word.
    row_scales: torch.Tensor | None
    encoding: Encoding

    @classmethod
    def of(cls, weight: Matrix) -> "Operands":
        if not isinstance(weight, Quantized):
            return cls(weight, None, None, Encoding("plain"))
        codes, groups = weight.codes, weight.group_scales
        if codes.dtype is FP8 and not has_fp8(codes.device):
            codes = codes.view(torch.uint8)
        if groups is not None and groups.itemsize == 1:
            width = 4 * triton.cdiv(groups.shape[1], 4)  # The padding of a row completes its last word.
            groups = groups.as_strided((len(groups), width), (max(groups.stride(0), width), 1)).view(torch.int32)
        return cls(codes, groups, weight.row_scales, weight.encoding)


@triton.jit
def weight_rows(columns: tl.tensor, count: int, GATING: tl.constexpr) -> tl.tensor:
    """The rows of a matrix with `count` that give these columns. With `GATING`, each gate comes beside its value."""
    rows = tl.minimum(columns, count - 1)
    return rows // 2 + rows % 2 * (count // 2) if GATING else rows


@triton.jit
def apply_row_scales(acc: tl.tensor, scales: tl.tensor, ENCODING: tl.constexpr, IN_PAIRS: tl.constexpr) -> tl.tensor:
    """Apply what unpacking has left out. That was `IN_PAIRS` in bfloat16 on Hopper."""
    if ENCODING.kind == "mxfp4" and IN_PAIRS:
        acc *= _MXFP4_SHORTFALL
    if scales is not None:
        if ENCODING.divides:
            scales = 1.0 / scales
        acc *= scales * (_NVFP4_SHORTFALL if ENCODING.kind == "nvfp4" else 1.0)
    return acc


@triton.jit
def load_columns(
    rows: tl.tensor, start: int, COUNT: tl.constexpr, END: tl.constexpr, present: tl.tensor = None
) -> tl.tensor:
    offsets = start + tl.arange(0, COUNT)[None, :]
    mask = present
    if END % COUNT:
        mask = offsets < END if present is None else present & (offsets < END)
    return tl.load(rows + offsets) if mask is None else tl.load(rows + offsets, mask, other=0.0)


@triton.jit
def load_weights(
    codes: tl.tensor,
    groups: tl.tensor,
    start: int,
    DEPTH: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    ENCODING: tl.constexpr,
    DTYPE: tl.constexpr,
    HOPPER: tl.constexpr,
) -> tl.tensor:
    """Load and dequantise a tile, [columns, TILE_DEPTH], with all but the row scales applied."""
    scales = None
    if groups is not None:
        span: tl.constexpr = ENCODING.group * (4 if groups.dtype.element_ty.is_int() else 1)
        scales = load_columns(groups, start // span, (TILE_DEPTH + span - 1) // span, (DEPTH + span - 1) // span)
        if ENCODING.kind == "mxfp4" and span > TILE_DEPTH:
            scales >>= start % span // ENCODING.group * 8
    if ENCODING.kind == "plain":
        weights = load_columns(codes, start, TILE_DEPTH, DEPTH)
    elif ENCODING.kind == "fp8":
        weights = _unpack_fp8(load_columns(codes, start, TILE_DEPTH, DEPTH), scales)
    else:
        words = load_columns(codes, start // 8, TILE_DEPTH // 8, (DEPTH + 31) // 32 * 4)
        weights = unpack_words(words, scales, ENCODING, DTYPE, HOPPER)
    return weights.reshape(codes.shape[0], TILE_DEPTH).to(DTYPE)


@triton.jit
def unpack_words(
    words: tl.tensor, scales: tl.tensor, ENCODING: tl.constexpr, DTYPE: tl.constexpr, HOPPER: tl.constexpr
) -> tl.tensor:
    """Dequantise a tile of swizzled 4-bit codes with its group scales. The result is in order, but not yet flat."""
    in_pairs: tl.constexpr = HOPPER and DTYPE.is_bf16()
    if ENCODING.kind == "nvfp4":
        weights = _unpack_nvfp4(words, scales, in_pairs)
    elif ENCODING.kind == "mxfp4":
        weights = _unpack_mxfp4(words, scales, in_pairs)
    else:
        weights = _unpack_int4(words, scales, DTYPE, HOPPER)
    return weights


@triton.jit
def _unpack_fp8(codes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    if codes.dtype.is_uint8():  # On a GPU without FP8.
        bits = codes.to(tl.uint16)
        values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:  # Straight to bfloat16, it would go through a slow unit, a value at a time.
        values = codes.to(tl.float32)
    if scales is not None:
        values = (
            values.reshape(scales.shape[0], scales.shape[1], codes.shape[1] // scales.shape[1]) * scales[:, :, None]
        )
    return values


@triton.jit
def _unpack_nvfp4(words: tl.tensor, scales: tl.tensor, IN_PAIRS: tl.constexpr) -> tl.tensor:
    """Compute code * group scale / _NVFP4_SHORTFALL, exactly."""
    rows: tl.constexpr = words.shape[0]
    groups: tl.constexpr = 4 * scales.shape[1]
    scale_pairs = tl.join(scales, scales >> 8).to(tl.uint32, bitcast=True) & 0xFF00FF
    if IN_PAIRS:
        low, high = tl.inline_asm_elementwise(_NVFP4_FACTORS, "=r,=r,r", [scale_pairs << 4], (tl.uint32,) * 2, True, 1)
        factors = tl.join(low, high).permute(0, 1, 3, 2).reshape(rows, groups, 1)
        values = _split_pairs(_multiply_pairs(_pairs(words, 6, groups), factors), tl.bfloat16)
    else:
        factors = _split_pairs(scale_pairs << 7, tl.float16).permute(0, 1, 3, 2).reshape(rows, groups, 1, 1)
        factors *= tl.full((), 2.0**14, tl.float16)
        values = _split_pairs(_pairs(words, 9, groups), tl.float16) * factors
    return values


@triton.jit
def _unpack_mxfp4(words: tl.tensor, scales: tl.tensor, IN_PAIRS: tl.constexpr) -> tl.tensor:
    """Compute code * group scale, exactly. `IN_PAIRS` it is less by _MXFP4_SHORTFALL."""
    groups: tl.constexpr = words.shape[1] // 4
    if groups == 2:
        by_byte = tl.join(scales, scales >> 8)
    else:
        by_byte = tl.join(tl.join(scales, scales >> 16), tl.join(scales >> 8, scales >> 24))
    exponents = by_byte.to(tl.uint32, bitcast=True).reshape(words.shape[0], groups, 1) & 0xFF
    if IN_PAIRS:
        values = _split_pairs(_multiply_pairs(_pairs(words, 6, groups), exponents * 0x800080 + _2_TO_86), tl.bfloat16)
    else:
        codes = _split_pairs(_pairs(words, 9, groups), tl.float16).to(tl.float32) * 2.0**14
        values = codes * (exponents << 23).to(tl.float32, bitcast=True)[:, :, :, None]
    return values


@triton.jit
def _unpack_int4(words: tl.tensor, scales: tl.tensor, DTYPE: tl.constexpr, HOPPER: tl.constexpr) -> tl.tensor:
    """Compute (code - zero point) * scale. The difference is exact, and the scale and the product are in DTYPE."""
    codes, bits = _pairs(words, None, scales.shape[1]), scales.to(tl.uint32, bitcast=True)[:, :, None]
    if HOPPER and DTYPE.primitive_bitwidth == 16:
        texts: tl.constexpr = _INT4_BF16 if DTYPE.is_bf16() else _INT4_FP16
        offsets, factors = tl.inline_asm_elementwise(texts[0], "=r,=r,r", [bits], (tl.uint32,) * 2, True, 1)
        pairs = tl.inline_asm_elementwise(texts[1], "=r,r,r,r", [codes, offsets, factors], tl.uint32, True, 1)
        values = _split_pairs(pairs, DTYPE)
    else:
        differences = _split_pairs(codes & 0xF000F, tl.uint16).to(tl.int32) - (bits & 15).to(tl.int32)[:, :, :, None]
        values = differences.to(DTYPE) * (bits >> 4 << 4).to(tl.float32, bitcast=True).to(DTYPE)[:, :, :, None]
    return values


@triton.jit
def _multiply_pairs(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(_MULTIPLY, "=r,r,r", [first, second], tl.uint32, True, 1)


@triton.jit
def _pairs(words: tl.tensor, TO: tl.constexpr, GROUPS: tl.constexpr) -> tl.tensor:
    """Extract [rows, GROUPS, pairs] from swizzled words, in column order.

    Each half has a float's magnitude at bit TO and its sign on top, or without TO an integer in its low four bits.
    """
    quads = words.to(tl.uint32, bitcast=True).reshape(words.shape[0], words.shape[1] // 4, 4)
    pairs = tl.join(
        tl.join(_pair(quads, 0, TO), _pair(quads, 2, TO)), tl.join(_pair(quads, 1, TO), _pair(quads, 3, TO))
    )
    return pairs.permute(0, 1, 3, 4, 2).reshape(words.shape[0], GROUPS, 4 * words.shape[1] // GROUPS)


@triton.jit
def _pair(words: tl.tensor, INDEX: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    if TO is None:
        pair = words >> 4 * INDEX
    else:
        shift: tl.constexpr = TO - _LOW_BITS[INDEX]
        magnitudes = words << shift if shift >= 0 else words >> -shift
        pair = magnitudes & 0x70007 << TO | words << 15 - _SIGN_BITS[INDEX] & 0x80008000
    return pair


@triton.jit
def _split_pairs(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)
