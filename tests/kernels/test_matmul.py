import pytest
import torch

from ekiden.kernels.activation import gate_torch, gate_triton
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.matmul import library_is_stable, library_rows, matmul, matmul_torch, pack
from ekiden.models.linear import RowParallelLinear, choose_forms


@pytest.mark.parametrize("gating", [False, True])
@pytest.mark.parametrize("rows", [1, 33, 130])
def test_the_kernel_multiplies_shapes_that_fill_no_tile(device, half, rows, gating):
    x, weight = torch.randn(rows, 200).to(half), (torch.randn(202, 200) / 14).to(half)
    expected = x.double() @ weight.double().T
    if gating:
        expected = torch.nn.functional.silu(expected[:, :101]) * expected[:, 101:]
    actual = gemm(x.to(device), weight.to(device), gating)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=0.03, rtol=0.02)


def test_both_forms_of_the_gate_agree(device, half):
    gate_up = (torch.randn(3, 2 * 2500) * 3).to(half)
    torch.testing.assert_close(gate_triton(gate_up.to(device)).cpu(), gate_torch(gate_up))


@pytest.mark.parametrize("shape", [(576, 1536), (3072, 576), (259, 128), (200, 72)])
@pytest.mark.parametrize("library", [False, True])
def test_on_a_cpu_a_rows_bits_depend_on_neither_the_batch_nor_the_threads(shape, library):
    weight, x = torch.randn(shape), torch.randn(300, shape[1])
    packed = pack(weight)
    assert library_is_stable(packed)
    whole, threads = matmul_torch(x, packed, library), torch.get_num_threads()
    torch.testing.assert_close(whole, x @ weight.T, atol=1e-3, rtol=1e-4)
    try:
        for count in 1, 3, threads:
            torch.set_num_threads(count)
            for rows in 1, 2, 3, 5, 8, 17, 64, 100, 257:
                assert torch.equal(matmul_torch(x[7 : 7 + rows], packed, library), whole[7 : 7 + rows])
    finally:
        torch.set_num_threads(threads)


def test_the_check_of_the_library_finds_the_counts_that_differ_and_starts_with_the_most_rows(monkeypatch):
    def run(x, library):
        sizes.append(len(x))
        return x + (library and len(x) == 96)

    sizes = []
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda _: None)  # A CPU build has none.
    assert library_rows(run, torch.empty(8, 8), torch.float32, range(80, 129, 16)) == {80, 112, 128}
    assert sizes == [128, 128, 112, 96, 80]


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "gating"), [((6144, 4096), False), ((24576, 4096), True), ((4096, 12288), False)])
def test_on_a_gpu_a_rows_bits_depend_on_neither_the_batch_nor_the_library(device, shape, gating):
    weight = (torch.randn(shape, device=device) / 64).bfloat16()
    x = torch.randn(2048, shape[1], device=device).bfloat16()
    whole = matmul(x, weight, gating=gating)
    for rows in 1, 2, 16, 17, 32, 33, 64, 65, 300:
        assert torch.equal(matmul(x[100 : 100 + rows], weight, gating=gating), whole[100 : 100 + rows])
    counts = {80, 128, 256, 1024, 2048}
    assert library_rows(lambda x, library: matmul(x, weight, library=library), weight, x.dtype, counts) == counts
    for rows in counts:
        assert torch.equal(matmul(x[-rows:], weight, gating=gating, library=True), whole[-rows:])


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "slices", "by_library"), [((4096, 4096), 8, True), ((64, 4096), 1, False)])
def test_on_a_gpu_the_library_takes_slices_but_no_narrow_matrix(device, shape, slices, by_library):
    layer = RowParallelLinear((torch.randn(shape, device=device) / 64).bfloat16(), slices=slices)
    x, counts = torch.randn(1040, shape[1], device=device).bfloat16(), range(80, 1041, 16)
    expected = layer(x)
    assert not choose_forms([layer], x.dtype, counts)
    assert set(layer.forms.library_rows) == set(counts if by_library else ())
    for rows in 1, 64, 80, 1040:
        assert torch.equal(layer(x[-rows:]), expected[:, -rows:])
