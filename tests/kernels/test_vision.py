"""The vision towers' kernels. Rows of padding hold NaN, which must never reach a real row."""

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention, silu

from ekiden.kernels.vision import attention
from ekiden.kernels.vision.attention import (
    attend_patches_torch,
    attend_patches_triton,
    count_query_rows,
    place_segments,
)
from ekiden.kernels.vision.linear import dense_torch, dense_triton
from ekiden.kernels.vision.norm import normalize_torch, normalize_triton
from ekiden.kernels.vision.packed import Packed, new_rows
from ekiden.kernels.vision.pool import Pooling, pool_patches_torch, pool_patches_triton
from ekiden.kernels.vision.rope import HeadNorm, rotate_patches_torch, rotate_patches_triton

ACTIVATIONS = {
    "none": lambda x: x,
    "gelu": gelu,
    "gelu_pytorch_tanh": lambda x: gelu(x, approximate="tanh"),
    "silu": silu,
}
MERGES = {"replace": lambda old, new: new, "add": torch.add, "multiply": torch.mul}


def padded(x, rows, device):
    out = new_rows(x.to(device), rows, x.shape[1]).fill_(torch.nan)
    out[: len(x)] = x
    return out


def packed(real, tokens, device):
    return Packed(tokens, torch.tensor([real], dtype=torch.int32, device=device), (real,))


def assert_near(actual, exact):
    """Within a few roundings."""
    tolerance = 4 * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, atol=tolerance, rtol=tolerance)


def segments(lengths, width, dtype, device, windowed=False):
    return place_segments(np.array(lengths), count_query_rows(width, dtype, torch.device(device), windowed), device)


@pytest.mark.parametrize(
    ("activation", "merge"),
    [("none", "add"), ("gelu", "replace"), ("gelu_pytorch_tanh", "replace"), ("silu", "multiply")],
)
@pytest.mark.parametrize("limits", [None, (-0.5, 1.25)])
def test_both_forms_of_a_dense_layer(device, half, activation, merge, limits):
    x, weight, bias, old = (torch.randn(shape).to(half) for shape in ((44, 76), (100, 76), (100,), (44, 100)))
    weight /= 8
    product, bounds = x.double() @ weight.double().T + bias, limits and torch.tensor(limits, dtype=half, device=device)
    expected = MERGES[merge](old.double(), ACTIVATIONS[activation](product.clamp(*limits) if limits else product))
    on_device, on_cpu = padded(old, 128, device), old.clone()
    arguments = padded(x, 128, device), padded(weight, 100, device), bias.to(device), packed(11, 32, device)
    dense_triton(*arguments, activation, on_device, merge, bounds=bounds)
    dense_torch(x, weight, bias, packed(11, 11, "cpu"), activation, on_cpu, merge, bounds)
    for actual in on_device[:44].cpu(), on_cpu:
        torch.testing.assert_close(actual, expected.to(half), atol=1e-3, rtol=torch.finfo(half).eps)


@pytest.mark.parametrize("centred", [False, True])
def test_both_forms_of_the_norm_agree(device, half, centred):
    x, (gamma, bias) = (torch.randn(8, 144) + 2).to(half), torch.randn(2, 144).to(half)
    on_device = gamma.to(device), bias.to(device) if centred else None
    actual = normalize_triton(padded(x, 12, device), *on_device, 1e-6, packed(2, 3, device))
    torch.testing.assert_close(actual[:8].cpu(), normalize_torch(x, gamma, bias if centred else None, 1e-6))


def test_both_forms_of_the_norm_add_to_a_residual(device, half):
    (x, residual), gamma = torch.randn(2, 8, 144).to(half), torch.randn(144).to(half)
    expected, on_device = residual + rms_norm(x.double(), [144], gamma.double(), 1e-6), padded(residual, 12, device)
    normalize_triton(padded(x, 12, device), gamma.to(device), None, 1e-6, packed(2, 3, device), on_device)
    normalize_torch(x, gamma, None, 1e-6, residual)
    for actual in on_device[:8].cpu(), residual:
        assert_near(actual, expected)


def test_both_forms_of_rope_agree(device, half):
    qkv, cos_sin = torch.randn(8, 3 * 3 * 72).to(half), torch.randn(12, 72)
    on_device = padded(qkv, 12, device)
    rotate_patches_triton(on_device, cos_sin.to(device), packed(2, 3, device))
    rotate_patches_torch(qkv, cos_sin[:8])
    torch.testing.assert_close(on_device[:8].cpu(), qkv)


def test_both_forms_of_rope_normalize_each_head_first(device, half):
    qkv, cos_sin, gammas = (3 * torch.randn(8, 3 * 3 * 72)).to(half), torch.rand(12, 72), torch.randn(2, 72).to(half)
    expected, on_device = rms_norm(qkv.double().view(8, 3, 3, 72), [72], eps=0.5), padded(qkv, 12, device)
    expected[:, :2] *= gammas[:, None]
    rotate_patches_torch(expected := expected.flatten(1), cos_sin[:8])
    rotate_patches_triton(on_device, cos_sin.to(device), packed(2, 3, device), HeadNorm(gammas.to(device), 0.5))
    rotate_patches_torch(qkv, cos_sin[:8], HeadNorm(gammas, 0.5))
    for actual in on_device[:8].cpu(), qkv:
        assert_near(actual, expected)


@pytest.mark.parametrize(("patches", "standardizes"), [(9, True), (16, False)])
def test_both_forms_of_pooling_hold_values_beyond_float16(device, half, patches, standardizes):
    x, (gamma, bias, scale) = (10_000 * torch.randn(5 * patches, 144)).to(half), torch.randn(3, 144)
    pooled = 34 * x.double().view(5, patches, 144).mean(dim=1)
    if standardizes:
        expected, tensors = (
            rms_norm((pooled - 1e5 * bias) * scale, [144]),
            {"standardization": torch.stack([1e5 * bias, scale])},
        )
    else:
        expected, tensors = rms_norm(pooled, [144]) * gamma, {"gamma": gamma}
    pooling = Pooling(1e-6, gain=34.0, **{name: tensor.to(device) for name, tensor in tensors.items()})
    assert_near(pool_patches_triton(padded(x, 8 * patches, device), pooling, packed(5, 8, device))[:5].cpu(), expected)
    assert_near(pool_patches_torch(x, pooling._replace(**tensors), packed(5, 5, "cpu")), expected)


def test_both_forms_of_attention_can_leave_scores_unscaled(device, half):
    qkv = (torch.randn(20, 3 * 72) / 2).to(half)
    queries, keys, values = qkv.double().chunk(3, dim=1)
    expected = (queries @ keys.T).softmax(dim=1) @ values
    assert_near(
        attend_patches_triton(qkv.to(device), 1, segments([20], 72, half, device), scaled=False).cpu(), expected
    )
    assert_near(attend_patches_torch(qkv, 1, segments([20], 72, half, "cpu"), scaled=False), expected)


@pytest.mark.parametrize(("width", "windowed"), [*((width, False) for width in (32, 64, 72, 80, 128)), (80, True)])
def test_patches_attend_within_their_segment_only(device, half, width, windowed):
    lengths = [4, 132, 64, *[4] * 20, 36]
    qkv = torch.randn(sum(lengths), 3 * 2 * width).to(half)
    by_head = [segment.double().unflatten(1, (3, 2, width)).permute(1, 2, 0, 3) for segment in qkv.split(lengths)]
    expected = torch.cat([scaled_dot_product_attention(*segment).transpose(0, 1).flatten(1) for segment in by_head])
    on_device = attend_patches_triton(padded(qkv, 400, device), 2, segments(lengths, width, half, device, windowed))[
        : len(qkv)
    ].cpu()
    for actual in on_device, attend_patches_torch(qkv, 2, segments(lengths, width, half, "cpu")):
        torch.testing.assert_close(actual.double(), expected, atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 72, 80])
def test_on_a_gpu_a_long_segments_bits_depend_on_neither_its_place_nor_its_neighbours(device, half, width):
    own, before = (2 * torch.randn(2500, 3 * 16 * width)).to(device, half), [900, 4, 4100, 64]
    alone = attend_patches_triton(own, 16, segments([len(own)], width, half, device))
    expected = scaled_dot_product_attention(*own.double().unflatten(1, (3, 16, width)).permute(1, 2, 0, 3))
    torch.testing.assert_close(alone.double(), expected.transpose(0, 1).flatten(1), atol=0.04, rtol=0.02)
    batch, rows = own.new_full((8192, own.shape[1]), torch.nan), slice(sum(before), sum(before) + len(own))
    batch[rows] = own
    for _ in range(20):
        beside = attend_patches_triton(batch, 16, segments([*before, len(own), 300], width, half, device))
        assert torch.equal(beside[rows], alone)


def test_the_check_at_start_catches_a_wrong_tail(device, half, monkeypatch):
    assert attention.kernel_is_sound(2, 72, half, device, False)

    def miscompiled(*arguments):
        return attend_patches_triton(*arguments).index_fill(1, torch.tensor([71], device=device), 0)

    monkeypatch.setattr(attention, "attend_patches_triton", miscompiled)
    assert not attention.kernel_is_sound(2, 72, half, device, False)
