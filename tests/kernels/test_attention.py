from itertools import pairwise

import numpy as np
import pytest
import torch

from ekiden.kernels.attention import paged, paged_hopper
from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.metadata import (
    PART_ROWS,
    Chunks,
    GpuAttentionMetadata,
    choose_split,
    count_shared_segments,
    list_parts,
    list_tiles,
    tile_tokens,
)
from ekiden.kernels.attention.paged import attend
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata
from ekiden.kernels.attention.rope import rotate_and_cache_torch, rotate_and_cache_triton
from ekiden.kernels.fp8 import FP8


class Context:
    """One sequence's queries and KV cache, in scattered blocks. Every block beside its own is NaN."""

    def __init__(self, length, heads, kv_heads, width, dtype, device, window=0, fp8=False):
        blocks = -(-length // 64)
        self.device, self.group, self.window, self.sinks = device, heads // kv_heads, window, None
        self.ahead = torch.zeros(length, dtype=torch.int32, device=device)
        self.queries = (torch.randn(length, heads, width, device=device) * 2).to(dtype)
        self.table = (torch.randperm(blocks + 2, device=device)[None, :blocks]).int()
        self.kv = torch.randn(blocks, 2, kv_heads, 64, width, device=device).to(FP8 if fp8 else dtype).to(dtype)
        pool = torch.full((blocks + 2, kv_heads, 3, 64, width), torch.nan, dtype=dtype, device=device)
        pool[self.table[0], :, :2] = self.kv.transpose(1, 2)
        pool = pool.to(FP8) if fp8 else pool
        self.pages = KVPages(pool[:, :, 0], pool[:, :, 1])
        self._other_block = next(block for block in range(blocks + 2) if block not in self.table)

    def expected(self):
        keys, values = self.kv.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : len(self.queries)].double()
        queries = self.queries.transpose(0, 1).double()
        positions = torch.arange(len(self.queries), device=self.device)
        visible = positions <= (positions + self.ahead)[:, None]
        visible = visible.triu(1 - self.window) if self.window else visible
        out = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)

    def run(self, form, start, end):
        positions = np.arange(start, end, dtype=np.int32)
        rows = np.zeros_like(positions)
        table = self.table.clone()
        if self.window:  # The blocks that it has left belong to others by now.
            table[0, : max(0, start // 64 * 64 + 1 - self.window) // 64] = self._other_block
        ahead = self.ahead[start:end].clone() if self.ahead[start:end].any() else None
        places = TokenPlaces(table, self._tensor(rows), self._tensor(positions), 64, self.window, ahead)
        _, heads, width = self.queries.shape
        if form == "torch":
            metadata = CpuAttentionMetadata(places, self.pages, self.group)
        else:
            split = len(rows) if form.endswith("parts") else 0
            part_tokens = max(1, PART_ROWS // self.group) if form == "shared parts" else 1
            parts, first_parts = list_parts(rows[:split], positions[:split], self.window, part_tokens)
            chunks = Chunks(*np.array([[0], [start], [len(rows) - split]], np.int32))
            tiles = list_tiles(chunks, 0, tile_tokens(self.group))
            partials = torch.full((6 * split + 1, heads, width + 4), torch.nan, device=self.device)
            metadata = GpuAttentionMetadata(*map(self._tensor, (parts, first_parts, tiles)), partials)
        return attend(self.queries[start:end].clone(), self.pages, places, metadata, self.sinks)

    def _tensor(self, values):
        return torch.from_numpy(values).to(self.device)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(6, 2, 64), (2, 2, 24)])
@pytest.mark.parametrize(
    ("form", "start", "end"), [("tiles", 0, 70), ("tiles", 490, 560), ("parts", 510, 514), ("shared parts", 505, 515)]
)
def test_the_kernels_attend_across_block_and_segment_borders(device, half, heads, kv_heads, width, form, start, end):
    context = Context(560, heads, kv_heads, width, half, device)
    torch.testing.assert_close(
        context.run(form, start, end).double(), context.expected()[start:end], atol=0.03, rtol=0.02
    )


@pytest.mark.parametrize(
    ("window", "start", "end"),
    [(1, 62, 66), (20, 0, 40), (20, 525, 535), (100, 605, 615), (600, 1105, 1117), (1100, 1605, 1617)],
)
def test_under_a_window_both_kernels_see_just_it(device, half, window, start, end):
    context = Context(end, 4, 2, 16, half, device, window)
    tiled = context.run("tiles", start, end)
    torch.testing.assert_close(tiled.double(), context.expected()[start:], atol=0.03, rtol=0.02)
    torch.testing.assert_close(context.run("parts", start, end), tiled, atol=0.01, rtol=0.01)
    torch.testing.assert_close(context.run("shared parts", start, end), tiled, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("width", [24, 64])
@pytest.mark.parametrize(("form", "start"), [("tiles", 50), ("parts", 68), ("torch", 0)])
def test_an_fp8_cache_is_read_as_it_was_rounded(device, half, width, form, start):
    context = Context(70, 4, 2, width, half, "cpu" if form == "torch" else device, fp8=True)
    torch.testing.assert_close(context.run(form, start, 70).double(), context.expected()[start:], atol=0.03, rtol=0.02)


def test_both_forms_write_an_fp8_cache_alike_and_saturate(device, half):
    qkv = torch.tensor([0.5, -3, 1000, -500, 0, 1.25, 20, 0.28], dtype=half).repeat(3, 6)
    positions, cos_sin = torch.tensor([0, 63, 64], dtype=torch.int32), torch.tensor([1.0] * 8 + [0] * 8).repeat(3, 1)
    for write, where in (rotate_and_cache_torch, "cpu"), (rotate_and_cache_triton, device):
        pages = KVPages(*torch.zeros(2, 2, 1, 64, 16, device=where).to(FP8))
        places = TokenPlaces(*(one.to(where) for one in (torch.tensor([[0, 1]]).int(), positions * 0, positions)), 64)
        assert torch.equal(write(qkv.to(where), cos_sin.to(where), None, pages, places, 16).cpu()[:, 0], qkv[:, :16])
        for pool in pages:
            assert (
                pool.float().view(128, 16)[positions].tolist() == [[0.5, -3, 448, -448, 0, 1.25, 20, 0.28125] * 2] * 3
            )


@pytest.mark.parametrize("form", ["torch", "tiles", "shared parts"])
def test_a_sink_takes_its_share_of_the_softmax(device, half, form):
    context = Context(516, 6, 2, 16, half, "cpu" if form == "torch" else device, window=20)
    context.sinks = torch.tensor([-30.0, 0, 2, 4, 6, 30], device=context.device)
    keys = context.kv[:, 0].transpose(0, 1).flatten(1, 2).repeat_interleave(3, dim=0).double()
    scores = (context.queries.transpose(0, 1).double() @ keys[:, :516].mT / 4).exp().tril().triu(-19)
    shares = scores.sum(dim=2) / (scores.sum(dim=2) + context.sinks[:, None].exp())
    expected = context.expected() * shares.T.repeat_interleave(16, dim=1)
    torch.testing.assert_close(context.run(form, 509, 516).double(), expected[509:], atol=0.03, rtol=0.02)


@pytest.mark.parametrize(("form", "start"), [("tiles", 60), ("shared parts", 68)])
@pytest.mark.parametrize("width", [136, 512])
def test_programs_share_out_the_values_of_a_wide_head(device, half, width, form, start):
    context = Context(70, 4, 2, width, half, device)
    torch.testing.assert_close(context.run(form, start, 70).double(), context.expected()[start:], atol=0.03, rtol=0.02)


@pytest.mark.parametrize("window", [0, 40])
@pytest.mark.parametrize("form", ["torch", "tiles"])
def test_an_images_tokens_see_each_other_and_keep_their_bits_wherever_a_chunk_begins(device, half, form, window):
    context = Context(600, 4, 2, 16, half, "cpu" if form == "torch" else device, window)
    context.ahead[500:585] = torch.arange(84, -1, -1)
    whole = context.run(form, 490, 600)
    torch.testing.assert_close(whole.double(), context.expected()[490:], atol=0.03, rtol=0.02)
    slack = (
        0 if form == "torch" or device.type == "cuda" else 1e-3
    )  # The interpreter sums by a row's place in its tile.
    for start, end in (490, 500), (512, 585), (576, 590):
        torch.testing.assert_close(context.run(form, start, end), whole[start - 490 : end - 490], atol=slack, rtol=0)


def test_the_loads_of_older_gpus_give_the_same_bits(device, half, monkeypatch):
    context = Context(560, 6, 2, 64, half, device)
    by_tma = context.run("tiles", 500, 550)
    monkeypatch.setattr(paged, "is_before_hopper", lambda _: True)
    monkeypatch.setattr(paged_hopper, "is_hopper", lambda _: False)
    assert torch.equal(context.run("tiles", 500, 550), by_tma)


@pytest.mark.parametrize("window", [0, 1, 65, 200])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 64), (8, 2, 128), (2, 1, 24), (1, 1, 16)])
def test_on_a_cpu_a_tokens_bits_do_not_depend_on_the_chunks(heads, kv_heads, width, window):
    context = Context(700, heads, kv_heads, width, torch.float32, "cpu", window)
    whole = context.run("torch", 0, 700)
    torch.testing.assert_close(whole.double(), context.expected(), atol=1e-4, rtol=1e-4)
    for start, end in pairwise([0, 1, 2, 9, 63, 65, 130, 131, 511, 512, 513, 699, 700]):
        assert torch.equal(context.run("torch", start, end), whole[start:end])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "dtype"),
    [
        (32, 8, 128, torch.bfloat16),
        (9, 3, 64, torch.bfloat16),
        (28, 4, 128, torch.float16),
        (4, 2, 64, torch.float32),
        (4, 2, 256, torch.bfloat16),
        (16, 2, 512, torch.bfloat16),
    ],
)
@pytest.mark.parametrize(("window", "fp8"), [(0, False), (128, False), (1100, False), (0, True)])
def test_on_a_gpu_a_tokens_bits_depend_on_neither_the_chunks_nor_the_kernel(
    device, heads, kv_heads, width, dtype, window, fp8
):
    context = Context(2700, heads, kv_heads, width, dtype, device, window, fp8)
    whole = context.run("tiles", 0, 2700)
    torch.testing.assert_close(whole.double(), context.expected(), atol=0.03, rtol=0.02)
    assert torch.equal(context.run("parts", 0, 2700), whole)
    for start, end in pairwise([0, 1, 63, 65, 500, 513, 1024, 1537, 2699, 2700]):
        assert torch.equal(context.run("tiles", start, end), whole[start:end])
        assert torch.equal(context.run("parts", start, end), whole[start:end])
        assert torch.equal(context.run("shared parts", start, end), whole[start:end])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "window", "fp8"), [(64, 128, False), (64, 600, True), (128, 0, True), (256, 0, False)]
)
def test_hoppers_kernels_have_the_bits_of_the_plain_one(device, half, monkeypatch, width, window, fp8):
    context = Context(1300, 12, 2, width, half, device, window, fp8)
    context.sinks = torch.randn(12, device=device)
    with monkeypatch.context() as patch:
        patch.delattr(paged, "_attend_tiles")
        on_hopper = context.run("tiles", 150, 1300)
        patch.delattr(paged, "_attend_parts")
        assert torch.equal(context.run("shared parts", 150, 1300), on_hopper)
    monkeypatch.setattr(paged_hopper, "suits", lambda *_: False)
    assert torch.equal(context.run("tiles", 150, 1300), on_hopper)


@pytest.mark.gpu
def test_hoppers_split_kernel_also_takes_wide_heads_from_an_fp8_cache(device, half, monkeypatch):
    context = Context(1300, 8, 2, 256, half, device, 600, True)
    monkeypatch.delattr(paged, "_attend_parts")
    assert torch.equal(context.run("shared parts", 150, 1300), context.run("tiles", 150, 1300))


@pytest.mark.parametrize(
    ("dtype", "stored", "width", "suits"),
    [
        (torch.bfloat16, torch.bfloat16, 256, True), (torch.float16, FP8, 64, True), (torch.float32, FP8, 64, False),
        (torch.bfloat16, FP8, 256, False), (torch.bfloat16, torch.bfloat16, 96, False),
    ],
)  # fmt: skip
def test_hoppers_kernel_takes_only_what_it_can_hold_without_rounding(monkeypatch, dtype, stored, width, suits):
    monkeypatch.setattr(paged_hopper, "is_hopper", lambda _: True)
    pages, places = KVPages(*torch.empty(2, 1, 1, 64, width, dtype=stored)), TokenPlaces(None, None, None, 64)
    assert paged_hopper.suits(torch.empty(1, 1, width, dtype=dtype), pages, places) is suits


def test_a_stream_and_its_drafts_share_each_read_of_their_context():
    rows, positions = np.repeat([0, 1], 4), np.array([1030, 1031, 1032, 1033, 510, 511, 512, 513])
    parts, first_parts = list_parts(rows, positions, part_tokens=4)
    assert sorted(parts[1:, [0, 4]].tolist()) == [[0, 4]] * 3 + [[4, 2]] + [[6, 2]] * 2
    assert first_parts.tolist() == [0, 3, 6, 9, 12, 13, 14, 16]


def test_streams_share_each_read_of_their_prefix_and_keep_their_bits(device, half):
    context, group = Context(1650, 4, 1, 16, half, device), 4
    table = context.table.repeat(5, 1)
    table[2, 15], table[3, 0] = table[2, 0], table[3, 1]  # The last block of the second segment, and the first.
    rows, positions = np.array([[0, 1, 1, 4, 2, 3], [1600, 1022, 1023, 1649, 1100, 1030]], np.int32)
    places = TokenPlaces(table, *(torch.from_numpy(values).to(device) for values in (rows, positions)), 64)

    def run(*sharing):
        parts, first_parts = list_parts(rows, positions, 0, *sharing)
        lists = (torch.from_numpy(values).to(device) for values in (parts, first_parts, parts[:0]))
        metadata = GpuAttentionMetadata(*lists, torch.full((20, group, 20), torch.nan, device=device))
        return parts[1:, [0, 4]].tolist(), attend(context.queries[:6].clone(), context.pages, places, metadata)

    shared = count_shared_segments(table.cpu().numpy(), 64, rows, positions)
    assert shared.tolist() == [1, 0, 2, 1, 0]
    parts, out = run(4, shared)
    assert sorted(part for part in parts if part[1] > 1) == [[0, 4], [1, 3]]
    assert torch.equal(out, run()[1])


def test_short_chunks_are_split_as_far_as_their_parts_fit():
    starts, counts = [1000, 0, 0, 40_000, 1000, 1000], [1, 64, 65, 33, 1, 1]
    chunks = Chunks(*np.array([range(6), starts, counts], np.int32))
    assert choose_split(chunks, slots=69).tolist() == [True, True, False, False, True, False]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["torch", "tiles", "parts", "shared parts"])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_token_that_is_not_finite_spoils_itself_and_later_ones_but_no_earlier_one(device, half, form, part):
    device, dtype = ("cpu", torch.float32) if form == "torch" else (device, half)
    context, qkv = Context(72, 3, 1, 16, dtype, device), torch.randn(72, 5, 16, device=device).to(dtype)
    positions = torch.arange(72, dtype=torch.int32, device=device)
    places = TokenPlaces(context.table, torch.zeros_like(positions), positions, 64)
    angles = torch.rand(72, 16, device=device)

    def run():
        write = rotate_and_cache_torch if form == "torch" else rotate_and_cache_triton
        write(qkv.flatten(1), angles, None, context.pages, places, qkv.shape[2])
        return context.run(form, 62, 70)

    clean = run()
    qkv[67, 3 if part == "key" else 4, 5] = torch.nan if part == "key" else torch.inf
    spoilt = run()
    assert torch.equal(spoilt[:5], clean[:5])
    assert not spoilt[5:].isfinite().all(dim=1).any()
