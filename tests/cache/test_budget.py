import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ekiden.cache.budget import Budget, admission_cap
from ekiden.cache.layout import CacheGroup, CacheLayout, Segment
from ekiden.cache.storage import CacheStorage


def group(name, layers, *widths, item_bytes=2):
    return CacheGroup(
        name, layers, tuple(Segment(f"s{index}", width) for index, width in enumerate(widths)), item_bytes
    )


def test_the_cache_gets_what_weights_reserve_and_embeddings_leave():
    layout = CacheLayout((group("kv", 1, 10),), page_tokens=1)
    assert Budget(layout, 1000, 100, 200).cache_bytes == 700
    assert Budget(layout, 1000, 100, 200, embedding_pool_bytes=100).cache_bytes == 600


@pytest.mark.parametrize(("page_tokens", "blocks"), [(1, 383), (3, 127), (128, 2)])
def test_only_whole_pages_count_and_one_is_the_spare(page_tokens, blocks):
    budget = Budget(CacheLayout((group("kv", 2, 8, 8),), page_tokens), 384 * 64 + 63, 0, 0)
    assert (budget.blocks, budget.kv_tokens, budget.pool_bytes) == (blocks, blocks * page_tokens, 384 * 64)


def test_each_segment_is_aligned_on_its_own():
    assert CacheLayout((group("latent", 1, 192, 64, item_bytes=1),), alignment=128).bytes_per_token == 384


@pytest.mark.parametrize(("page_tokens", "cost"), [(1, 14), (3, 10), (128, 7)])
def test_packed_rows_round_a_tokens_cost_up(page_tokens, cost):
    assert CacheLayout((group("kv", 1, 7, item_bytes=1),), page_tokens, packing=2).bytes_per_token == cost


def test_groups_with_their_own_layers_and_widths_add_up():
    latent, indexer = group("latent", 78, 512, 64), group("indexer", 21, 128)
    assert CacheLayout((latent, indexer)).bytes_per_token == 95_232
    assert CacheLayout((latent,)).bytes_per_token == 89_856
    assert CacheLayout((latent, indexer), alignment=128).bytes_per_token == 105_216


def test_a_peer_reads_logical_widths():
    described = json.loads(CacheLayout((group("indexer", 1, 96),), alignment=128).describe())
    assert described["groups"][0]["segments"][0]["width"] == 96


layouts = st.builds(
    lambda shapes, page_tokens, alignment, packing: CacheLayout(
        tuple(group(f"g{index}", layers, *widths) for index, (layers, widths) in enumerate(shapes)),
        page_tokens,
        alignment,
        packing,
    ),
    st.lists(
        st.tuples(st.integers(1, 3), st.lists(st.integers(1, 40), min_size=1, max_size=3)), min_size=1, max_size=3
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
    assert CacheStorage(layout, budget.blocks, torch.device("cpu")).bytes.nbytes == budget.pool_bytes == memory - 300


@given(layouts)
def test_pages_cover_a_block_once_and_zeroing_covers_every_group(layout):
    storage = CacheStorage(layout, 2, torch.device("cpu"))
    for cache_group in layout.groups:
        for layer in range(cache_group.layers):
            for segment in cache_group.segments:
                storage.pages(cache_group, layer, segment, torch.uint8).add_(1)
    storage.zero([1])
    assert [row.unique().tolist() for row in storage.bytes] == [[1], [0], [1]]


@pytest.mark.parametrize(
    ("slots", "prefix_cache", "ranks", "cap"),
    [(12, True, 4, 4), (16, True, 4, 8), (13, True, 1, 6), (13, False, 1, 13)],
)
def test_slots_cap_admission(slots, prefix_cache, ranks, cap):
    assert admission_cap(slots, prefix_cache, ranks) == cap


STATE = CacheGroup("state", 2, (Segment("windows", 24), Segment("states", 1000)), 4, per_sequence=True)


@given(layouts, st.sampled_from([1, 2]), st.integers(1, 9000), st.integers(0, 10**6))
def test_slots_are_budgeted_to_the_byte_and_leave_the_longest_sequence_its_blocks(layout, each, tokens, extra):
    hybrid = replace(layout, groups=(STATE, *layout.groups))
    assert (hybrid.block_bytes, hybrid.slot_bytes) == (layout.block_bytes, 8192)
    memory = Budget(hybrid, 0, 100, 200, slots=each).memory_for(tokens) + extra
    budget = Budget(hybrid, memory, 100, 200).with_slots(each, tokens)
    assert budget.kv_tokens >= tokens
    assert budget.slots >= each
    assert CacheStorage(hybrid, budget.blocks, torch.device("cpu"), budget.slots).memory.nbytes == budget.pool_bytes
    assert 0 <= memory - 300 - budget.pool_bytes < layout.block_bytes


def test_slots_and_blocks_are_zeroed_and_copied_by_their_ids():
    storage = CacheStorage(CacheLayout((STATE, group("kv", 1, 8))), 2, torch.device("cpu"), slots=3)
    storage.memory.fill_(1)
    storage.zero([-2, 2])
    storage.copy([(-2, -4)])
    assert [row.unique().tolist() for row in (*storage.slots, *storage.bytes)] == [[0], [1], [0], [1], [1], [1], [0]]
