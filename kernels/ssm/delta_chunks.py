"""The part of the gated delta rule that does not depend on the state, and so is solved for all chunks at once.

With a chunk's tokens as rows, it leaves the matrices of these equations, in which S is the state at the chunk's start:

    updates = targets - recalls S;    out = queries S + reads updates;    S = fading S + writes' updates
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ekiden.kernels.attention.kv_cache import is_finite
from ekiden.kernels.launch import await_inputs, launch_options
from ekiden.kernels.norm import norm_scale
from ekiden.kernels.ssm.runs import RUN, column_in_row, load_run

CHUNK_TOKENS = 16  # It divides a block, so a snapshot needs no inputs.
CHUNK = tl.constexpr(CHUNK_TOKENS)
NORM_EPS = 1e-6
_EPS, _RUNS_AT_ONCE = tl.constexpr(NORM_EPS), tl.constexpr(256)
_SOLVE_REGISTERS = 96  # For five programs on an SM. KDA needs far more.


class DeltaShape(NamedTuple):
    """The kernels' compile-time constants. `gates` and `keys` are the widths of a token's b and a, and of its keys."""

    slot_stride: int
    slice_stride: int
    slices: int
    heads: int
    gates: int
    keys: int
    key_dim: int
    value_dim: int
    padded_key: int
    padded_value: int
    precision: str


def solved_bytes(tokens: int, runs: int, heads: int, width: int, dtype: torch.dtype) -> int:
    """An upper bound on the memory of `solve_chunks`, for keys and values of at most this width."""
    row_values = 4 * max(16, triton.next_power_of_2(width)) + 2 * CHUNK_TOKENS + width // 4
    return _most_chunks(tokens, runs) * heads * CHUNK_TOKENS * row_values * _operand_type(dtype).itemsize


def _most_chunks(tokens: int, runs: int) -> int:
    return min(tokens, tokens // CHUNK_TOKENS + 2 * runs)


def _operand_type(dtype: torch.dtype) -> torch.dtype:
    """In float16 an update could overflow, and spoil the tokens before it."""
    return dtype if dtype is torch.bfloat16 else torch.float32


def solve_chunks(
    qkv: torch.Tensor,
    ba: torch.Tensor,
    params: tuple[torch.Tensor, torch.Tensor, float],
    inputs: torch.Tensor,
    metadata: torch.Tensor,
    positions: torch.Tensor,
    shape: DeltaShape,
) -> tuple[torch.Tensor, ...]:
    """Return the queries, recalls, writes, targets, reads and fading of each chunk and head."""
    places, dtype = (_most_chunks(len(qkv), len(metadata)), shape.heads), _operand_type(qkv.dtype)
    widths = *3 * [shape.padded_key], shape.padded_value, CHUNK_TOKENS
    solved = tuple(qkv.new_empty(*places, CHUNK_TOKENS, width, dtype=dtype) for width in widths)
    solved += (qkv.new_empty(*places, shape.padded_key, dtype=torch.float32),)
    registers = _SOLVE_REGISTERS if dtype is torch.bfloat16 and shape.gates == 2 * shape.heads else None
    _solve[places](
        qkv, ba, inputs, metadata, positions, solved, len(metadata), *params, shape,
        maxnreg=registers, **launch_options(qkv.device),
    )  # fmt: skip
    return solved


def keep_inputs(
    qkv: torch.Tensor,
    ba: torch.Tensor,
    inputs: torch.Tensor,
    metadata: torch.Tensor,
    positions: torch.Tensor,
    shape: DeltaShape,
) -> None:
    """Write the inputs of each run's last chunk to its slot. `_solve` cannot, as several programs read the old ones."""
    widths = shape.keys, shape.heads * shape.value_dim, shape.heads, shape.gates - shape.heads
    _keep_inputs[len(metadata), triton.cdiv(inputs.shape[3], 512), shape.slices](
        qkv, ba, inputs, metadata, positions, *shape[:3], *(width // shape.slices for width in widths), 512,
        **launch_options(qkv.device),
    )  # fmt: skip


@triton.jit
def first_chunk(first_token: tl.tensor, run: tl.tensor) -> tl.tensor:
    """Where a run's solved chunks begin. A run has at most one for each token, or a partial one at either end."""
    return tl.minimum(first_token, first_token // CHUNK + 2 * run)


@triton.jit
def head_state(states: tl.tensor, slot: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Return a pointer to a slot's state of the head that the grid's second axis counts."""
    head, own_heads = tl.program_id(1), SHAPE.heads // SHAPE.slices
    states += slot * SHAPE.slot_stride + head // own_heads * SHAPE.slice_stride
    return states + head % own_heads * SHAPE.key_dim * SHAPE.value_dim


@triton.jit
def locate(solved: tl.tuple, chunk: tl.tensor, head: tl.tensor, value: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Return pointers to one chunk's and head's part of each solved tensor. Of the targets, only these values."""
    place, row, key = (chunk * SHAPE.heads + head).to(tl.int64), tl.arange(0, CHUNK), tl.arange(0, SHAPE.padded_key)
    keys, by_key = place * (CHUNK * SHAPE.padded_key), row[:, None] * SHAPE.padded_key + key[None, :]
    return (
        solved[0] + keys + by_key,
        solved[1] + keys + by_key,
        solved[2] + keys + by_key,
        solved[3] + place * (CHUNK * SHAPE.padded_value) + (row[:, None] * SHAPE.padded_value + value),
        solved[4] + place * (CHUNK * CHUNK) + (row[:, None] * CHUNK + row[None, :]),
        solved[5] + place * SHAPE.padded_key + key[None, :],
    )


@triton.jit
def chunk_dot(left: tl.tensor, right: tl.tensor, SHAPE: tl.constexpr, acc: tl.tensor = None) -> tl.tensor:
    """Multiply in the type of `right`."""
    return tl.dot(left.to(right.dtype), right, acc, input_precision=SHAPE.precision)


@triton.jit
def _load_rows(new: tl.tensor, old: tl.tensor, is_new: tl.tensor, is_old: tl.tensor) -> tl.tensor:
    """Load a chunk's inputs from the step or from the slot. Rows past the run's end are zero."""
    return tl.where(is_old, tl.load(old, is_old, other=0.0), tl.load(new, is_new, other=0.0).to(tl.float32))


@triton.jit
def _running_sums(x: tl.tensor) -> tl.tensor:
    """Sum down the rows. Triton 3.6 cannot compile that for a single column."""
    return tl.cumsum(tl.sum(x, axis=1))[:, None] if x.shape[1] == 1 else tl.cumsum(x, axis=0)


@triton.jit
def _log_decay(a: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    if FLOOR != 0:
        g = FLOOR / (1.0 + tl.exp(rate * a))
    else:
        small = tl.exp(-tl.abs(a))  # Adding 1 would round most of a tiny value away.
        g = rate * (tl.maximum(a, 0.0) + tl.where(small < 1e-3, small - 0.5 * small * small, tl.log(1.0 + small)))
    return g


@triton.jit
def _decayed_products(q: tl.tensor, k: tl.tensor, g: tl.tensor, DTYPE: tl.constexpr, SHAPE: tl.constexpr) -> tl.tuple:
    """Multiply each query with the keys up to its own, and each key with those before, as decayed by then.

    `g` holds running sums of log decays. If they differ by lane, exp(g_i - g_j) must be split between the factors.
    It is split at a token between the two, so that neither overflows: the middle of their least common block.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    if g.shape[1] == 1:
        decays = tl.exp(tl.minimum(g - g.T, 0.0))
        reads = tl.where(row >= column, chunk_dot(q, k.to(DTYPE).T, SHAPE) * decays, 0.0)
        overlaps = tl.where(row > column, chunk_dot(k, k.to(DTYPE).T, SHAPE) * decays, 0.0)
    else:
        reads = tl.where(row == column, tl.sum(q * k, axis=1, keep_dims=True), 0.0)
        overlaps = tl.zeros_like(reads)
        for level in tl.static_range(4):
            middle = tl.broadcast_to(((row >> level | 1) << level) - 1, g.shape)
            factors = tl.exp(-tl.abs(g - tl.gather(g, middle, 0)))
            keys, across = (k * factors).to(DTYPE), ((row >> level) ^ (column >> level) == 1) & (row > column)
            reads = tl.where(across, chunk_dot(q * factors, keys.T, SHAPE), reads)
            overlaps = tl.where(across, chunk_dot(keys, keys.T, SHAPE), overlaps)
    return reads, overlaps


@triton.jit
def _invert(lower: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Invert I + `lower`, by joining diagonal blocks of 1, 2, 4 and so on. A power series would be unstable."""
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row // 2 == column // 2, -lower, 0.0))
    for level in tl.static_range(1, 4):
        between = tl.where((row >> level) ^ (column >> level) == 1, lower, 0.0)
        inverse -= chunk_dot(chunk_dot(inverse, between, SHAPE), inverse, SHAPE)
    return inverse


@triton.jit
def _find_run(metadata: tl.tensor, runs: int, chunk: tl.tensor) -> tl.tensor:
    """The last run whose chunks begin at this one or before."""
    found = tl.zeros((_RUNS_AT_ONCE,), tl.int32)
    for start in range(0, runs, _RUNS_AT_ONCE):
        run = start + tl.arange(0, _RUNS_AT_ONCE)
        first, count = tl.load(metadata + run * RUN, run < runs), tl.load(metadata + run * RUN + 1, run < runs, other=0)
        found = tl.where((count > 0) & (first_chunk(first, run) <= chunk), run, found)
    return tl.max(found)


@triton.jit(do_not_specialize=["runs"])
def _solve(
    qkv: tl.tensor,
    ba: tl.tensor,
    inputs: tl.tensor,
    metadata: tl.tensor,
    positions: tl.tensor,
    solved: tl.tuple,
    runs: int,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    FLOOR: tl.constexpr,
    SHAPE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program takes one head of one chunk. It stores only the rows that the equations will need."""
    heads: tl.constexpr = SHAPE.heads
    slices: tl.constexpr = SHAPE.slices
    values: tl.constexpr = heads * SHAPE.value_dim
    dtype: tl.constexpr = solved[0].dtype.element_ty
    chunk, head, row = tl.program_id(0), tl.program_id(1), tl.arange(0, CHUNK)[:, None]
    key_lane, value_lane = tl.arange(0, SHAPE.padded_key)[None, :], tl.arange(0, SHAPE.padded_value)[None, :]
    key, value = (
        head // (heads * SHAPE.key_dim // SHAPE.keys) * SHAPE.key_dim + key_lane,
        head * SHAPE.value_dim + value_lane,
    )
    in_key, in_value = key_lane < SHAPE.key_dim, value_lane < SHAPE.value_dim
    if SHAPE.gates == 2 * heads:
        gate, in_gate = head + tl.arange(0, 1)[None, :], tl.arange(0, 1)[None, :] < 1
    else:
        gate, in_gate = head * SHAPE.key_dim + key_lane, in_key
    rate, bias = -tl.exp(tl.load(A_log + head)), tl.load(dt_bias + gate, in_gate, other=0.0)
    run = _find_run(metadata, runs, chunk)
    first, count, live_slot, _, _, _ = load_run(metadata, run)
    start = (chunk - first_chunk(first, run)).to(tl.int32) * CHUNK - tl.load(positions + first) % CHUNK
    if tl.num_programs(0) <= runs:
        await_inputs(OVERLAP)
    else:  # There is a prompt, whose pass through the state must spread over the SMs.
        await_inputs(OVERLAP, False)
    if (count == 0) | (start >= count):
        return

    # A slot has a slice's own columns of each input. These pointers take the columns of a whole row.
    index = head // (heads // slices) if slices > 1 else 0
    old = inputs + live_slot * SHAPE.slot_stride + index * SHAPE.slice_stride
    old += row * ((SHAPE.keys + values + SHAPE.gates) // slices)
    old_k, old_v = old - index * (SHAPE.keys // slices), old + SHAPE.keys // slices - index * (values // slices)
    old_b = old + (SHAPE.keys + values) // slices - index * (heads // slices)
    old_a = old + (SHAPE.keys + values + heads) // slices - index * ((SHAPE.gates - heads) // slices)
    is_old, is_new, token = start + row < 0, (start + row >= 0) & (start + row < count), first + start + row
    new, new_ba = qkv + token * (2 * SHAPE.keys + values), ba + token * SHAPE.gates
    q = tl.load(new + key, is_new & in_key, other=0.0).to(tl.float32)
    k = _load_rows(new + SHAPE.keys + key, old_k + key, is_new & in_key, is_old & in_key)
    v = _load_rows(new + 2 * SHAPE.keys + value, old_v + value, is_new & in_value, is_old & in_value)
    b = _load_rows(new_ba + head, old_b + head, is_new, is_old)
    a = _load_rows(new_ba + heads + gate, old_a + gate, is_new & in_gate, is_old & in_gate) + bias

    q *= norm_scale(tl.sum(q * q, axis=1, keep_dims=True) + _EPS) * SHAPE.key_dim**-0.5
    squares = tl.sum(k * k, axis=1, keep_dims=True)
    # A token that is not finite must spoil no earlier one, as it would through 0 x NaN. It may be a draft.
    is_sound = is_finite(squares + tl.sum(v, axis=1, keep_dims=True) + tl.sum(a, axis=1, keep_dims=True) + b)
    k = tl.where(is_sound, k * tl.rsqrt(squares + _EPS), 0.0)
    v, beta = tl.where(is_sound, v, 0.0), tl.where(is_sound, tl.sigmoid(b), 0.0)
    g = _running_sums(tl.where(is_sound, _log_decay(a, rate, FLOOR), 0.0))
    spoilt = _running_sums((~is_sound).to(tl.int32))
    last = tl.sum(tl.where(row == CHUNK - 1, g, 0.0), axis=0, keep_dims=True)
    products, overlaps = _decayed_products(q, k, g, dtype, SHAPE)
    inverse = _invert(overlaps * beta, SHAPE)

    queries, recalls, writes, targets, reads, fading = locate(solved, chunk, head, value_lane, SHAPE)
    tl.store(queries, tl.where(spoilt > 0, float("nan"), q * tl.exp(g)), is_new)
    tl.store(recalls, chunk_dot(inverse, (k * (tl.exp(g) * beta)).to(dtype), SHAPE), is_old | is_new)
    tl.store(targets, chunk_dot(inverse, (v * beta).to(dtype), SHAPE), is_old | is_new)
    tl.store(reads, products)
    tl.store(fading, tl.broadcast_to(tl.where(tl.max(spoilt) > 0, float("nan"), tl.exp(last)), fading.shape))
    if start + CHUNK <= count:
        tl.store(writes, k * tl.exp(last - g))


@triton.jit
def _keep_inputs(
    qkv: tl.tensor,
    ba: tl.tensor,
    inputs: tl.tensor,
    metadata: tl.tensor,
    positions: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    SLICES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEADS: tl.constexpr,
    DECAYS: tl.constexpr,
    TILE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write the inputs of a run's last chunk to its slot, up to any drafts. The widths are those of one slice."""
    row, own = tl.arange(0, CHUNK)[:, None], tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    index, width = tl.program_id(2), KEYS + VALUES + HEADS + DECAYS
    qkv += column_in_row(own, index, SLICES, KEYS, KEYS, VALUES, KEYS)
    ba += column_in_row(own, index, SLICES, HEADS, DECAYS, 0, -KEYS - VALUES)
    await_inputs(OVERLAP)
    first, count, live_slot, _, _, kept = load_run(metadata, tl.program_id(0))
    if count == 0:
        return
    offset = kept - (tl.load(positions + first) + kept) % CHUNK + row
    is_kept, in_qkv, token = (offset >= 0) & (offset < kept), own < KEYS + VALUES, first + offset
    mask = is_kept & (own < width)
    from_qkv = tl.load(qkv + token * SLICES * (2 * KEYS + VALUES), is_kept & in_qkv, other=0.0)
    from_ba = tl.load(ba + token * SLICES * (HEADS + DECAYS), mask & ~in_qkv, other=0.0)
    slot = inputs + live_slot * SLOT_STRIDE + index * SLICE_STRIDE + row * width
    tl.store(slot + own, tl.where(in_qkv, from_qkv, from_ba).to(tl.float32), mask)
