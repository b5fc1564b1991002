import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
import triton
from safetensors.torch import load_file

from ekiden.kernels.all_reduce import sum_tree_torch, sum_tree_triton
from ekiden.kernels.moe.latent_tail import add_projection_torch, add_projection_triton
from ekiden.parallel.ranks import Ranks
from tests.tail import CASES, HIDDEN, TOKENS, assert_tail_close, parts_of, plain_form, write_tail

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("size", [4, *(pytest.param(size, marks=pytest.mark.large) for size in (8, 16))])
def test_sums_and_the_tail_in_a_group_of_processes(tmp_path, size):
    write_tail(tmp_path / "tail.safetensors")
    with ExitStack() as stack:
        command = [sys.executable, "-m", "tests.parallel.tail_rank", tmp_path]
        ranks = [stack.enter_context(subprocess.Popen([*command, str(rank), str(size)])) for rank in range(size)]
        for rank in ranks:
            stack.callback(rank.kill)
        assert [rank.wait() for rank in ranks] == [0] * size


@pytest.mark.parametrize("normed", [False, True])
def test_both_forms_of_the_tails_kernel_touch_only_their_columns(normed):
    torch.manual_seed(0)
    out, latent, weight, gain = (torch.randn(shape).half() for shape in ((19, 120), (19, 72), (40, 72), (72,)))
    actual, operands = out.to(DEVICE, copy=True), (latent, weight / 8, gain if normed else None)
    add_projection_triton(
        actual[:, 40:80], *(operand if operand is None else operand.to(DEVICE) for operand in operands), 0.1
    )
    add_projection_torch(out[:, 40:80], *operands, 0.1)
    torch.testing.assert_close(actual.cpu(), out, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("count", [2, 5, 8, 12])
def test_both_forms_of_the_sum_are_equal(count):
    parts = torch.randn(count, 1500, generator=torch.Generator().manual_seed(0)).half()
    assert torch.equal(sum_tree_triton(parts.to(DEVICE)).cpu(), sum_tree_torch(parts))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize(("scale", "eps"), CASES)
def test_on_a_gpu_each_ranks_shard_passes_and_replays_from_a_graph(tmp_path, monkeypatch, size, scale, eps):
    path, width, compiled = write_tail(tmp_path / "tail.safetensors"), HIDDEN // size, []
    stored = load_file(path, "cuda")

    def run(routed, shared):
        latent = sum_tree_triton(routed)
        for rank, weight in enumerate(stored["up.weight"].split(width)):
            shard = shared[rank, :, rank * width : (rank + 1) * width]
            add_projection_triton(shard, latent, weight, stored["norm.weight"] if eps else None, eps)
        return sum_tree_triton(shared)

    run(*(part.cuda() for part in parts_of(size, 1, scale)))
    with monkeypatch.context() as patch:
        patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
        for tokens in TOKENS:
            parts = parts_of(size, tokens, scale)
            routed, shared = (part.cuda() for part in parts)
            eager = run(routed, shared.clone())
            assert_tail_close(eager, plain_form(*parts, path, eps))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = run(routed, shared)
            graph.replay()
            assert torch.equal(replayed, eager)
    assert compiled == []
    routed, shared = (part.cuda() for part in parts_of(size, 200, scale))
    assert torch.equal(run(routed, shared.clone())[:5], run(routed[:, :5].contiguous(), shared[:, :5].contiguous()))


@pytest.mark.gpu
def test_nccl_takes_our_calls_and_is_captured_in_a_graph():
    """With one rank, as NCCL refuses two on one GPU."""
    ranks, x = Ranks.connect(0, 1, torch.distributed.HashStore(), "", nccl=True), torch.randn(3, 64).bfloat16().cuda()

    def run():
        ranks.backend.alltoall_base(
            (parts := torch.empty_like(x)).view(torch.uint8), x.view(torch.uint8), [], []
        ).wait()
        return ranks.all_gather(parts)

    assert torch.equal(run()[0], x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        replayed = run()
    x.normal_()
    graph.replay()
    assert torch.equal(replayed[0], x)
    del graph
    ranks.backend.abort()
