"""Random weights in each form that kernels take, which keep a product about as large as its input."""

import math
from dataclasses import replace

import torch

from ekiden.kernels.fp8 import FP8, Scaling, quantize
from ekiden.kernels.gemm.quantized import Encoding, Quantized, activations_of, swizzle, with_zero_points

WEIGHT_ONLY = "nvfp4", "nvfp4-dividing", "mxfp4", "int4-32", "int4-128", "fp8", "fp8-blocks"
W8A8 = "fp8-token", "fp8-static", "fp8-group", "fp8-blocks-group", "fp8-blocks-token"
QUANTIZED = WEIGHT_ONLY + W8A8


def random_matrix(form, rows, depth, dtype, device):
    def about(value, *shape):
        return (0.5 + torch.rand(rows, *shape, device=device)) * value

    size, (kind, *options) = depth**-0.5, form.split("-")
    if kind == "plain":
        return torch.randn(rows, depth, device=device, dtype=dtype) * size
    if kind == "fp8":
        codes = (torch.randn(rows, depth, device=device) * 50).to(FP8)
        static = Scaling(static=torch.tensor(0.01, device=device))
        scaling = {"token": Scaling(), "group": Scaling(by_group=True), "static": static}.get(form.split("-")[-1])
        if "blocks" in options:
            return Quantized(Encoding(kind, 128), codes, about(size / 50, -(-depth // 128)), None, scaling)
        return Quantized(Encoding(kind), codes, None, about(size / 50, 1), scaling)
    codes = swizzle(torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device=device), kind)
    if kind == "int4":
        scales = about(size / 6, depth // int(options[0])).to(dtype)
        both = with_zero_points(scales, torch.randint(16, scales.shape, dtype=torch.int32, device=device))
        return Quantized(Encoding(kind, int(options[0])), codes, both)
    if kind == "mxfp4":
        exponents = about(2, -(-depth // 256) * 8) + 123.5 + math.log2(size)
        return Quantized(Encoding(kind, 32), codes, exponents.to(torch.uint8)[:, : depth // 32])
    groups, scales = about(200, -(-depth // 128) * 8).to(FP8)[:, : depth // 16], about(size / 600, 1)
    return Quantized(Encoding(kind, 16, bool(options)), codes, groups, 1 / scales if options else scales)


def random_blocks(rows, depth, device):
    """FP8 weights whose rows share scales in blocks of 128, as cuBLASLt takes them."""
    weight = random_matrix("fp8-blocks-group", rows, depth, None, device)
    blocks = weight.group_scales[::128].contiguous()
    return replace(weight, group_scales=blocks.repeat_interleave(128, dim=0), block_scales=blocks)


def as_input(x, weight):
    return quantize(x, activations_of(weight))
