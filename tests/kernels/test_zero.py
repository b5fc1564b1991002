import pytest
import torch
import triton

from ekiden.kernels import zero_blocks
from ekiden.kernels.zero_blocks import BlockZeroer


@pytest.fixture(params=["zero_triton", "zero_torch"])
def zero(request):
    return lambda segments, blocks: getattr(BlockZeroer(segments), request.param)(blocks)


def ones(blocks, length, device):
    return torch.ones(blocks, length, dtype=torch.int32, device=device)


def test_one_launch_clears_segments_of_different_page_lengths(device, zero):
    segments = [ones(4, 10_496, device), ones(4, 2_112, device)]
    zero(segments, [1, 2])
    for segment in segments:
        assert segment.sum(dim=1).tolist() == [segment.shape[1], 0, 0, segment.shape[1]]


def test_a_segment_inside_a_wider_row_clears_only_its_page(device, zero):
    rows = ones(3, 12, device)
    zero([rows[:, 3:7]], [2])
    assert (rows == 0).nonzero().tolist() == [[2, 3], [2, 4], [2, 5], [2, 6]]


@pytest.mark.parametrize("blocks", [0, 2])
def test_warming_up_touches_nothing(device, blocks):
    memory = ones(2, 64, device)
    BlockZeroer([memory[:blocks]]).warm_up()
    assert memory.all()


@pytest.mark.gpu
def test_one_warm_up_compiles_the_kernel_for_every_count_of_blocks(device, monkeypatch):
    pool, compiled = ones(32, 5 * 4096, device), []
    monkeypatch.setattr(zero_blocks, "_zero", triton.jit(zero_blocks._zero.fn))  # Without earlier tests' binaries.
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    zeroer = BlockZeroer([pool])
    zeroer.warm_up()
    assert len(compiled) == 1
    for count in 1, 2, 3, 16, 32:
        zeroer.zero(range(count))
    assert len(compiled) == 1
    assert not pool.any()


@pytest.mark.gpu
def test_two_calls_behind_a_busy_stream_each_clear_their_own_blocks(device):
    pool = ones(4, 1024, device)
    zeroer = BlockZeroer([pool])
    zeroer.zero([0])
    torch.cuda.synchronize()
    torch.cuda._sleep(10**9)
    zeroer.zero([1])
    zeroer.zero([3])
    assert not torch.cuda.current_stream().query()
    assert pool.any(dim=1).tolist() == [False, False, True, False]


@pytest.mark.gpu
def test_offsets_reach_past_four_gibibytes(device):
    pool = ones(9, 2**28, device)
    BlockZeroer([pool]).zero([4, 8])
    assert pool.amax(dim=1).tolist() == pool.amin(dim=1).tolist() == [1, 1, 1, 1, 0, 1, 1, 1, 0]
