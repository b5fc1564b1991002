"""The delta rule's pass through the state for Hopper, in Gluon. It has delta_rule.py's arithmetic and bits.

The state goes from memory straight into a wgmma's accumulator, and the solved chunks are fetched several ahead.
Triton's form turns the state round in shared memory, and waits at twenty barriers in each chunk.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ekiden.kernels.attention.page_ring import mma_layout
from ekiden.kernels.launch import await_inputs, copy_to_shared, is_hopper, launch_options
from ekiden.kernels.ssm.delta_chunks import CHUNK, DeltaShape, first_chunk, head_state
from ekiden.kernels.ssm.runs import RUN, load_run

_KEYS, _VALUES = gl.constexpr(128), gl.constexpr(64)
_RUNS_AT_ONCE = gl.constexpr(256)
_STAGES, _REGISTERS = gl.constexpr(3), 168  # So that three programs share an SM.


def suits(shape: DeltaShape, out: torch.Tensor) -> bool:
    fits = shape.key_dim == _KEYS.value and shape.value_dim == shape.padded_value >= _VALUES.value
    return fits and out.dtype is torch.bfloat16 and is_hopper(out.device)


def advance(
    solved: tuple[torch.Tensor, ...],
    states: torch.Tensor,
    metadata: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor,
    shape: DeltaShape,
) -> None:
    _advance_on_hopper[shape.value_dim // _VALUES.value, shape.heads, len(metadata)](
        solved, states, metadata, positions, out, shape, maxnreg=_REGISTERS, **launch_options(out.device)
    )


@gluon.jit
def _advance_on_hopper(
    solved: gl.tuple,
    states: gl.tensor,
    metadata: gl.tensor,
    positions: gl.tensor,
    out: gl.tensor,
    SHAPE: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A program takes some values of one head through one run.

    The last runs start first. They are the prompts, whose long chains of chunks then pass while the streams load.
    """
    run = _last_run(metadata) - gl.program_id(2)
    if run < 0:
        await_inputs(OVERLAP)
        return
    first, count, live_slot, snapshot, snapshot_after, kept = load_run(metadata, run)
    old_tokens = gl.load(positions + first) % CHUNK
    state = _to_accumulator(gl.load(_point_at(head_state(states, live_slot, SHAPE), _KEYS, SHAPE.value_dim)))
    rooms = _make_rooms()
    place = first_chunk(first, run) * SHAPE.heads + gl.program_id(1)
    await_inputs(OVERLAP)
    for early in gl.static_range(_STAGES - 1):
        _fetch(rooms, solved, place, early, old_tokens, count, SHAPE)

    for index in range(gl.cdiv(old_tokens + count, CHUNK)):
        async_copy.wait_group(_STAGES - 2)
        fence_async_shared()
        queries, recalls, writes, targets, reads, fading = [room.index(index % _STAGES) for room in rooms]
        rounded, nothing = _as_operand(state, CHUNK), gl.zeros([_VALUES, CHUNK], gl.float32, mma_layout(CHUNK))
        own_targets = _to_accumulator(targets.load(_in_memory(CHUNK)))
        state *= fading.load(gl.SliceLayout(0, mma_layout(_KEYS)))[None, :]
        recalled = warpgroup_mma(rounded, recalls.permute([1, 0]), nothing, use_acc=False, is_async=True)
        result = warpgroup_mma(rounded, queries.permute([1, 0]), nothing, use_acc=False, is_async=True)
        _fetch(rooms, solved, place, index + _STAGES - 1, old_tokens, count, SHAPE)
        recalled, result = warpgroup_mma_wait(0, [recalled, result])
        updates = own_targets.to(gl.float32) - recalled
        result = warpgroup_mma(_as_operand(updates, CHUNK), reads.permute([1, 0]), result, is_async=True)
        state = warpgroup_mma(_as_operand(updates, _KEYS), writes, state, is_async=True)
        result, state = warpgroup_mma_wait(0, [result, state])

        start = index * CHUNK - old_tokens
        token, end = start + gl.arange(0, CHUNK, gl.SliceLayout(1, _in_memory(CHUNK)))[:, None], start + CHUNK
        own = out + ((first + start) * SHAPE.heads + gl.program_id(1)) * SHAPE.value_dim
        pointers = _point_at(own, CHUNK, SHAPE.heads * SHAPE.value_dim)
        gl.store(pointers, _from_accumulator(result.to(gl.bfloat16)), (token >= 0) & (token < count))
        if end == snapshot_after:
            gl.store(_point_at(head_state(states, snapshot, SHAPE), _KEYS, SHAPE.value_dim), _from_accumulator(state))
        if (end <= kept) & (end + CHUNK > kept):
            gl.store(_point_at(head_state(states, live_slot, SHAPE), _KEYS, SHAPE.value_dim), _from_accumulator(state))


@gluon.jit
def _last_run(metadata: gl.tensor) -> gl.tensor:
    """Find the last run that has tokens. Each warp does so by itself, which needs no barrier."""
    in_warp: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    found = gl.full([_RUNS_AT_ONCE], -1, gl.int32, in_warp)
    for start in range(0, gl.num_programs(2), _RUNS_AT_ONCE):
        run = start + gl.arange(0, _RUNS_AT_ONCE, in_warp)
        found = gl.where(gl.load(metadata + run * RUN + 1, run < gl.num_programs(2), other=0) > 0, run, found)
    return gl.max(found, 0)


@gluon.constexpr_function
def _in_memory(rows: int) -> gl.DistributedLinearLayout:
    """A tile of [rows, values] as a transposed accumulator has it, but a thread's two values lie side by side."""
    in_thread = [[0, 1], [1, 0], *([2**bit, 0] for bit in range(3, rows.bit_length() - 1))]
    in_warp = [[2, 0], [4, 0], [0, 2], [0, 4], [0, 8]]
    return gl.DistributedLinearLayout(in_thread, in_warp, [[0, 16], [0, 32]], [], [rows, _VALUES.value])


@gluon.jit
def _point_at(head: gl.tensor, ROWS: gl.constexpr, STRIDE: gl.constexpr) -> gl.tensor:
    """Return pointers to this program's values in a head's rows."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, _in_memory(ROWS)))[:, None]
    value = gl.arange(0, _VALUES, gl.SliceLayout(0, _in_memory(ROWS)))[None, :]
    return head + gl.program_id(0) * _VALUES + (row * STRIDE + value)


@gluon.jit
def _to_accumulator(tile: gl.tensor) -> gl.tensor:
    """Transpose a tile, and put its values in the order in which no data moves."""
    rows: gl.constexpr = tile.shape[0]
    return gl.convert_layout(tile.reshape(rows, 4, 8, 2).permute(1, 3, 2, 0).reshape(_VALUES, rows), mma_layout(rows))


@gluon.jit
def _from_accumulator(acc: gl.tensor) -> gl.tensor:
    rows: gl.constexpr = acc.shape[1]
    return gl.convert_layout(acc.reshape(4, 2, 8, rows).permute(3, 0, 2, 1).reshape(rows, _VALUES), _in_memory(rows))


@gluon.jit
def _as_operand(acc: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(acc.to(gl.bfloat16), gl.DotOperandLayout(0, mma_layout(COLUMNS), 2))


@gluon.jit
def _make_rooms() -> gl.tuple:
    """Allocate the stages of each solved tensor."""
    wide: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    return (
        gl.allocate_shared_memory(gl.bfloat16, [_STAGES, CHUNK, _KEYS], wide),
        gl.allocate_shared_memory(gl.bfloat16, [_STAGES, CHUNK, _KEYS], wide),
        gl.allocate_shared_memory(gl.bfloat16, [_STAGES, CHUNK, _KEYS], wide),
        gl.allocate_shared_memory(gl.bfloat16, [_STAGES, CHUNK, _VALUES], wide),
        gl.allocate_shared_memory(gl.bfloat16, [_STAGES, CHUNK, CHUNK], gl.NVMMASharedLayout(32, 16, rank=2)),
        gl.allocate_shared_memory(gl.float32, [_STAGES, _KEYS], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def _fetch(
    rooms: gl.tuple,
    solved: gl.tuple,
    place: gl.tensor,
    index: gl.tensor,
    old_tokens: gl.tensor,
    count: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """Start the copies of a run's chunk with this index, as one group. `place` is that of its first."""
    start, place = index * CHUNK - old_tokens, place + index * SHAPE.heads
    if start < count:
        queries, recalls, writes, targets, reads, fading = [room.index(index % _STAGES) for room in rooms]
        _copy_rows(queries, solved[0], place, _KEYS, -start, count - start)
        _copy_rows(recalls, solved[1], place, _KEYS, 0, count - start)
        _copy_rows(writes, solved[2], place, _KEYS, 0, (count - start) // CHUNK * CHUNK)
        _copy_rows(targets, solved[3] + gl.program_id(0) * _VALUES, place, SHAPE.value_dim, 0, count - start)
        _copy_rows(reads, solved[4], place, CHUNK, 0, CHUNK)
        copy_to_shared(fading, solved[5] + place * _KEYS + gl.arange(0, _KEYS, gl.BlockedLayout([1], [32], [4], [0])))
    async_copy.commit_group()


@gluon.jit
def _copy_rows(
    room: gl.shared_memory_descriptor, chunks: gl.tensor, place: gl.tensor, STRIDE: gl.constexpr, first: int, end: int
) -> None:
    """Copy a chunk's rows from `first` to `end`. The others become zeros."""
    layout: gl.constexpr = gl.BlockedLayout([1, min(8, room.shape[1] // 8)], [4, 8], [4, 1], [1, 0])
    row = gl.arange(0, CHUNK, gl.SliceLayout(1, layout))[:, None]
    lane = gl.arange(0, room.shape[1], gl.SliceLayout(0, layout))[None, :]
    copy_to_shared(room, chunks + place * (CHUNK * STRIDE) + (row * STRIDE + lane), (row >= first) & (row < end))
