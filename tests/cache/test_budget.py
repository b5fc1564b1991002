import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ekiden.cache.budget import Budget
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
    for own in layout.groups:
        for layer in range(own.layers):
            for segment in own.segments:
                storage.pages(own, layer, segment, torch.uint8).add_(1)
    storage.zero([1])
    assert [row.unique().tolist() for row in storage.bytes] == [[1], [0], [1]]
