"""Split-KV decode attention for Hopper, in Gluon. It has the arithmetic of paged.py, and so its bits.

A program is one warp, with room for a page of keys and one of values. It refills each as soon as it has read it, and
many programs fit an SM. FP8 becomes float16 in registers, where Triton's form goes through shared memory.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ekiden.kernels.attention.kv_cache import KVPages
from ekiden.kernels.attention.metadata import PART_ROWS, GpuAttentionMetadata
from ekiden.kernels.attention.page_ring import PAGE, PAGE_TOKENS
from ekiden.kernels.attention.paged_hopper import mask_scores
from ekiden.kernels.attention.softmax import NO_MAXIMUM, Shape, read_part, weigh
from ekiden.kernels.launch import await_inputs, copy_to_shared, is_hopper, launch_options

_ROWS = gl.constexpr(PART_ROWS)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
_LEFT, _RIGHT = (gl.constexpr(gl.DotOperandLayout(side, _MMA.value, 2)) for side in (0, 1))
# With fewer tokens the GPU waits on latency, which the Triton form hides better, unless it must widen FP8
# or read the keys twice.
_LEAST_TOKENS = 64


def suits(queries: torch.Tensor, pages: KVPages, shape: Shape, tokens: int) -> bool:
    """Whether this kernel should do it. Wider heads would not fit a warp's registers."""
    fits = shape.page == PAGE_TOKENS and shape.head_dim in (64, 128, 256) and shape.group <= PART_ROWS
    pays = pages.keys.itemsize == 1 or shape.value_dim < shape.head_dim or tokens >= _LEAST_TOKENS
    return fits and pays and queries.itemsize == 2 and is_hopper(queries.device)


def attend_parts(
    queries: torch.Tensor,
    pages: KVPages,
    block_table: torch.Tensor,
    metadata: GpuAttentionMetadata,
    shape: Shape,
    programs: int,
) -> None:
    _attend_parts_on_hopper[pages.keys.shape[1], programs](
        queries, *pages, block_table, metadata.parts, metadata.first_parts, metadata.partials, shape,
        num_warps=1, **launch_options(queries.device),
    )  # fmt: skip


@gluon.jit
def _attend_parts_on_hopper(
    queries: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_table: gl.tensor,
    parts: gl.tensor,
    first_parts: gl.tensor,
    partials: gl.tensor,
    SHAPE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A program takes one KV head of a part's tokens through one segment at a time."""
    kv_head = gl.program_id(0)
    keys = _make_stream(keys + kv_head * SHAPE.head_stride, SHAPE)
    values = _make_stream(values + kv_head * SHAPE.head_stride, SHAPE)
    in_memory: gl.constexpr = gl.BlockedLayout([1, SHAPE.head_dim // 4], [8, 4], [1, 1], [1, 0])
    count = gl.load(parts)
    await_inputs(OVERLAP)

    for index in range(gl.program_id(1), count, gl.num_programs(1)):
        token, position, tokens, segment, blocks, start, end = read_part(parts, index, first_parts, block_table, SHAPE)
        block = _block_at(blocks, start // PAGE, end)
        _fetch(keys, block, start // PAGE, end, SHAPE)
        _fetch(values, block, start // PAGE, end, SHAPE)
        own_token, head = _rows(_LEFT, SHAPE)
        offsets = ((token + own_token) * SHAPE.heads + head)[:, None] * SHAPE.head_dim
        lane = gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, _LEFT))[None, :]
        query = gl.load(queries + offsets + lane, (own_token < tokens)[:, None], other=0.0)
        own_token, head = _rows(_MMA, SHAPE)
        positions = position + gl.minimum(own_token, tokens - 1)
        acc, row_max, row_sum = _attend_segment(query, positions, keys, values, blocks, start, end, SHAPE)

        is_real = own_token < tokens
        slot = gl.load(first_parts + token + own_token, is_real, other=0) + segment
        partial = (slot * SHAPE.heads + head) * (SHAPE.head_dim + 4)
        gl.store(partials + partial + SHAPE.head_dim, row_max, is_real)
        gl.store(partials + partial + SHAPE.head_dim + 1, row_sum, is_real)
        by_row: gl.constexpr = gl.SliceLayout(1, in_memory)
        value = gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, in_memory))[None, :]
        pointers = partials + gl.multiple_of(gl.convert_layout(partial, by_row), 4)[:, None] + value
        gl.store(pointers, gl.convert_layout(acc, in_memory), gl.convert_layout(is_real, by_row)[:, None])


@gluon.jit
def _attend_segment(
    query: gl.tensor,
    positions: gl.tensor,
    keys: gl.tuple,
    values: gl.tuple,
    blocks: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    SHAPE: gl.constexpr,
) -> gl.tuple:
    """The online softmax over the positions from `start` to `end`, whose first page is on its way."""
    is_fp8: gl.constexpr = keys[0].dtype.is_fp8()
    if is_fp8 and query.dtype.is_bf16():
        query = query.to(gl.float16)
    is_wide: gl.constexpr = SHAPE.head_dim > 128  # Then its queries and its sums do not both fit the registers.
    if is_wide:
        query = gl.allocate_shared_memory(query.dtype, query.shape, gl.SwizzledSharedLayout(8, 1, 8, [1, 0]), query)
    acc = gl.full([_ROWS, SHAPE.head_dim], 0, gl.float32, _MMA)
    row_max = gl.full_like(positions, NO_MAXIMUM, dtype=gl.float32)
    row_sum = gl.zeros_like(row_max)
    for page in range(start // PAGE, gl.cdiv(end, PAGE)):
        following = _block_at(blocks, page + 1, end)
        async_copy.wait_group(1)
        page_keys = keys[0].permute([1, 0]).load(_RIGHT).to(query.dtype)
        scores = mma_v2(query.load(_LEFT) if is_wide else query, page_keys, gl.full([_ROWS, PAGE], 0, gl.float32, _MMA))
        _fetch(keys, following, page + 1, end, SHAPE)
        scores = mask_scores(scores, positions - page * PAGE, SHAPE)
        weights, decay, row_max = weigh(scores, gl.max(scores, axis=1), row_max, SHAPE)
        row_sum = gl.fma(row_sum, decay, gl.sum(weights, axis=1))
        async_copy.wait_group(1)
        if is_fp8:
            page_values = values[0].load(_by_runs(SHAPE.head_dim)).to(query.dtype)
            page_values = gl.convert_layout(_transposed_within_rows(page_values, 8), _RIGHT, assert_trivial=True)
        else:
            page_values = values[0].load(_RIGHT)
        acc = mma_v2(gl.convert_layout(weights.to(query.dtype), _LEFT), page_values, acc * decay[:, None])
        _fetch(values, following, page + 1, end, SHAPE)
    if is_fp8:
        acc = _transposed_within_rows(acc, SHAPE.head_dim // 8)
    return acc, row_max, row_sum


@gluon.jit
def _rows(LAYOUT: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """Each row's token within its part, and its head."""
    row = gl.arange(0, _ROWS, gl.SliceLayout(1, LAYOUT))
    return row // SHAPE.group, gl.program_id(0) * SHAPE.group + row % SHAPE.group


@gluon.constexpr_function
def _by_runs(width: int) -> gl.DistributedLinearLayout:
    """A page of values as an mma takes it, but a thread has a run of columns, and not every eighth: one load of FP8."""
    run = width // 8
    in_thread = [[0, 2**bit] for bit in range(run.bit_length() - 1)] + [[1, 0], [8, 0], [16, 0], [32, 0]]
    in_warp = [[2, 0], [4, 0], [0, run], [0, 2 * run], [0, 4 * run]]
    return gl.DistributedLinearLayout(in_thread, in_warp, [], [], [PAGE_TOKENS, width])


@gluon.jit
def _transposed_within_rows(x: gl.tensor, RUNS: gl.constexpr) -> gl.tensor:
    """Cut each row into runs, and interleave those."""
    return x.reshape(x.shape[0], RUNS, x.shape[1] // RUNS).permute(0, 2, 1).reshape(x.shape)


@gluon.jit
def _make_stream(pool: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Allocate room for a pool's page. Returns that, the pool, and a page's slots and offsets."""
    each: gl.constexpr = 128 // pool.dtype.element_ty.primitive_bitwidth  # A thread copies 16 bytes at a time.
    across: gl.constexpr = SHAPE.head_dim // each
    layout: gl.constexpr = gl.BlockedLayout([1, each], [32 // across, across], [1, 1], [1, 0])
    shared: gl.constexpr = gl.SwizzledSharedLayout(each, max(1, 8 // across), min(8, across), [1, 0])
    slot = gl.arange(0, PAGE, gl.SliceLayout(1, layout))[:, None]
    offsets = slot * SHAPE.head_dim + gl.arange(0, SHAPE.head_dim, gl.SliceLayout(0, layout))[None, :]
    return gl.allocate_shared_memory(pool.dtype.element_ty, [PAGE, SHAPE.head_dim], shared), pool, slot, offsets


@gluon.jit
def _block_at(blocks: gl.tensor, page: gl.tensor, end: gl.tensor) -> gl.tensor:
    return gl.load(blocks + page, page * PAGE < end, other=0)


@gluon.jit
def _fetch(stream: gl.tuple, block: gl.tensor, page: gl.tensor, end: gl.tensor, SHAPE: gl.constexpr) -> None:
    """Start the copy of a page's tokens before `end`, as a group of its own. The others become zeros."""
    room, pool, slot, offsets = stream
    if page * PAGE < end:
        pointers = pool + block.to(gl.int64) * SHAPE.block_stride + offsets
        copy_to_shared(room, pointers, slot < end - page * PAGE)
    async_copy.commit_group()
