"""The kernels of MLA, DSA and grouped top-k routing, against their torch forms."""

import numpy as np
import pytest
import torch

from ekiden.kernels.attention import dsa_indexer
from ekiden.kernels.attention.kv_cache import LatentPages, TokenPlaces
from ekiden.kernels.attention.metadata import Chunks, GpuAttentionMetadata, list_parts, list_tiles, tile_tokens
from ekiden.kernels.attention.mla import LatentQueries, mla_attention
from ekiden.kernels.attention.mla_rope import (
    RopeLayout,
    rotate_and_cache_latents,
    rotate_rows_torch,
    rotate_rows_triton,
)
from ekiden.kernels.fp8 import FP8
from ekiden.kernels.gemm.kernel import gemm
from ekiden.kernels.gemm.matmul import matmul_by_head
from ekiden.kernels.moe import routing


def moved(value, device):
    if isinstance(value, tuple):
        return type(value)(*(moved(field, device) for field in value))
    return value.to(device) if isinstance(value, torch.Tensor) else value


def pages_in(pool, *widths):
    return LatentPages(*(part.unflatten(1, (64, -1)) for part in pool.split([64 * width for width in widths], dim=1)))


def places_at(positions, table, device="cpu"):
    positions = torch.tensor(positions, dtype=torch.int32, device=device)
    return TokenPlaces(table[None].int().to(device), torch.zeros_like(positions), positions, 64)


def attend_on_device(queries, pages, places, selection, split):
    """The first `split` tokens go by parts, and the others by tiles of consecutive positions."""
    positions, (_, heads, width) = places.positions.cpu().numpy(), queries.latent.shape
    last_keys = positions[:split].clip(max=None if selection is None else selection.shape[1] - 1)
    runs = [run for run in np.split(positions[split:], np.flatnonzero(np.diff(positions[split:]) != 1) + 1) if len(run)]
    chunks = Chunks(*np.array([(0, run[0], len(run)) for run in runs], np.int32).reshape(-1, 3).T)
    lists = *list_parts(np.zeros_like(last_keys), last_keys), list_tiles(chunks, split, tile_tokens(heads))
    parts, first_parts, tiles = (torch.from_numpy(array).to(places.rows.device) for array in lists)
    partials = torch.full((len(parts), heads, width + 4), torch.nan, device=parts.device)
    return mla_attention(queries, pages, places, GpuAttentionMetadata(parts, first_parts, tiles, partials), selection)


@pytest.mark.parametrize("interleaved", [False, True])
def test_queries_and_cached_rows(device, half, interleaved):
    cos_sin, x, (gamma, bias) = torch.randn(3, 16), torch.randn(3, 2, 40).to(half), torch.randn(2, 40).to(half)
    actual = rotate_rows_triton(x.to(device), cos_sin.to(device), RopeLayout(24, interleaved))
    torch.testing.assert_close(actual.cpu(), rotate_rows_torch(x, cos_sin, RopeLayout(24, interleaved)))
    for layout, widths in (
        (RopeLayout(24, interleaved, gamma[:24]), (24, 16)),
        (RopeLayout(0, interleaved, gamma, bias), (40,)),
    ):
        pool, rows, table = torch.zeros(3, 64 * 40, dtype=half), x[:, 0].contiguous(), torch.tensor([2, 0])
        on_device = pool.to(device, copy=True)
        ours, theirs = (
            [part.unflatten(1, (64, -1)) for part in memory.split([64 * w for w in widths], 1)]
            for memory in (on_device, pool)
        )
        rotate_rows_triton(
            rows.to(device)[:, None],
            cos_sin.to(device),
            moved(layout, device),
            ours,
            places_at([0, 63, 70], table, device),
        )
        rotate_and_cache_latents(rows, cos_sin, layout, theirs, places_at([0, 63, 70], table))
        assert pool.count_nonzero() == 3 * 40
        torch.testing.assert_close(on_device.cpu(), pool)


def test_each_head_has_its_own_matrix(device, half):
    x, weight = torch.randn(35, 3, 96).to(half), (torch.randn(3 * 70, 72) / 8).to(half)
    expected = torch.einsum("thd,hcd->thc", x[..., :72].double(), weight.view(3, 70, 72).double())
    by_kernel = gemm(x.to(device)[..., :72].flatten(0, 1), weight.to(device), heads=3).view(35, 3, 70)
    for actual in by_kernel, matmul_by_head(x[..., :72], weight):
        torch.testing.assert_close(actual.cpu().double(), expected, atol=0.03, rtol=0.02)


@pytest.mark.parametrize("top_k", [None, 520])
@pytest.mark.parametrize("split", [0, 4])
def test_attention_across_block_and_segment_borders(device, half, top_k, split):
    positions, table, pool = [0, 64, 512, 700], torch.randperm(13)[:11], torch.randn(13, 64 * 64).to(half)
    pool[[block for block in range(13) if block not in table]] = torch.nan
    queries = LatentQueries(torch.randn(4, 3, 48).to(half), torch.randn(4, 3, 16).to(half), 0.2)
    selection = None
    if top_k:
        selection = torch.stack([*[torch.arange(top_k)] * 3, torch.randperm(701)[:top_k].sort().values]).int()
    expected = mla_attention(queries, pages_in(pool, 48, 16), places_at(positions, table), None, selection)
    operands = moved(queries, device), pages_in(pool.to(device), 48, 16), places_at(positions, table, device)
    actual = attend_on_device(*operands, moved(selection, device), split)
    torch.testing.assert_close(actual.cpu(), expected, atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("heads", "top_k", "fp8"), [(12, None, False), (12, None, True), (70, None, False), (20, 512, False)]
)
def test_a_tile_of_tokens_sees_only_each_ones_keys(device, half, heads, top_k, fp8):
    positions, table, pool = (
        range(509, 509 + 84 // heads),
        torch.randperm(9),
        torch.randn(9, 64 * 32).to(FP8 if fp8 else half),
    )
    queries = LatentQueries(*torch.randn(2, len(positions), heads, 16).to(half), 0.4)
    selection = (
        top_k and torch.stack([torch.randperm(max(top_k, one + 1))[:top_k].sort().values for one in positions]).int()
    )
    expected = mla_attention(queries, pages_in(pool, 16, 16), places_at(positions, table), None, selection)
    operands = moved(queries, device), pages_in(pool.to(device), 16, 16), places_at(positions, table, device)
    torch.testing.assert_close(
        attend_on_device(*operands, moved(selection, device), 0).cpu(), expected, atol=0.03, rtol=0.02
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_latent_that_is_not_finite_spoils_no_earlier_token_of_its_tile(device, half):
    x, pool = torch.randn(6, 1, 32, device=device).to(half), torch.zeros(1, 64 * 32, dtype=half, device=device)
    pages, places, cos_sin = (
        pages_in(pool, 16, 16),
        places_at(range(6), torch.zeros(1), device),
        torch.rand(6, 16, device=device),
    )
    queries = LatentQueries(*torch.randn(2, 6, 3, 16, device=device).to(half), 0.4)

    def run():
        rotate_rows_triton(x, cos_sin, RopeLayout(16, True), pages[:2], places)
        return attend_on_device(queries, pages, places, None, 0).flatten(1)

    clean = run()
    x[4, 0, 5] = torch.inf
    spoilt = run()
    assert torch.equal(spoilt[:4], clean[:4])
    assert not spoilt[4:].isfinite().all(dim=1).any()


def test_the_indexer_takes_the_best_and_of_equals_the_earliest(device, half, monkeypatch):
    """Small integers make every sum exact, and many scores equal."""
    monkeypatch.setattr(dsa_indexer, "SCORED_TOKENS", 3)
    queries, weights, keys = (torch.randint(-1, 2, shape).to(half) for shape in ((5, 3, 24), (5, 3), (70, 64, 24)))
    positions, table = [0, 49, 50, 200, 4300], torch.randperm(70)
    weights[3] = 0
    expected = dsa_indexer.select_torch(queries, weights, keys, places_at(positions, table), 50)
    operands = (tensor.to(device) for tensor in (queries, weights, keys))
    assert torch.equal(dsa_indexer.select_triton(*operands, places_at(positions, table, device), 50).cpu(), expected)
    assert expected[3].tolist() == list(range(50)) != expected[4].tolist()


@pytest.mark.parametrize("groups", [routing.GroupedTopK(3, 2, 5, True, 2.5), routing.GroupedTopK(1, 1, 4, False, 1.0)])
def test_both_forms_choose_alike_in_groups(device, groups):
    logits, bias = torch.randn(12, 18), torch.randn(18) / 4
    expected_ids, expected = routing.choose_in_groups_torch(logits, bias, groups)
    ids, weights = routing.choose_in_groups_triton(logits.to(device), bias.to(device), groups)
    assert torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(weights.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize(("sparse", "fp8"), [(False, False), (True, False), (False, True)])
def test_on_a_gpu_a_tokens_bits_do_not_depend_on_the_kernel(device, half, heads, sparse, fp8):
    def noise(*shape):
        return torch.randn(shape, device=device).to(half)

    places, pages = (
        places_at([*range(0, 2100, 7), *range(2510, 2610)], torch.randperm(44), device),
        pages_in(noise(44, 64 * 704).to(FP8 if fp8 else half), 512, 64, 128),
    )
    selection = (
        dsa_indexer.select(noise(400, 32, 128), noise(400, 32), pages.index_keys, places, 2048) if sparse else None
    )
    operands = LatentQueries(noise(400, heads, 512), noise(400, heads, 64), 0.07), pages, places, selection
    assert torch.equal(attend_on_device(*operands, split=0), attend_on_device(*operands, split=400))
