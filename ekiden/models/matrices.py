"""Takes a layer's matrix from a checkpoint's tensors, in whatever format those have."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from ekiden.core.errors import StartupError
from ekiden.kernels.fp8 import FP8, FP8_BLOCK, Scaling, has_fp8
from ekiden.kernels.gemm.quantized import Encoding, Matrix, Quantized, with_zero_points
from ekiden.models.damage import LARGEST_WEIGHT
from ekiden.models.quant_formats import Format
from ekiden.models.shards import FLOAT_TYPES, Expected, Part, Shard
from ekiden.models.weights import Weights
from ekiden.parallel.ranks import IndivisibleError, Ranks

_FP8_TYPE, _BYTES, _WORDS = ("F8_E4M3",), ("U8",), ("I32",)
_GROUP_SCALES = {"nvfp4": (FP8, _FP8_TYPE), "mxfp4": (torch.uint8, _BYTES)}
_INT4_GROUPS = 32, 128  # The least and the most columns that share a scale in memory.
_SYMMETRIC_ZERO_POINT = 8
_DAMAGED_POWER = 127 + 40  # As E8M0, a scale of 2^40, which the kernel could not take. Its NaN is 255.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where a word has each of its eight rows.
# Each part with its type in memory, by its field of `Quantized`.
_Parts = dict[str, tuple[Part, torch.dtype]]


def take_experts(weights: Weights, name: str, own: range, count: int, projections: Mapping[str, Shard]) -> Matrix:
    """Take these projections of this rank's experts, as one matrix. The layer has `count` of them."""

    def modules(experts: range) -> dict[str, Shard]:
        return {f"{name}.{index}.{part}": shard for index in experts for part, shard in projections.items()}

    if weights.one_expert_for_all:
        before = weights.nbytes
        stack = take_matrix(weights, modules(own[:1]), len(own), [*projections] * count)
        weights.expert_stacks.append((stack, weights.nbytes - before, count))
        return stack
    weights.unread += [f"{name}."] * (len(own) < count)
    return take_matrix(weights, modules(own), scaled_with=modules(range(count)))


def take_matrix(
    weights: Weights, modules: Mapping[str, Shard], copies: int = 1, scaled_with: Collection[str] = ()
) -> Matrix:
    """Take these modules' weights, concatenated along their rows. Quantised ones stay packed.

    With `copies`, the matrix is sized for that many of each module. A static scale of its activations is the greatest
    of those of `scaled_with`, or else of its own modules.
    """
    weights.matrices.append(modules)
    formats = {name: weights.formats(name) for name in modules}
    (first, quant), *others = ((name, one and one._replace(input_scale="")) for name, one in formats.items())
    if other := next((name for name, one in others if one != quant), None):
        raise StartupError(f"{first} and {other} run as one matrix, so they must be quantised alike")
    if not quant:
        return weights.take_parts([_repeated(shard.of(f"{name}.weight"), copies) for name, shard in modules.items()])
    encoding = _encoding(quant, first, modules[first], weights.ranks)
    by_module = [_parts(quant, encoding, name, shard) for name, shard in modules.items()]
    tensors = {
        field: weights.take_parts(
            [_repeated(parts[field][0], copies) for parts in by_module],
            dtype,
            aligned_rows=dtype.itemsize == 1,
            swizzled=encoding.kind if field == "codes" and encoding.kind != "fp8" else "",
        )
        for field, (_, dtype) in by_module[0].items()
    }
    activations = quant.activations
    if not scaled_with and all(_has_library_blocks(quant, shard) for shard in modules.values()):  # Experts need none.
        blocks = [_by_block(parts["group_scales"][0]) for parts in by_module]
        tensors["block_scales"] = weights.take_parts(blocks, torch.float32)
    if quant.is_static:
        scaled = ((name, weights.formats(name)) for name in scaled_with or modules)
        names = (f"{name}.{one.input_scale}" for name, one in scaled if one and one.input_scale)
        # Calibration may have missed the one expert that is named, and reached the others.
        activations = _static_scaling(
            weights, list(scaled_with if scaled_with and weights.one_expert_for_all else names)
        )
    return Quantized(encoding, **tensors, activations=activations if has_fp8(tensors["codes"].device) else None)


def _repeated(part: Part, copies: int) -> Part:
    return part if copies == 1 else part._replace(shape=(part.shape[0] * copies, *part.shape[1:]))


def _has_library_blocks(quant: Format, shard: Shard) -> bool:
    """Whether cuBLASLt can scale this shard by block: each 128 of its rows must come from one stored row of blocks.

    It reads each such row of scales as padded to a multiple of four. `torch._scaled_mm` refuses the padding, and gives
    wrong values where that is missing, so the width must need none.
    """
    by_group = quant.encoding == Encoding("fp8", FP8_BLOCK) and quant.activations and quant.activations.by_group
    (height, width), rows = shard.kept_shape, shard.kept_rows
    if not by_group or height % FP8_BLOCK or width % (4 * FP8_BLOCK):
        return False
    runs = (rows[start : start + FP8_BLOCK] for start in range(0, height, FP8_BLOCK))
    return max(rows) < shard.shape[0] and all(min(run) // FP8_BLOCK == max(run) // FP8_BLOCK for run in runs)


def _by_block(scales: Part) -> Part:
    rows, groups = scales.shape
    return Part((rows // FP8_BLOCK, groups), scales.sources, lambda stored: scales.make(stored)[::FP8_BLOCK])


def _static_scaling(weights: Weights, names: Sequence[str]) -> Scaling | None:
    """Take the greatest of these calibrated scales. If there is none, activations stay as they are."""
    if not names:
        return None
    scale = weights.take_parts([_per_tensor(name, 1) for name in names], torch.float32).amax()
    return Scaling(static=scale) if scale.is_meta or scale > 0 else None


def dequantized(weights: Weights, name: str, shard: Shard) -> Part:
    """Describe a module's weight as it is after dequantising it once, at load."""
    weights.matrices.append({name: shard})
    return _plain(weights, name, shard)


def take_plain(weights: Weights, modules: Mapping[str, Shard]) -> torch.Tensor:
    """Do as `take_matrix` for one that never stays packed, such as a router's. `ekiden quantize` leaves it alone."""
    return weights.take_parts([_plain(weights, name, shard) for name, shard in modules.items()])


def _plain(weights: Weights, name: str, shard: Shard) -> Part:
    if not (quant := weights.formats(name)):
        return shard.of(f"{name}.weight")
    parts = _parts(quant, encoding := _encoding(quant, name, shard, weights.ranks), name, shard)

    def make(*stored: torch.Tensor) -> torch.Tensor:
        sources = iter(stored)
        tensors: dict[str, Any] = {
            field: part.make(*islice(sources, len(part.sources))).to(dtype).contiguous()
            for field, (part, dtype) in parts.items()
        }
        return Quantized(encoding, **tensors)[: len(tensors["codes"])].float()  # Scales may cover padding too.

    return Part(shard.kept_shape, {name: one for part, _ in parts.values() for name, one in part.sources.items()}, make)


def _encoding(quant: Format, name: str, shard: Shard, ranks: Ranks) -> Encoding:
    """Choose the encoding in memory, and refuse a slice that cuts through its groups."""
    encoding, (_, whole), (_, width) = quant.encoding, shard.shape, shard.kept_shape
    width //= (slices := ranks.own_slices if shard.columns else 1)
    if encoding.kind == "int4":  # A scale is repeated, if its group is too wide or a rank has only a part of it.
        encoding = encoding._replace(group=max(_INT4_GROUPS[0], math.gcd(encoding.group, width, _INT4_GROUPS[1])))
    if encoding.kind != "fp8" and whole % encoding.group:
        raise StartupError(
            f"{name} has {whole} columns, and {encoding.kind.upper()} needs a multiple of {encoding.group}"
        )
    unit = (encoding.group or 1) * (4 if slices > 1 and encoding.kind in _GROUP_SCALES else 1)  # A word of scales.
    if width % unit and (encoding.kind != "fp8" or width != whole):
        raise IndivisibleError(
            f"{name} can be cut only at every {unit} columns, for its scales, and with {ranks.flag} {ranks.slices} a "
            f"slice has {width}"
        )
    return encoding


def _parts(quant: Format, encoding: Encoding, name: str, shard: Shard) -> _Parts:
    (rows, width), (kept_rows, kept_width) = shard.shape, shard.kept_shape
    codes, scale, group = f"{name}.{quant.codes}", f"{name}.{quant.scale}", encoding.group
    if encoding.kind == "int4":
        return _int4_parts(quant, group, name, shard)
    if encoding.kind != "fp8":
        dtype, types = _GROUP_SCALES[encoding.kind]
        packed, scales = (
            Part(
                (kept_rows, kept_width // unit),
                {key: Expected((rows, width // unit), kind)},
                partial(shard.cut, unit=unit),
            )
            for key, unit, kind in ((codes, 2, _BYTES), (scale, group, types))
        )
        if encoding.kind == "mxfp4":
            scales = _refusing(scales, lambda powers: powers.view(torch.uint8) >= _DAMAGED_POWER)
        parts = {"codes": (packed, torch.uint8), "group_scales": (scales, dtype)}
        if quant.tensor_scale:
            whole = _per_tensor(f"{name}.{quant.tensor_scale}", kept_rows)
            least = 1 / LARGEST_WEIGHT if encoding.divides else 0
            parts["row_scales"] = _refusing(whole, lambda scale: scale.abs() < least), torch.float32
        return parts

    parts = {"codes": (Part(shard.kept_shape, {codes: Expected(shard.shape, _FP8_TYPE)}, shard.cut), FP8)}
    if quant.tensor_scale:
        return parts | {"row_scales": (_per_tensor(f"{name}.{quant.tensor_scale}", kept_rows), torch.float32)}
    if not group:
        by_row = Shard((rows, 1), shard.rows)
        scales = Part(
            (kept_rows, 1), {scale: Expected((rows,), squeezed=True)}, lambda all: by_row.cut(all.view(-1, 1))
        )
        return parts | {"row_scales": (scales, torch.float32)}
    # Each row gets its block's scales, so matrices can be joined and cut at any row.
    blocks = -(-rows // FP8_BLOCK), -(-width // FP8_BLOCK)
    scales = Part(
        (kept_rows, -(-kept_width // FP8_BLOCK)),
        {scale: Expected(blocks, squeezed=True)},
        lambda all: shard.cut(all.view(blocks), FP8_BLOCK, FP8_BLOCK),
    )
    return parts | {"group_scales": (scales, torch.float32)}


def _refusing(scales: Part, is_damaged: Callable[[torch.Tensor], torch.Tensor]) -> Part:
    """Have a part refuse scales that look finite, but whose weights would not be."""

    def make(stored: torch.Tensor) -> torch.Tensor:
        if is_damaged(stored).any():
            raise StartupError(
                f"{next(iter(scales.sources))} holds a scale whose weights are far too large or not finite"
            )
        return scales.make(stored)

    return scales._replace(make=make)


def _per_tensor(name: str, rows: int) -> Part:
    return Part((rows, 1), {name: Expected((), squeezed=True)}, lambda scale: scale.view(1, 1).expand(rows, 1))


def _int4_parts(quant: Format, group: int, name: str, shard: Shard) -> _Parts:
    """compressed-tensors packs codes along rows, and zero points along columns. AWQ stores all transposed."""
    (rows, width), (kept_rows, kept_width) = shard.shape, shard.kept_shape
    stored_group, is_awq = quant.encoding.group or width, quant.codes == "qweight"
    groups, row_words = -(-width // stored_group), -(-rows // 8)

    def expected(shape: tuple[int, int], types: Sequence[str] = FLOAT_TYPES) -> Expected:
        return Expected(shape[::-1] if is_awq else shape, types)

    def unpack_rows(words: torch.Tensor) -> torch.Tensor:
        by_column = words if is_awq else words.T
        pairs = by_column.flatten().view(torch.uint8)
        nibbles = torch.stack([pairs & 15, pairs >> 4], dim=1).view(*by_column.shape, 8)
        return (nibbles[:, :, _AWQ_NIBBLES] if is_awq else nibbles).flatten(1)[:, :rows].T

    def make_codes(words: torch.Tensor) -> torch.Tensor:
        if not is_awq:
            return shard.cut(words.view(torch.uint8), 2)
        codes = shard.cut(unpack_rows(words))
        return codes[:, ::2] | codes[:, 1::2] << 4

    def make_scales(scales: torch.Tensor, zero_points: torch.Tensor | None = None) -> torch.Tensor:
        zeros = _SYMMETRIC_ZERO_POINT if zero_points is None else unpack_rows(zero_points)
        both = with_zero_points(scales.T if is_awq else scales, zeros)
        return shard.cut(both[:, torch.arange(0, width, group) // stored_group], group)

    codes = {f"{name}.{quant.codes}": expected((row_words, width) if is_awq else (rows, width // 8), _WORDS)}
    scales = {f"{name}.{quant.scale}": expected((rows, groups))}
    if quant.zero_point:
        scales[f"{name}.{quant.zero_point}"] = expected((row_words, groups), _WORDS)
    return {
        "codes": (Part((kept_rows, kept_width // 2), codes, make_codes), torch.uint8),
        "group_scales": (Part((kept_rows, kept_width // group), scales, make_scales), torch.float32),
    }
