from itertools import pairwise

import numpy as np
import pytest
import torch

from ekiden.kernels.attention import paged
from ekiden.kernels.attention.kv_cache import KVPages, TokenPlaces
from ekiden.kernels.attention.metadata import Chunks, GpuAttentionMetadata, choose_split, list_parts, list_tiles
from ekiden.kernels.attention.paged import TILE_ROWS, attend
from ekiden.kernels.attention.paged_torch import CpuAttentionMetadata
from ekiden.kernels.attention.rope import rotate_and_cache_torch, rotate_and_cache_triton


class Context:
    """One sequence's queries and KV cache, in scattered blocks. Every block beside its own is NaN."""

    def __init__(self, length, heads, kv_heads, width, dtype, device):
        blocks = -(-length // 64)
        self.device, self.group = device, heads // kv_heads
        self.queries = (torch.randn(length, heads, width, device=device) * 2).to(dtype)
        self.table = (torch.randperm(blocks + 2, device=device)[None, :blocks]).int()
        self.kv = torch.randn(blocks, 2, kv_heads, 64, width, device=device).to(dtype)
        pool = torch.full((blocks + 2, *self.kv.shape[1:]), torch.nan, dtype=dtype, device=device)
        pool[self.table[0]] = self.kv
        self.pages = KVPages(pool[:, 0], pool[:, 1])

    def expected(self):
        keys, values = self.kv.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : len(self.queries)].double()
        queries = self.queries.transpose(0, 1).double()
        out = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        return out.transpose(0, 1).flatten(1)

    def run(self, form, start, end):
        positions = np.arange(start, end, dtype=np.int32)
        rows = np.zeros_like(positions)
        places = TokenPlaces(self.table, self._tensor(rows), self._tensor(positions), 64)
        _, heads, width = self.queries.shape
        if form == "torch":
            metadata = CpuAttentionMetadata(places, self.pages, self.group)
        else:
            split = len(rows) if form == "parts" else 0
            parts, first_parts = list_parts(rows[:split], positions[:split])
            chunks = Chunks(*np.array([[0], [start], [len(rows) - split]], np.int32))
            tiles = list_tiles(chunks, 0, TILE_ROWS // self.group)
            partials = torch.full((len(parts), heads, width + 4), torch.nan, device=self.device)
            metadata = GpuAttentionMetadata(*map(self._tensor, (parts, first_parts, tiles)), partials)
        return attend(self.queries[start:end].clone(), self.pages, places, metadata)

    def _tensor(self, values):
        return torch.from_numpy(values).to(self.device)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(6, 2, 64), (2, 2, 24)])
@pytest.mark.parametrize(("form", "start", "end"), [("tiles", 0, 70), ("tiles", 490, 560), ("parts", 510, 514)])
def test_the_kernels_attend_across_block_and_segment_borders(device, half, heads, kv_heads, width, form, start, end):
    context = Context(560, heads, kv_heads, width, half, device)
    torch.testing.assert_close(
        context.run(form, start, end).double(), context.expected()[start:end], atol=0.03, rtol=0.02
    )


def test_the_loads_of_older_gpus_give_the_same_bits(device, half, monkeypatch):
    context = Context(560, 6, 2, 64, half, device)
    by_tma = context.run("tiles", 500, 550)
    monkeypatch.setattr(paged, "is_before_hopper", lambda _: True)
    assert torch.equal(context.run("tiles", 500, 550), by_tma)


@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(9, 3, 64), (8, 2, 128), (2, 1, 24), (1, 1, 16)])
def test_on_a_cpu_a_tokens_bits_do_not_depend_on_the_chunks(heads, kv_heads, width):
    context = Context(700, heads, kv_heads, width, torch.float32, "cpu")
    whole = context.run("torch", 0, 700)
    torch.testing.assert_close(whole.double(), context.expected(), atol=1e-4, rtol=1e-4)
    for start, end in pairwise([0, 1, 2, 9, 63, 65, 130, 131, 511, 512, 513, 699, 700]):
        assert torch.equal(context.run("torch", start, end), whole[start:end])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "width", "dtype"),
    [(32, 8, 128, torch.bfloat16), (9, 3, 64, torch.bfloat16), (28, 4, 128, torch.float16), (4, 2, 64, torch.float32)],
)
def test_on_a_gpu_a_tokens_bits_depend_on_neither_the_chunks_nor_the_kernel(device, heads, kv_heads, width, dtype):
    context = Context(2700, heads, kv_heads, width, dtype, device)
    whole = context.run("tiles", 0, 2700)
    torch.testing.assert_close(whole.double(), context.expected(), atol=0.03, rtol=0.02)
    assert torch.equal(context.run("parts", 0, 2700), whole)
    for start, end in pairwise([0, 1, 63, 65, 500, 513, 1024, 1537, 2699, 2700]):
        assert torch.equal(context.run("tiles", start, end), whole[start:end])
        assert torch.equal(context.run("parts", start, end), whole[start:end])


def test_short_chunks_are_split_as_far_as_their_parts_fit():
    starts, counts = [1000, 0, 0, 40_000, 1000, 1000], [1, 64, 65, 10, 1, 1]
    chunks = Chunks(*np.array([range(6), starts, counts], np.int32))
    assert choose_split(chunks, slots=69).tolist() == [True, True, False, False, True, False]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["torch", "tiles", "parts"])
@pytest.mark.parametrize("part", ["key", "value"])
def test_a_token_that_is_not_finite_spoils_itself_and_later_ones_but_no_earlier_one(device, half, form, part):
    device, dtype = ("cpu", torch.float32) if form == "torch" else (device, half)
    context, qkv = Context(72, 3, 1, 16, dtype, device), torch.randn(72, 5, 16, device=device).to(dtype)
    positions = torch.arange(72, dtype=torch.int32, device=device)
    places = TokenPlaces(context.table, torch.zeros_like(positions), positions, 64)
    angles = torch.rand(72, 16, device=device)

    def run():
        write = rotate_and_cache_torch if form == "torch" else rotate_and_cache_triton
        write(qkv.flatten(1), angles, None, context.pages, places)
        return context.run(form, 62, 70)

    clean = run()
    qkv[67, 3 if part == "key" else 4, 5] = torch.nan if part == "key" else torch.inf
    spoilt = run()
    assert torch.equal(spoilt[:5], clean[:5])
    assert not spoilt[5:].isfinite().all(dim=1).any()
