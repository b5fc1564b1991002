"""A prefill worker replays CUDA graphs for whole steps of prompts."""

from contextlib import closing

import numpy as np
import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

from ekiden.cache.storage import CacheStorage
from ekiden.core.checkpoint import Checkpoint
from ekiden.engine.engine import Engine
from ekiden.engine.inputs import Inputs
from ekiden.engine.shapes import GRAPH_PROMPTS, StepShapes
from ekiden.kernels.attention.metadata import Chunks
from ekiden.models.quantize import quantize_checkpoint
from ekiden.models.registry import build_model
from ekiden.models.weights import Weights
from ekiden.scheduler.sequence import Sequence
from tests.checkpoints import random_prompt
from tests.plans import plan_for


@pytest.fixture(scope="module")
def inputs(checkpoint):
    """As they are laid out for a GPU, of a model with both attention and recurrent layers."""
    model = build_model(Checkpoint(str(checkpoint("nemotron-h"))), Weights(torch.float32))
    shapes = StepShapes(on_gpu=True, max_length=3000, max_requests=64, max_step_tokens=2500, samples=False, eager=False)
    cache = model.view_cache(CacheStorage(model.layout, [1, 1], device := torch.device("cpu")))
    return Inputs(model, shapes, cache, device)


def addresses(batch):
    tensors = (
        batch.rows,
        batch.positions,
        batch.cos_sin,
        batch.ssm_metadata,
        *vars(batch.groups[0].metadata).values(),
    )
    return [(tensor.data_ptr(), tensor.shape) for tensor in tensors]


@given(st.lists(st.integers(1, 70), min_size=1, max_size=35) | st.lists(st.integers(1, 800), min_size=1, max_size=3))
def test_a_step_fits_its_graph_and_its_tiles_cover_each_token_once(inputs, counts):
    rows = np.arange(len(counts), dtype=np.int32)
    batch, _, replayable = inputs.prepare(Chunks(rows, 37 * rows, np.array(counts, np.int32)))
    tokens = [(row, 37 * row + offset) for row, count in enumerate(counts) for offset in range(count)]
    covered = [
        (first + offset, (row, position + offset))
        for first, row, position, count in batch.groups[0].metadata.tiles.tolist()
        for offset in range(count)
    ]
    assert sorted(covered) == list(enumerate(tokens))
    assert [count for count in batch.ssm_metadata[:, 1].tolist() if count] == counts
    assert replayable == (len(counts) <= GRAPH_PROMPTS and len(tokens) <= 2048)
    assert not replayable or addresses(batch) == addresses(inputs.padding(len(batch.rows)))


def make_cache(engine):
    for lengths in [1], [5, 70], [300, 1100, 64, 3], [17] * GRAPH_PROMPTS, [2] * (GRAPH_PROMPTS + 1):
        for seed, length in enumerate(lengths):
            engine.scheduler.add(Sequence(random_prompt(length, seed), length))
        while engine.fill() or engine.in_flight:
            engine.collect()
    return torch.cat([pool[1:200].flatten() for pool in engine.runner.storage.pools])  # Not the spares.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form"), [("qwen3-moe", None), ("qwen3-moe", "nvfp4"), ("glm", None), ("nemotron-h", None)]
)
def test_graphs_write_the_bits_of_eager_steps_and_no_step_compiles(checkpoint, monkeypatch, tmp_path, name, form):
    settings = {"device": "cuda", "dtype": "bfloat16", "memory": "2GiB", "max_step_tokens": 700, "prefix_cache": False}
    folder, compiled = tmp_path / form if form else checkpoint(name), []
    if form:
        quantize_checkpoint(Checkpoint(str(checkpoint(name))), folder, form, "cuda")

    def start(eager):
        return closing(Engine(Checkpoint(str(folder)), plan_for(folder, False, eager=eager, **settings)))

    with start(eager=False) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
            replayed = make_cache(engine)
        assert (engine.counts["graph_steps"], engine.counts["eager_steps"], compiled) == (6, 1, [])
    with start(eager=True) as engine:
        assert replayed.any()
        assert torch.equal(make_cache(engine), replayed)
