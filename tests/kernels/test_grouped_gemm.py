"""The grouped GEMM, on quantised weights and on MoE experts, and the routing around it."""

from dataclasses import replace

import pytest
import torch

from ekiden.kernels.gemm.grouped import grouped_gemm, is_accurate
from ekiden.kernels.gemm.quantized import Quantized, swizzle
from ekiden.kernels.moe import routing
from tests.matrices import FORMS, random_matrix


def reference_gemm(x, weight, gating=False):
    out = x.double() @ (weight.unpack() if isinstance(weight, Quantized) else weight).double().T
    if gating:
        gates, values = out.chunk(2, dim=1)
        return torch.nn.functional.silu(gates) * values
    return out


@pytest.mark.parametrize("depth", [16, 48, 64])
def test_swizzled_codes_unpack_to_the_same_values(depth):
    weight = random_matrix("nvfp4", 5, depth, torch.float32, "cpu")
    codes = torch.randint(256, (5, depth // 2), dtype=torch.uint8)
    assert torch.equal(replace(weight, codes=swizzle(codes)).unpack(), replace(weight, codes=codes).unpack())


def test_the_codes_of_nvfp4():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    scales, values = (
        (torch.tensor([[3.0]]).to(torch.float8_e4m3fn), torch.tensor([[2.0]])),
        [0, 0.5, 1, 1.5, 2, 3, 4, 6],
    )
    signed = torch.tensor([[*values, *(-value for value in values)]])
    assert torch.equal(Quantized(codes, *scales).unpack(), signed * 6)
    assert torch.equal(Quantized(codes, *scales, divides=True).unpack(), signed * 1.5)


def test_every_code_times_every_scale_is_exact_in_the_kernel(device, half):
    # Each code comes at each of the eight places in a word.
    nibbles = (torch.arange(128, device=device) // 8 + torch.arange(128, device=device) % 8 * 3) % 16
    codes = (nibbles[::2] + 16 * nibbles[1::2]).to(torch.uint8).repeat(127, 1)
    scales = torch.arange(127, dtype=torch.uint8, device=device)[:, None].repeat(1, 8).view(torch.float8_e4m3fn)
    weight = Quantized(codes, scales, torch.ones(127, 1, device=device))
    on_gpu = replace(weight, codes=swizzle(codes))
    assert torch.equal(grouped_gemm(torch.eye(128, dtype=half, device=device), on_gpu).float(), weight.unpack().T)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(("rows", "gating"), [(1, True), (33, False)])
def test_quantised_shapes_that_fill_no_tile(device, half, form, rows, gating):
    x, weight = torch.randn(rows, 208, device=device).to(half), random_matrix(form, 74, 208, half, device)
    actual = grouped_gemm(x, weight, gating)
    torch.testing.assert_close(actual.double(), reference_gemm(x, weight, gating), atol=0.04, rtol=0.03)


@pytest.mark.parametrize("normalize", [False, True])
def test_both_forms_choose_alike_and_the_first_of_equals_wins(device, half, normalize):
    logits = torch.randint(-3, 3, (9, 20)).to(half) / 2
    logits[0, 3], logits[0, :3] = 0.0, -0.0
    expected_ids, expected = routing.choose_experts_torch(logits, 6, normalize)
    ids, weights = routing.choose_experts_triton(logits.to(device), 6, normalize)
    assert torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected)
    assert routing.choose_experts_torch(torch.tensor([[1.0, 2, 1, 2, 1]]), 3, normalize)[0].tolist() == [[1, 3, 0]]


def test_a_row_of_nan_is_still_routed_to_distinct_experts(device, half):
    logits = torch.tensor([[torch.nan] * 5, [-torch.nan] * 5, [-torch.inf] * 5], dtype=half, device=device)
    assert routing.choose_experts_triton(logits, 3, True)[0].tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("form", ["plain", "nvfp4"])
def test_each_token_is_multiplied_by_its_own_experts(device, half, form):
    tokens, experts = 21, 5
    x, routing_weights = torch.randn(tokens, 64, device=device).to(half), torch.rand(tokens, 2, device=device)
    up, down = (random_matrix(form, experts * rows, depth, half, device) for rows, depth in ((96, 64), (40, 48)))
    ids = torch.tensor([[3, token % 3 * 2] for token in range(tokens)], dtype=torch.int32, device=device)
    routes = routing.dispatch_tokens(ids, experts)
    assert routes.counts.tolist() == [7, 0, 7, 21, 7]

    outputs = grouped_gemm(grouped_gemm(x, up, True, routes), down, False, routes)
    expected = [
        reference_gemm(
            reference_gemm(x[[token]], up[96 * expert : 96 * (expert + 1)], True), down[40 * expert : 40 * (expert + 1)]
        )
        for token, token_experts in enumerate(ids.tolist())
        for expert in token_experts
    ]
    torch.testing.assert_close(outputs.double(), torch.cat(expected), atol=0.05, rtol=0.03)
    alone = routing.dispatch_tokens(ids[1:2], experts)
    assert alone.assignments is None
    assert torch.equal(grouped_gemm(grouped_gemm(x[1:2], up, True, alone), down, False, alone), outputs[2:4])
    torch.testing.assert_close(
        routing.combine_triton(outputs, routing_weights), routing.combine_torch(outputs, routing_weights)
    )


@pytest.mark.parametrize("gating", [False, True])
def test_the_check_at_start_catches_wrong_values(device, half, gating):
    weight, x = random_matrix("nvfp4", 32, 64, half, device), torch.randn(1, 64, device=device).to(half)
    (out,) = grouped_gemm(x, weight, gating)
    assert is_accurate(weight, x[0], out, gating)
    assert not is_accurate(weight, x[0], out * 1.2, gating)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(("shape", "gating"), [((24576, 4096), True), ((4096, 12288), False), ((4304, 2688), True)])
def test_on_a_gpu_a_rows_bits_do_not_depend_on_the_batch(device, form, shape, gating):
    weight, x = (
        random_matrix(form, *shape, torch.bfloat16, device),
        torch.randn(1024, shape[1], device=device).bfloat16(),
    )
    whole = grouped_gemm(x, weight, gating)
    torch.testing.assert_close(whole.double(), reference_gemm(x, weight, gating), atol=0.06, rtol=0.03)
    for rows in 1, 16, 17, 64, 65, 300, 513:
        assert torch.equal(grouped_gemm(x[100 : 100 + rows], weight, gating), whole[100 : 100 + rows])


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "nvfp4"])
def test_on_a_gpu_a_tokens_bits_do_not_depend_on_who_shares_its_experts(device, form):
    weight, x = random_matrix(form, 128 * 1536, 2048, torch.bfloat16, device), torch.randn(2048, 2048, device=device)
    ids = routing.choose_experts(torch.randn(2048, 128, device=device), 8, True)[0]

    def run(tokens):
        return grouped_gemm(x[:tokens].bfloat16(), weight, True, routing.dispatch_tokens(ids[:tokens], 128))

    whole = run(2048)
    for tokens in 1, 2, 5, 64, 300:
        assert torch.equal(run(tokens), whole[: 8 * tokens])
