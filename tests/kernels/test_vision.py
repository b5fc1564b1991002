"""The vision towers' kernels. Rows of padding hold NaN, which must never reach a real row."""

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, scaled_dot_product_attention, silu

from ekiden.kernels.vision import attention
from ekiden.kernels.vision.attention import Segments, attend_patches_torch, attend_patches_triton, list_segment_tiles
from ekiden.kernels.vision.linear import dense_torch, dense_triton
from ekiden.kernels.vision.norm import normalize_torch, normalize_triton
from ekiden.kernels.vision.packed import Packed, new_rows
from ekiden.kernels.vision.rope import rotate_patches_torch, rotate_patches_triton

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


def segments(lengths, device):
    return Segments(np.array(lengths), torch.from_numpy(list_segment_tiles(np.array(lengths))).to(device))


@pytest.mark.parametrize(
    ("activation", "merge"),
    [("none", "add"), ("gelu", "replace"), ("gelu_pytorch_tanh", "replace"), ("silu", "multiply")],
)
def test_both_forms_of_a_dense_layer(device, half, activation, merge):
    x, weight, bias, old = (torch.randn(shape).to(half) for shape in ((44, 76), (100, 76), (100,), (44, 100)))
    weight /= 8
    expected = MERGES[merge](old.double(), ACTIVATIONS[activation](x.double() @ weight.double().T + bias))
    on_device, on_cpu = padded(old, 128, device), old.clone()
    arguments = padded(x, 128, device), padded(weight, 100, device), bias.to(device), packed(11, 32, device)
    dense_triton(*arguments, activation, on_device, merge)
    dense_torch(x, weight, bias, packed(11, 11, "cpu"), activation, on_cpu, merge)
    for actual in on_device[:44].cpu(), on_cpu:
        torch.testing.assert_close(actual, expected.to(half), atol=1e-3, rtol=torch.finfo(half).eps)


@pytest.mark.parametrize("centred", [False, True])
def test_both_forms_of_the_norm_agree(device, half, centred):
    x, (gamma, bias) = (torch.randn(8, 144) + 2).to(half), torch.randn(2, 144).to(half)
    on_device = gamma.to(device), bias.to(device) if centred else None
    actual = normalize_triton(padded(x, 12, device), *on_device, 1e-6, packed(2, 3, device))
    torch.testing.assert_close(actual[:8].cpu(), normalize_torch(x, gamma, bias if centred else None, 1e-6))


def test_both_forms_of_rope_agree(device, half):
    qkv, cos_sin = torch.randn(8, 3 * 3 * 72).to(half), torch.randn(12, 72)
    on_device = padded(qkv, 12, device)
    rotate_patches_triton(on_device, cos_sin.to(device), packed(2, 3, device))
    rotate_patches_torch(qkv, cos_sin[:8])
    torch.testing.assert_close(on_device[:8].cpu(), qkv)


@pytest.mark.parametrize("width", [32, 64, 72, 80, 128])
def test_patches_attend_within_their_segment_only(device, half, width):
    lengths = [4, 132, 64, *[4] * 20, 36]
    qkv = torch.randn(sum(lengths), 3 * 2 * width).to(half)
    by_head = [segment.double().unflatten(1, (3, 2, width)).permute(1, 2, 0, 3) for segment in qkv.split(lengths)]
    expected = torch.cat([scaled_dot_product_attention(*segment).transpose(0, 1).flatten(1) for segment in by_head])
    on_device = attend_patches_triton(padded(qkv, 400, device), 2, segments(lengths, device))[: len(qkv)].cpu()
    for actual in on_device, attend_patches_torch(qkv, 2, segments(lengths, "cpu")):
        torch.testing.assert_close(actual.double(), expected, atol=0.02, rtol=0.02)


def test_the_check_at_start_catches_a_wrong_tail(device, half, monkeypatch):
    assert attention.kernel_is_sound(2, 72, half, device)

    def miscompiled(*arguments):
        return attend_patches_triton(*arguments).index_fill(1, torch.tensor([71], device=device), 0)

    monkeypatch.setattr(attention, "attend_patches_triton", miscompiled)
    assert not attention.kernel_is_sound(2, 72, half, device)
