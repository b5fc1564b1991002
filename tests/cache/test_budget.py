import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ekiden.cache.budget import Budget, admission_cap, side_blocks_for
from ekiden.cache.layout import CacheLayout, CacheSpec, Segment
from ekiden.cache.storage import CacheStorage


def spec(name, layers, *widths, item_bytes=2, **fields):
    return CacheSpec(
        name, layers, tuple(Segment(f"s{index}", width) for index, width in enumerate(widths)), item_bytes, **fields
    )


def test_the_cache_gets_what_weights_reserve_and_embeddings_leave():
    layout = CacheLayout((spec("kv", 1, 10),), page_tokens=1)
    assert Budget(layout, 1000, 100, 200).cache_bytes == 700
    assert Budget(layout, 1000, 100, 200, embedding_pool_bytes=100).cache_bytes == 600


@pytest.mark.parametrize(("page_tokens", "blocks"), [(1, 383), (3, 127), (128, 2)])
def test_only_whole_pages_count_and_one_is_the_spare(page_tokens, blocks):
    budget = Budget(CacheLayout((spec("kv", 2, 8, 8),), page_tokens), 384 * 64 + 63, 0, 0)
    assert (budget.blocks, budget.kv_tokens, budget.pool_bytes) == (blocks, blocks * page_tokens, 384 * 64)


def test_each_segment_is_aligned_on_its_own():
    assert CacheLayout((spec("latent", 1, 192, 64, item_bytes=1),), alignment=128).bytes_per_token == 384


@pytest.mark.parametrize(("page_tokens", "cost"), [(1, 14), (3, 10), (128, 7)])
def test_packed_rows_round_a_tokens_cost_up(page_tokens, cost):
    assert CacheLayout((spec("kv", 1, 7, item_bytes=1),), page_tokens, packing=2).bytes_per_token == cost


def test_groups_with_their_own_layers_and_widths_add_up():
    latent, indexer = spec("latent", 78, 512, 64), spec("indexer", 21, 128)
    assert CacheLayout((latent, indexer)).bytes_per_token == 95_232
    assert CacheLayout((latent,)).bytes_per_token == 89_856
    assert CacheLayout((latent, indexer), alignment=128).bytes_per_token == 105_216


def test_a_peer_reads_logical_widths():
    described = json.loads(CacheLayout((spec("indexer", 1, 96),), alignment=128).describe())
    assert described["specs"][0]["segments"][0]["width"] == 96


layouts = st.builds(
    lambda shapes, page_tokens, alignment, packing: CacheLayout(
        tuple(spec(f"g{index}", layers, *widths, heads=heads) for index, (layers, heads, widths) in enumerate(shapes)),
        page_tokens,
        alignment,
        packing,
    ),
    st.lists(
        st.tuples(st.integers(1, 3), st.integers(1, 3), st.lists(st.integers(1, 40), min_size=1, max_size=3)),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([1, 3, 64, 128]),
    st.sampled_from([2, 8]),
    st.sampled_from([1, 2]),
)


@given(layouts, st.integers(1, 300))
def test_the_budget_is_the_bytes_allocated_and_not_one_more_block_fits(layout, tokens):
    memory = Budget(layout, 0, 100, 200).memory_for(tokens)
    budget = Budget(layout, memory, 100, 200)
    assert Budget(layout, memory - 1, 100, 200).kv_tokens < tokens <= budget.kv_tokens
    assert CacheStorage(layout, [budget.blocks], torch.device("cpu")).memory.nbytes == budget.pool_bytes == memory - 300


@given(layouts)
def test_pages_cover_a_block_once_and_zeroing_covers_every_spec(layout):
    storage = CacheStorage(layout, [2], torch.device("cpu"))
    for cache_spec in layout.specs:
        for layer in range(cache_spec.layers):
            for segment in cache_spec.segments:
                storage.pages(cache_spec, layer, segment, torch.uint8).add_(1)
    storage.zero([1])
    assert [row.unique().tolist() for row in storage.pools[0]] == [[1], [0], [1]]


@pytest.mark.parametrize(
    ("slots", "prefix_cache", "ranks", "cap"),
    [(12, True, 4, 4), (16, True, 4, 8), (13, True, 1, 6), (13, False, 1, 13)],
)
def test_slots_cap_admission(slots, prefix_cache, ranks, cap):
    assert admission_cap(slots, prefix_cache, ranks) == cap


STATE = CacheSpec("state", 2, (Segment("windows", 24), Segment("states", 1000)), 4, recurrent=True)


WINDOW = spec("window", 1, 16, 16, heads=2, window=200)


@given(
    layouts,
    st.sampled_from([(STATE,), (WINDOW,), (STATE, WINDOW)]),
    st.booleans(),
    st.integers(1, 9000),
    st.integers(0, 10**7),
)
def test_all_groups_are_budgeted_to_the_byte_and_hold_the_longest_sequence(layout, others, prefix_cache, tokens, extra):
    hybrid = replace(layout, specs=(*others, *layout.specs))
    assert hybrid.block_bytes == layout.block_bytes
    least = Budget(hybrid, 0, 100, 200, side_blocks=side_blocks_for(hybrid, tokens, prefix_cache))
    budget = replace(least, memory_bytes=(memory := least.memory_for(tokens) + extra)).balanced(tokens, prefix_cache)
    for group, blocks in zip(hybrid.groups, budget.group_blocks, strict=True):
        assert blocks >= hybrid.blocks_held(group, tokens)
    assert STATE not in others or budget.slots >= 1 + prefix_cache
    assert CacheStorage(hybrid, budget.group_blocks, torch.device("cpu")).memory.nbytes == budget.pool_bytes
    assert 0 <= memory - 300 - budget.pool_bytes < layout.block_bytes


def test_the_budget_counts_only_the_window_of_a_layer_that_has_one():
    budget = Budget(layout := CacheLayout((WINDOW,)), 7 * layout.block_bytes, 0, 0)
    assert budget.holds(10**6), "four earlier blocks, its own, the next, and the spare"
    smaller = replace(budget, memory_bytes=budget.memory_bytes - 1)
    assert (smaller.holds(320), smaller.holds(321)) == (True, False)


def test_each_group_is_zeroed_and_copied_on_its_own():
    storage = CacheStorage(CacheLayout((STATE, spec("kv", 1, 8))), [2, 3], torch.device("cpu"))
    storage.memory.fill_(1)
    storage.zero([2], group=0)
    storage.zero([1], group=1)
    storage.copy([(1, 3)], group=1)
    assert [[row.max().item() for row in pool] for pool in storage.pools] == [[1, 1, 0], [1, 0, 1, 0]]


def test_a_range_of_heads_is_one_range_of_a_blocks_bytes():
    layout = CacheLayout((kv := spec("kv", 3, 16, 16, heads=8),))
    storage = CacheStorage(layout, [0], torch.device("cpu"))
    for layer in range(kv.layers):
        for segment in kv.segments:
            storage.pages(kv, layer, segment, torch.uint8)[:, 2:6] = 1
    head_bytes = layout.block_bytes // 8
    assert storage.memory.nonzero().flatten().tolist() == list(range(2 * head_bytes, 6 * head_bytes))
