"""A ring of KV pages in shared memory, for the Gluon kernels. One warp fills it by TMA, and two warpgroups read it.

A stage holds a page of each pool: keys and values, or MLA's latents and rotary keys.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

PAGE_TOKENS = 64
PAGE = gl.constexpr(PAGE_TOKENS)
_FP8_STAGES = gl.constexpr(3)
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Its name in Triton 3.6.


def describe_pages(pool: torch.Tensor, width: int) -> TensorDescriptor:
    """Make the TMA descriptor of a pool, [blocks, KV heads, tokens of a block, lanes], to copy `width` of its lanes."""
    layout = gl.NVMMASharedLayout(min(128, width * pool.itemsize), 8 * pool.itemsize, rank=4)
    return TensorDescriptor.from_tensor(pool, [1, 1, PAGE_TOKENS, width], layout)


@gluon.constexpr_function
def mma_layout(columns: int) -> gl.NVMMADistributedLayout:
    """Where a warpgroup's registers hold a wgmma's result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def _make_stages(
    pool: tma.tensor_descriptor, STAGES: gl.constexpr, AS_STORED: gl.constexpr
) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES, 1, 1, PAGE, pool.block_shape[3]]
    if AS_STORED or not pool.dtype.is_fp8():
        stages = gl.allocate_shared_memory(pool.dtype, shape, pool.layout)
    else:
        stages = gl.allocate_shared_memory(gl.float16, shape, gl.NVMMASharedLayout(128, 16, rank=4))
    return stages


@gluon.jit
def make_ring(pools: gl.tuple, STAGES: gl.constexpr) -> gl.tuple:
    """Allocate each pool's stages, and the barriers that say when a stage is filled and when it is free again."""
    ring = [_make_stages(pool, STAGES, False) for pool in pools], make_barriers(STAGES, 1), make_barriers(STAGES, 2)
    fence_async_shared()
    return ring


@gluon.jit
def _copy_block(
    source: gl.tuple, step: gl.tensor, stages: gl.tuple, filled: gl.shared_memory_descriptor, BYTES: gl.constexpr
) -> None:
    pools, lanes, blocks, kv_head, pages, lag = source
    stage = step % filled.shape[0]
    mbarrier.expect(filled.index(stage), BYTES)
    for index in gl.static_range(len(pools)):
        block = gl.load(blocks + gl.minimum(gl.maximum(step - index * lag, 0), pages - 1))
        async_load(pools[index], [block, kv_head, 0, lanes[index]], filled.index(stage), stages[index].index(stage))


@gluon.jit
def fill_ring(ring: gl.tuple, source: gl.tuple, steps: gl.tensor, VALUES: gl.constexpr) -> None:
    """The loader's whole work: fill this many stages, each with `VALUES` for a token.

    `source` has the pools, the first lane of each, a pointer to the blocks' ids, the KV head, the count of blocks, and
    by how many blocks each pool lags behind the one before.
    """
    stages, filled, freed = ring
    for step in range(steps):
        await_step(freed, step + freed.shape[0])  # The round before's. At first that passes at once.
        _copy_block(source, step, stages, filled, 2 * PAGE * VALUES)


@gluon.jit
def fill_ring_from_fp8(ring: gl.tuple, source: gl.tuple, steps: gl.tensor, VALUES: gl.constexpr) -> None:
    """Do as `fill_ring` with a whole warpgroup, which turns each page into float16 on its way."""
    stages, filled, freed = ring
    in_registers: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    stored, arrived = [_make_stages(pool, _FP8_STAGES, True) for pool in source[0]], make_barriers(_FP8_STAGES, 1)
    fence_async_shared()
    for step in range(1 - _FP8_STAGES, steps):
        if step + _FP8_STAGES - 1 < steps:
            _copy_block(source, step + _FP8_STAGES - 1, stored, arrived, PAGE * VALUES)
        if step >= 0:
            await_step(arrived, step)
            await_step(freed, step + freed.shape[0])
            for index in gl.static_range(len(stages)):
                page_at(stages[index], step).store(page_at(stored[index], step).load(in_registers).to(gl.float16))
            fence_async_shared()
            mbarrier.arrive(filled.index(step % filled.shape[0]))


@gluon.jit
def await_step(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """Wait for a step's turn at a ring of barriers."""
    mbarrier.wait(barriers.index(step % barriers.shape[0]), step // barriers.shape[0] & 1)


@gluon.jit
def page_at(stages: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    return stages.index(step % stages.shape[0]).reshape([stages.shape[3], stages.shape[4]])


@gluon.jit
def by_row(values: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Give a value for each row the layout of an accumulator's rows. No data moves."""
    return gl.convert_layout(values, gl.SliceLayout(1, acc.type.layout), assert_trivial=True)


@gluon.jit
def scale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return acc * by_row(factors, acc)[:, None]
