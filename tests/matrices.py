"""Random weights in each form that kernels take, which keep a product about as large as its input."""

import torch

from ekiden.kernels.gemm.quantized import Quantized, swizzle

FORMS = "plain", "nvfp4", "nvfp4-dividing", "fp8", "fp8-blocks"


def random_matrix(form, rows, depth, dtype, device):
    def about(value, *shape):
        return (0.5 + torch.rand(rows, *shape, device=device)) * value

    size = depth**-0.5
    if form == "plain":
        return torch.randn(rows, depth, device=device, dtype=dtype) * size
    if form.startswith("nvfp4"):
        codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8, device=device)
        groups = about(200, -(-depth // 128) * 8).to(torch.float8_e4m3fn)[:, : depth // 16]
        scales, divides = about(size / 600, 1), form.endswith("dividing")
        return Quantized(swizzle(codes), groups, 1 / scales if divides else scales, divides)
    codes = (torch.randn(rows, depth, device=device) * 50).to(torch.float8_e4m3fn)
    if form == "fp8":
        return Quantized(codes, None, about(size / 50, 1))
    return Quantized(codes, about(size / 50, -(-depth // 128)), None)
