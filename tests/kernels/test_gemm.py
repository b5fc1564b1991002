"""The GEMM kernel, on quantised weights and on MoE experts, and the routing around it."""

from dataclasses import replace
from functools import partial
from itertools import product

import pytest
import torch

from ekiden.kernels.activation import GEGLU, SWIGLU, Activation, gate_triton
from ekiden.kernels.fp8 import FP8, Fp8Rows, Scaling, quantize
from ekiden.kernels.gemm import few_rows, kernel, unpack
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.matmul import has_gpu_library, is_accurate, library_rows, matmul
from ekiden.kernels.gemm.quantized import Encoding, Quantized, swizzle, with_zero_points
from ekiden.kernels.gemm.tiles import Tile
from ekiden.kernels.launch import is_hopper
from ekiden.kernels.moe import routing
from ekiden.models.linear import Linear, RowParallelLinear, choose_forms
from tests.matrices import QUANTIZED, as_input, random_blocks, random_matrix


def reference_gemm(x, weight, gating=False):
    out = x.float().double() @ weight.float().double().T
    if gating:
        gates, values = out.chunk(2, dim=1)
        return torch.nn.functional.silu(gates) * values
    return out


@pytest.mark.parametrize(("form", "depth"), [("nvfp4", 16), ("nvfp4", 48), ("nvfp4", 64), ("int4-32", 96)])
def test_swizzled_codes_unpack_to_the_same_values(form, depth):
    weight = random_matrix(form, 5, depth, torch.float32, "cpu")
    codes = torch.randint(256, (5, depth // 2), dtype=torch.uint8)
    swizzled = swizzle(codes, weight.encoding.kind)
    assert torch.equal(replace(weight, codes=swizzled).float(), replace(weight, codes=codes).float())


def test_the_codes_of_nvfp4():
    codes = torch.tensor([[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]], dtype=torch.uint8)
    scales, values = (torch.tensor([[3.0]]).to(FP8), torch.tensor([[2.0]])), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    signed = torch.tensor([[*values, *(-value for value in values)]])
    assert torch.equal(Quantized(Encoding("nvfp4", 16), codes, *scales).float(), signed * 6)
    assert torch.equal(Quantized(Encoding("nvfp4", 16, divides=True), codes, *scales).float(), signed * 1.5)


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "int4"])
def test_every_code_times_every_scale_is_rounded_once_at_most_in_the_kernel(device, half, kind):
    # Each code comes at each of the eight places in a word.
    nibbles = (torch.arange(128, device=device) // 8 + torch.arange(128, device=device) % 8 * 3) % 16
    codes = (nibbles[::2] + 16 * nibbles[1::2]).to(torch.uint8).repeat(127, 1)
    counting = (torch.arange(127, device=device)[:, None] + torch.arange(8, device=device)) % 127
    group, scales = {
        "nvfp4": (16, (counting.byte().view(FP8), torch.ones(127, 1, device=device))),
        "mxfp4": (32, ((counting[:, :4] % 25 + 114).byte(),)),
        "int4": (32, (with_zero_points((counting[:, :4] / 100).to(half), counting[:, :4].int() % 16),)),
    }[kind]
    weight = Quantized(Encoding(kind, group), codes, *scales)
    on_gpu = replace(weight, codes=swizzle(codes, kind))
    assert torch.equal(gemm(torch.eye(128, dtype=half, device=device), on_gpu), weight.float().to(half).T)


def test_mxfp4s_greatest_allowed_scale_does_not_overflow_in_the_kernel(device):
    codes, scales = torch.full((16, 64), 0x71, device=device).byte(), torch.tensor([[166, 60, 127, 0]] * 16).byte()
    weight = Quantized(Encoding("mxfp4", 32), swizzle(codes, "mxfp4"), scales.to(device))
    identity = torch.eye(128, device=device, dtype=torch.bfloat16 if device.type == "cuda" else torch.float32)
    assert torch.equal(gemm(identity, weight).float(), weight.float().T)


def test_a_gpu_without_fp8_reads_every_code_from_its_bits(device, half, monkeypatch):
    monkeypatch.setattr(unpack, "has_fp8", lambda device: False)
    codes = torch.arange(256, device=device).where(torch.arange(256, device=device) % 128 != 127, 0).byte().view(2, 128)
    weight = Quantized(Encoding("fp8"), codes.view(FP8), None, torch.ones(2, 1, device=device))
    assert torch.equal(gemm(torch.eye(128, dtype=half, device=device), weight).float(), weight.float().T)


@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize(("rows", "gating"), [(1, True), (33, False)])
def test_quantised_shapes_that_fill_no_tile(device, half, form, rows, gating):
    depth = {"mxfp4": 160, "int4-32": 160, "int4-128": 384}.get(form, 208)
    weight = random_matrix(form, 74, depth, half, device)
    x = as_input(torch.randn(rows, depth, device=device).to(half), weight)
    torch.testing.assert_close(
        gemm(x, weight, gating).double(), reference_gemm(x, weight, gating), atol=0.04, rtol=0.03
    )


@pytest.mark.parametrize("form", ["plain", "nvfp4", "mxfp4", "int4-128", "fp8-blocks", "fp8-token", "fp8-blocks-group"])
def test_a_slice_has_the_bits_of_a_rank_that_holds_only_it(device, half, form):
    x, weight = torch.randn(20, 512, device=device).to(half), random_matrix(form, 32, 512, half, device)
    whole = as_input(x, weight)
    if form == "fp8-token":  # Each slice has its own scales.
        by_slice = quantize(x.view(40, 256), Scaling())
        whole = Fp8Rows(by_slice.codes.view(20, 512), by_slice.scales.view(20, 2), Scaling(), half)
    for index, result in enumerate(gemm(whole, weight, slices=2)):

        def part(tensor):
            return None if tensor is None else tensor.chunk(2, dim=1)[index].contiguous()  # noqa: B023

        shard = (
            part(weight)
            if form == "plain"
            else replace(weight, codes=part(weight.codes), group_scales=part(weight.group_scales))
        )
        assert torch.equal(result, gemm(as_input(part(x), shard), shard))


@pytest.mark.parametrize("form", ["plain", "mxfp4"])
def test_each_experts_bias_is_added_to_the_rounded_result_of_the_first_slice(device, half, form):
    x, weight = torch.randn(5, 256, device=device).to(half), random_matrix(form, 3 * 40, 256, half, device)
    ids, bias = torch.tensor([[2], [0], [1], [2], [2]], device=device).int(), torch.randn(3, 40, device=device).to(half)
    expected = gemm(x, weight, routes=(routes := routing.dispatch_tokens(ids, 3)), slices=2)
    expected[0] += bias[ids[:, 0]]
    assert torch.equal(gemm(x, weight, routes=routes, slices=2, bias=bias), expected)
    assert torch.equal(gemm(x, weight, bias=bias), gemm(x, weight) + bias.flatten())


@pytest.mark.parametrize("activation", [SWIGLU, GEGLU, Activation(1.702, limit=1.5)])
def test_a_fused_activation_has_the_bits_of_a_separate_one(device, half, activation):
    x, weight = torch.randn(5, 256, device=device).to(half), random_matrix("mxfp4", 3 * 40, 256, half, device)
    ids, bias = torch.tensor([[2], [0], [1], [2], [2]], device=device).int(), torch.randn(3, 40, device=device).to(half)
    run = partial(gemm, x, weight, routes=routing.dispatch_tokens(ids, 3), bias=bias, activation=activation)
    assert torch.equal(run(gating=True), gate_triton(run(), activation))


@pytest.mark.parametrize("normalize", [False, True])
def test_both_forms_choose_alike_and_the_first_of_equals_wins(device, half, normalize):
    logits = torch.randint(-3, 3, (9, 20)).to(half) / 2
    logits[0, 3], logits[0, :3] = 0.0, -0.0
    expected_ids, expected = routing.choose_experts_torch(logits, 6, normalize)
    wider = torch.cat([logits, logits + 9], dim=1).to(device)
    ids, weights = routing.choose_experts_triton(wider[:, :20], 6, normalize)
    assert torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected)
    assert routing.choose_experts_torch(torch.tensor([[1.0, 2, 1, 2, 1]]), 3, normalize)[0].tolist() == [[1, 3, 0]]


def test_a_row_of_nan_is_still_routed_to_distinct_experts(device, half):
    logits = torch.tensor([[torch.nan] * 5, [-torch.nan] * 5, [-torch.inf] * 5], dtype=half, device=device)
    assert routing.choose_experts_triton(logits, 3, True)[0].tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("form", ["fp8-token", "fp8-blocks-group"])
def test_each_assignment_takes_its_tokens_scales_and_its_experts(device, half, form):
    weight = random_matrix(form, 3 * 32, 256, half, device)
    x = as_input((torch.randn(21, 256) * torch.arange(1, 22)[:, None] / 10).to(device, half), weight)
    ids = torch.tensor([[2, token % 2] for token in range(21)], dtype=torch.int32, device=device)
    expected = reference_gemm(x, weight).view(21, 3, 32)[torch.arange(21)[:, None], ids].flatten(0, 1)
    actual = gemm(x, weight, routes=routing.dispatch_tokens(ids, 3))
    torch.testing.assert_close(actual.double(), expected, atol=0.05, rtol=0.03)


@pytest.mark.parametrize("form", ["plain", "nvfp4"])
def test_each_token_is_multiplied_by_its_own_experts(device, half, form):
    tokens, experts = 21, 5
    x, routing_weights = torch.randn(tokens, 64, device=device).to(half), torch.rand(tokens, 2, device=device)
    up, down = (random_matrix(form, experts * rows, depth, half, device) for rows, depth in ((96, 64), (40, 48)))
    ids = torch.tensor([[3, token % 3 * 2] for token in range(tokens)], dtype=torch.int32, device=device)
    routes = routing.dispatch_tokens(ids, experts)
    assert routes.counts.tolist() == [7, 0, 7, 21, 7]

    outputs = gemm(gemm(x, up, True, routes), down, False, routes)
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
    assert torch.equal(gemm(gemm(x[1:2], up, True, alone), down, False, alone), outputs[2:4])
    forms, sliced = (routing.combine_triton, routing.combine_torch), torch.stack([outputs, -outputs])
    torch.testing.assert_close(*(combine(sliced, routing_weights) for combine in forms))
    owners, spoilt = routing.Owners(ids - 1, 1, 2), outputs.masked_fill((ids.view(-1, 1) - 1) // 2 != 0, torch.nan)
    torch.testing.assert_close(*(combine(spoilt[None], routing_weights, owners) for combine in forms))


def test_a_ranks_only_expert_has_a_row_for_each_assignment(device, half, monkeypatch):
    monkeypatch.setattr(few_rows, "suits", lambda *_: True)
    monkeypatch.setattr(few_rows, "gemm", lambda *_: pytest.fail("the kernel for few rows follows no routes"))
    x, weight = torch.randn(3, 64, device=device).to(half), random_matrix("nvfp4", 40, 64, half, device)
    own_ids = torch.tensor([[1, 0], [-1, 2], [0, 3]], dtype=torch.int32, device=device)
    outputs = gemm(x, weight, routes=routing.dispatch_tokens(own_ids, 1, always=True), height=0)
    torch.testing.assert_close(outputs[[1, 4]].double(), reference_gemm(x[[0, 2]], weight), atol=0.05, rtol=0.03)


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("combine", [routing.combine_torch, routing.combine_triton])
def test_each_slice_adds_its_shared_experts_output_as_far_as_the_tokens_gate_says(device, half, combine, is_gated):
    outputs, shared, logits = (torch.randn(shape).to(device, half) for shape in ((2, 15, 40), (2, 5, 40), (5, 12)))
    weights = torch.rand(5, 3, device=device)
    routed = torch.einsum("stkw,tk->stw", outputs.view(2, 5, 3, 40).float(), weights)
    expected = routed + shared.float() * (logits[:, 4:5].float().sigmoid() if is_gated else 1)
    actual = combine(outputs, weights, shared=routing.Shared(shared, logits[:, 4] if is_gated else None))
    torch.testing.assert_close(actual, expected.to(half))


@pytest.mark.parametrize("form", ["plain", "mxfp4", "fp8-blocks-group"])
def test_an_experts_last_tile_is_halved_and_every_row_is_right(device, half, monkeypatch, form):
    counts, weight = torch.tensor([65, 0, 16, 17, 32, 33]), random_matrix(form, 6 * 64, 384, half, device)
    ids = torch.arange(6).repeat_interleave(counts)[torch.randperm(163), None].to(device, torch.int32)
    x = as_input(torch.randn(163, 384, device=device).to(half), weight)
    expected = reference_gemm(x, weight).view(163, 6, 64)[torch.arange(163), ids[:, 0]]
    monkeypatch.setattr(kernel, "choose_tile", lambda *_: Tile(64, 64, 128 if "fp8" in form else 64, 4, 2, halvings=2))
    actual = gemm(x, weight, routes=routing.dispatch_tokens(ids, 6))
    torch.testing.assert_close(actual.double(), expected, atol=0.05, rtol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "depth"), [("plain", 2048), ("mxfp4", 2880), ("fp8-blocks-group", 2048)])
def test_on_a_gpu_an_assignments_bits_do_not_depend_on_its_tile(device, form, depth):
    weight, x = random_matrix(form, 8 * 576, depth, torch.bfloat16, device), torch.randn(2100, depth, device=device)
    x, ids = (
        as_input(x.bfloat16(), weight),
        (torch.rand(2100, 8) + torch.arange(8) / 9).topk(2).indices.int().to(device),
    )
    whole = gemm(x, weight, routes=routing.dispatch_tokens(ids, 8))
    expected = reference_gemm(x, weight).view(2100, 8, -1)[torch.arange(2100)[:, None], ids].flatten(0, 1)
    torch.testing.assert_close(whole.double(), expected, atol=0.06, rtol=0.03)
    for tokens in 1, 7, 64, 65, 200, 257, 700:
        assert torch.equal(
            gemm(x[:tokens], weight, routes=routing.dispatch_tokens(ids[:tokens], 8)), whole[: 2 * tokens]
        )


@pytest.mark.parametrize("gating", [False, True])
def test_the_check_at_start_catches_wrong_values(device, half, gating):
    weight, x = random_matrix("nvfp4", 32, 64, half, device), torch.randn(1, 64, device=device).to(half)
    (out,) = gemm(x, weight, gating)
    assert is_accurate(weight, x, out, gating)
    assert not is_accurate(weight, x, out * 1.2, gating)


def test_a_groups_two_scales_are_multiplied_first(device, half):
    def exact(rows):
        return torch.randint(-2, 3, (rows, 128), device=device).to(FP8)

    weight = replace(random_matrix("fp8-blocks-group", 64, 128, half, device), codes=exact(64))
    x = Fp8Rows(exact(20), torch.rand(20, 1, device=device), weight.activations, half)
    expected = x.codes.float() @ weight.codes.float().T * (x.scales * weight.group_scales.T)
    assert torch.equal(gemm(x, weight, dtype=torch.float32), expected)


def test_only_hopper_with_cuda_12_9_has_a_library_for_block_scales(monkeypatch):
    def has_library(weight, cuda="13.0", hopper=True, dtype=torch.bfloat16):
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr("ekiden.kernels.gemm.matmul.is_hopper", lambda device: hopper)
        return has_gpu_library(weight, dtype)

    blocks = random_blocks(256, 512, "cpu")
    assert [has_library(blocks, cuda) for cuda in (None, "12.8", "12.9", "13.0")] == [False, False, True, True]
    assert not has_library(blocks, hopper=False)
    assert not has_library(blocks, dtype=torch.float16)
    assert not has_library(blocks[64:192])
    assert not has_library(by_row := replace(blocks, block_scales=None))
    assert Linear(by_row).kernel != Linear(blocks).kernel  # Layers of one name share their forms.


def test_the_library_gets_block_scales_in_the_layouts_that_it_asks_for(monkeypatch):
    def scaled_mm(codes, weights, x_scales, block_scales, *, out_dtype):
        assert [one.stride() for one in (codes, weights, x_scales, block_scales)] == [
            (512, 1),
            (1, 512),
            (1, 80),
            (1, 4),
        ]
        rows = codes.float() * x_scales.repeat_interleave(128, dim=1)
        return (rows @ (weights.float() * torch.kron(block_scales.contiguous(), torch.ones(128, 128)))).to(out_dtype)

    weight, bias = random_blocks(384, 512, "cpu"), torch.randn(384)
    x = as_input(torch.randn(96, 512), weight)[16:]
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(Fp8Rows, "is_cuda", True)
    torch.testing.assert_close(matmul(x, weight, bias=bias, library=True), reference_gemm(x, weight).float() + bias)


@pytest.mark.gpu
@pytest.mark.parametrize("form", QUANTIZED)
@pytest.mark.parametrize(("shape", "gating"), [((24576, 4096), True), ((4096, 12288), False), ((4304, 2688), True)])
def test_on_a_gpu_a_rows_bits_do_not_depend_on_the_batch(device, form, shape, gating):
    weight, x = (
        random_matrix(form, *shape, torch.bfloat16, device),
        torch.randn(1024, shape[1], device=device).bfloat16(),
    )
    whole = gemm(x := as_input(x, weight), weight, gating)
    torch.testing.assert_close(whole.double(), reference_gemm(x, weight, gating), atol=0.06, rtol=0.03)
    for rows in 1, 16, 17, 64, 65, 300, 513:
        assert torch.equal(gemm(x[100 : 100 + rows], weight, gating), whole[100 : 100 + rows])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("form", "dtype"), [*product(["nvfp4", "mxfp4", "int4-32"], [torch.bfloat16]), ("int4-128", torch.float16)], ids=str
)
@pytest.mark.parametrize(("shape", "gating"), [((74, 1024), True), ((300, 1280), False), ((9000, 2560), False)])
def test_hoppers_kernel_for_few_rows_has_the_bits_of_the_plain_one(device, form, dtype, shape, gating):
    weight, x = random_matrix(form, *shape, dtype, device), torch.randn(37, shape[1], device=device).to(dtype)
    bias = None if gating else torch.randn(shape[0], device=device).to(dtype)
    assert few_rows.suits(x, weight) == is_hopper(device)
    assert torch.equal(*(gemm(x, weight, gating, height=height, bias=bias) for height in (0, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(6144, 4096), (24576, 4096), (4096, 12288)])
def test_on_a_gpu_pytorchs_fp8_gemm_has_the_kernels_bits(device, shape):
    counts = {80, 128, 256, 1024, 2048}
    weight = random_matrix("fp8-token", *shape, torch.bfloat16, device)

    def run(x, library):
        return matmul(as_input(x, weight), weight, library=library)

    assert library_rows(run, weight, torch.bfloat16, counts) == counts


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [(6144, 4096), (24576, 4096), (4096, 12288), (1536, 7168), (128, 7168), (1280, 8192), (2048, 16384), (384, 512)],
)
def test_on_a_gpu_so_has_its_gemm_with_block_scales(device, shape):
    layer, counts = Linear(random_blocks(*shape, device)), range(80, 4097, 16)
    assert not choose_forms([layer], torch.bfloat16, counts)
    assert set(layer.forms.library_rows) == {rows for rows in counts if rows * shape[0] >= 2**18}


@pytest.mark.gpu
@pytest.mark.parametrize(("gating", "slices"), [(False, 1), (True, 1), (False, 2)])
def test_on_a_gpu_a_layer_with_block_scales_keeps_its_bits_in_a_graph(device, gating, slices):
    weight, bias = random_blocks(2048, 2048, device), torch.randn(2048, device=device).bfloat16()
    layer = Linear(weight, gating=True) if gating else RowParallelLinear(weight, bias, slices)
    x, graph = torch.randn(272, 2048, device=device).bfloat16(), torch.cuda.CUDAGraph()
    expected = layer(x.flip(0))
    assert not choose_forms([layer], x.dtype, range(80, 273, 16))
    assert (len(x) in layer.forms.library_rows) == (slices == 1)
    with torch.cuda.graph(graph):
        out = layer(x)
    x.copy_(x.flip(0))
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "nvfp4", "int4-32", "fp8-token", "fp8-blocks-group"])
def test_on_a_gpu_a_tokens_bits_do_not_depend_on_who_shares_its_experts(device, form):
    weight, x = random_matrix(form, 128 * 1536, 2048, torch.bfloat16, device), torch.randn(2048, 2048, device=device)
    ids = routing.choose_experts(torch.randn(2048, 128, device=device), 8, True)[0]

    def run(tokens):
        rows = as_input(x[:tokens].bfloat16(), weight)
        return gemm(rows, weight, True, routing.dispatch_tokens(ids[:tokens], 128))

    whole = run(2048)
    for tokens in 1, 2, 5, 64, 300:
        assert torch.equal(run(tokens), whole[: 8 * tokens])
