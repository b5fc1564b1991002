"""Packing, graphs and their bits. On a CPU the same batches run eagerly, and count as misses."""

from functools import partial

import numpy as np
import pytest
import torch
import triton

from ekiden.cache.blocks import SPARE_BLOCK
from ekiden.core.checkpoint import Checkpoint
from ekiden.encoder_service.graphs import EncoderGraphs
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.engine.time_slicer import TimeSlicer, make_slicer_rows
from tests.plans import encoder_plan_for
from tests.vision import SMALL_VISION_MODELS, VISION_MODELS, picture, prepare

SIZES = (64, 64), (700, 500), (90, 410), (1, 1), (333, 333), (3000, 2), (1344, 1344), (224, 224), (640, 480)
TOWERS = [
    *((name, "cpu") for name in SMALL_VISION_MODELS),
    *(pytest.param((name, "cuda"), marks=pytest.mark.gpu) for name in VISION_MODELS),
]


@pytest.fixture(scope="module", params=TOWERS, ids="-".join)
def runner(request, checkpoint):
    name, device = request.param
    model = Checkpoint(str(checkpoint(name)))
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        yield EncoderRunner(model, encoder_plan_for(model, device))


def graphs_for(runner, budgets, max_images=32, eager=False):
    return EncoderGraphs(runner.tower, budgets, max_images, eager or runner.plan.eager)


def square(runner, tokens_across, seed=0):
    side = tokens_across * runner.tower.shape.merge * runner.tower.shape.size
    return runner.tower.shape.cut(np.asarray(picture(side, side, seed))[None])


def assert_same_bits(actual, expected):
    assert [torch.equal(*pair) for pair in zip(actual, expected, strict=True)] == [True] * len(expected)


def test_an_embedding_depends_on_neither_its_batch_nor_its_budget_nor_a_graph(runner):
    images = [prepare(runner.tower, picture(*size, seed)) for seed, size in enumerate(SIZES)]
    alone = graphs_for(runner, [1], max_images=1, eager=True).encode(images)
    assert all(embedding.isfinite().all() for embedding in alone)
    for graphs in runner.graphs, graphs_for(runner, [100, 4000]), graphs_for(runner, [437], max_images=2):
        assert_same_bits(graphs.encode(images), alone)
        assert_same_bits(graphs.encode(images[::-1]), alone[::-1])
        assert_same_bits([graphs.encode([image])[0] for image in images], alone)  # After larger batches.


def test_a_large_image_lets_its_neighbours_run_on_its_way_and_keeps_its_bits(runner):
    graphs, blocks = EncoderGraphs(runner.tower, [16, 64], 4, runner.plan.eager, 16), len(runner.tower.blocks)
    for across, pieces in (4, 1), (5, 3), (8, 16), (9, 26):
        image, pauses = square(runner, across), []
        embeddings = graphs.run(graphs.load([image]), partial(pauses.append, None))
        assert_same_bits(embeddings, graphs_for(runner, [1], eager=True).encode([image]))
        assert len(pauses) == min(pieces, blocks) - 1


def test_it_gives_up_its_time_slice_in_each_pause(runner, monkeypatch, tmp_path):
    slicer, events = TimeSlicer(*make_slicer_rows(tmp_path / "slices", 1), runner.plan.device), []
    monkeypatch.setattr(slicer, "release", partial(events.append, "release"))
    monkeypatch.setattr(slicer, "_must_wait", lambda _: events.append("take"))
    monkeypatch.setattr(runner, "_time_slicer", slicer)
    monkeypatch.setattr(runner.graphs, "_batch_tokens", 1)
    image = square(runner, 3)
    monkeypatch.setattr(runner.graphs, "_graphs", {})
    runner.submit([image], [[SPARE_BLOCK]]).result()
    assert events == ["take", "release"] * len(runner.tower.blocks)


def test_nan_in_the_padding_reaches_no_image(runner):
    graphs, image = graphs_for(runner, [256]), square(runner, 3)
    expected = graphs.encode([image])
    graphs._buffers._per_patch["tap_weights"].fill_(torch.nan)
    graphs._buffers.out.fill_(torch.nan)
    assert_same_bits(graphs.encode([image]), expected)


def test_an_image_larger_than_every_budget_is_a_miss_and_keeps_its_place(runner):
    graphs = graphs_for(runner, [64, 16])
    captured = 0 if runner.plan.eager else 2
    assert (graphs.statistics, graphs.statistics.hit_rate) == ((0, 0, captured, (16, 64)), 0.0)
    embeddings = graphs.encode([square(runner, across) for across in (2, 9, 4)])
    assert [tuple(one.shape) for one in embeddings] == [(tokens, runner.tower.embedding_size) for tokens in (4, 81, 16)]
    assert (*graphs.statistics[:2], graphs.statistics.hit_rate) == (captured, 3 - captured, captured / 3)


def test_eight_images_make_two_runs_and_the_second_overwrites_nothing(runner, monkeypatch):
    graphs, images = graphs_for(runner, [64], max_images=4), [square(runner, 2, seed) for seed in range(8)]
    expected = [graphs.encode([image])[0].clone() for image in images]
    runs, run = [], graphs.run
    monkeypatch.setattr(graphs, "run", lambda loaded: runs.append(len(loaded.images)) or run(loaded))
    assert_same_bits(graphs.encode(images), expected)
    assert runs == [4, 4]


def test_neither_the_count_of_threads_nor_a_new_size_changes_anything(runner, monkeypatch):
    compiled, threads = [], torch.get_num_threads()
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    images = [prepare(runner.tower, picture(*size, seed=0)) for size in (*SIZES, (1600, 1500))]
    expected = runner.graphs.encode(images)
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            assert_same_bits(runner.graphs.encode(images), expected)
    finally:
        torch.set_num_threads(threads)
    assert compiled == []


def test_a_reused_block_is_zeroed_past_the_image(runner):
    image, rows = square(runner, 3), runner.storage.rows
    (expected,) = runner.graphs.encode([image])
    rows[:256] = torch.nan
    assert rows[:256].isnan().all()  # Also waits for this thread's stream.
    runner.submit([image], [[2]]).result()
    assert torch.equal(rows[128:137], expected)
    assert not rows[137:192].any()
    assert rows[[127, 192]].isnan().all()
