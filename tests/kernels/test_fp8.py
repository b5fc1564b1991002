"""Quantising activations, alone and fused into the norm and the gate."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

from ekiden.kernels.activation import gate_triton
from ekiden.kernels.fp8 import Fp8Rows, Scaling, quantize_torch, quantize_triton
from ekiden.kernels.norm import add_norm_triton

KINDS = "token", "group", "power of two", "static"


def scaling_of(kind, device="cpu"):
    static = torch.tensor(0.004, device=device) if kind == "static" else None
    return Scaling(kind in ("group", "power of two"), kind == "power of two", static)


def assert_rounds_as_on_a_cpu(rows, values, kind):
    expected = quantize_torch(values.cpu(), scaling_of(kind))
    assert torch.equal(rows.scales.cpu(), expected.scales)
    if rows.is_cuda:
        assert torch.equal(rows.codes.cpu().float(), expected.codes.float())
    else:  # Triton's interpreter loses the carry where rounding reaches a power of two, and flushes small values.
        assert (rows.codes.float() == expected.codes.float()).float().mean() > 0.9


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [40, 2500])
def test_each_kernel_rounds_as_the_torch_form_does(device, half, kind, width):
    x, scaling = torch.randn(3, 2 * width, device=device).to(half), scaling_of(kind, device)
    x[1] = 0
    assert_rounds_as_on_a_cpu(quantize_triton(x, scaling), x, kind)
    assert_rounds_as_on_a_cpu(quantize_triton(x, scaling, gating=True), gate_triton(x), kind)
    rows = Fp8Rows.empty(x, 2 * width, scaling)
    normed = add_norm_triton(x.clone(), x, x[0], 1e-6, rows)
    assert_rounds_as_on_a_cpu(rows, normed, kind)


@pytest.mark.parametrize("strategy", ["token", "group"])
def test_the_torch_form_is_that_of_compressed_tensors(strategy):
    x, size = torch.randn(1, 9, 384), {"group_size": 128} if strategy == "group" else {}
    arguments = QuantizationArgs(num_bits=8, type="float", strategy=strategy, dynamic=True, **size)
    theirs = fake_quantize(x, *compute_dynamic_scales_and_zp(x, arguments, None), arguments)
    torch.testing.assert_close(quantize_torch(x[0], scaling_of(strategy)).float(), theirs[0])


def test_scales_round_up_to_a_power_of_two_and_static_ones_saturate():
    x = torch.tensor([[448.0, 1], [449, 1], [-3, 1]])
    assert quantize_torch(x, scaling_of("power of two")).scales.flatten().tolist() == [1, 2, 2**-7]
    assert quantize_torch(x, scaling_of("static")).codes.float()[:, 0].tolist() == [448, 448, -448]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_value_that_is_not_finite_shows_and_spoils_no_other_token(kind, where):
    x = torch.tensor([[1, torch.inf], [1, torch.nan], [1, 0.5]], device=where)
    rows = (quantize_triton if x.is_cuda else quantize_torch)(x, scaling_of(kind, where))
    assert rows.float().isfinite().all(dim=1).tolist() == [False, False, True]
