"""Steps replay CUDA graphs: of streams, of prompts with or without images, and of both."""

from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st

from ekiden import LLM, SamplingParams
from ekiden.cache.storage import CacheStorage
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.grammars import Grammars
from ekiden.core.sampling import Sampling
from ekiden.engine import graphs
from ekiden.engine.engine import Engine, load_drafter
from ekiden.engine.inputs import Inputs
from ekiden.engine.request_state import RequestState
from ekiden.engine.runner import Runner
from ekiden.engine.shapes import GRAPH_PROMPTS, StepShapes
from ekiden.kernels.attention.metadata import PART_FIELDS, SEGMENT_TOKENS, Chunks
from ekiden.kernels.attention.rope import rotate_and_cache_triton
from ekiden.models import attention
from ekiden.models.quantize import quantize_checkpoint
from ekiden.models.registry import build_model
from ekiden.models.weights import Weights, open_weights
from ekiden.scheduler.scheduler import Scheduler
from ekiden.scheduler.sequence import Sequence
from ekiden.scheduler.step import BlockChanges, Step
from tests.checkpoints import SMALL_MODELS, random_prompt
from tests.drafts import drafts_made
from tests.plans import plan_for


@pytest.fixture(scope="module")
def inputs_of(checkpoint):
    """Gives a model's inputs as they are laid out for a GPU."""

    @cache
    def make(name, samples):
        model, device = build_model(Checkpoint(str(checkpoint(name))), Weights(torch.float32)), torch.device("cpu")
        shapes = StepShapes(True, max_length=4000, max_requests=64, max_step_tokens=2600, samples=samples, eager=False)
        views = model.view_cache(CacheStorage(model.layout, [1] * len(model.layout.groups), device))
        embeddings = None if samples or not model.images else torch.zeros(64, model.images.levels * model.hidden_size)
        state, first_blocks = RequestState(model, shapes, device), [(row, 0, [row]) for row in range(64)]
        state.update(Step(blocks=[BlockChanges(first_blocks, [], [], [])] * len(model.layout.groups)))
        return Inputs(model, shapes, state, views, embeddings)

    return make


def covered_by(metadata, window):
    """Each token that attention computes, with its row and position."""
    by_tiles = [
        (first + offset, row, position + offset)
        for first, row, position, count in metadata.tiles.tolist()
        for offset in range(count)
    ]
    listed = metadata.parts[PART_FIELDS : PART_FIELDS * (1 + metadata.parts[0])].view(-1, PART_FIELDS).tolist()
    first_parts = metadata.first_parts.tolist()
    parts = [
        (first + offset, row, position + offset, slot - first_parts[first])
        for first, row, position, slot, count in listed
        for offset in range(count)
    ]
    split = {tuple(part[:3]) for part in parts}
    for token, _, position in split:
        first_key = max(0, position + 1 - window) if window else 0
        slots = sorted(part[3] for part in parts if part[0] == token)
        assert slots == list(range(position // SEGMENT_TOKENS + 1 - first_key // SEGMENT_TOKENS))
    assert (metadata.first_parts >= 0).sum() == len(split)
    return sorted([*by_tiles, *split])


@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize("name", ["nemotron-h", "gemma4-moe"])
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=35)
    | st.lists(st.sampled_from([1, 1, 1, 9, 800]), min_size=1, max_size=40).filter(lambda counts: sum(counts) <= 2600)
)
def test_a_step_fits_its_graph_and_attention_covers_each_token_once(inputs_of, name, samples, counts):
    inputs, rows = inputs_of(name, samples), np.arange(len(counts), dtype=np.int32)
    sampling = np.flatnonzero(rows % 2 * samples)
    loaded = inputs.load(Chunks(rows, 51 * rows, np.array(counts, np.int32)), rows % 2 * samples)
    batch = inputs.batch(loaded.shape)
    tokens = sorted(
        (first + offset, row, 51 * row + offset)
        for row, (first, count) in enumerate(zip(loaded.first_tokens, counts, strict=True))
        for offset in range(count)
    )
    assert list(zip(range(sum(counts)), batch.rows.tolist(), batch.positions.tolist(), strict=False)) == tokens
    assert set(batch.rows[len(tokens) :].tolist()) <= {64}, "the rest is padding"
    for (window, _), (_, metadata) in batch.groups.items():
        assert covered_by(metadata, window) == tokens
    if name == "nemotron-h":
        assert sorted(count for count in batch.ssm_metadata[:, 1].tolist() if count) == sorted(counts)
    draws, last_tokens = inputs.draws(len(sampling)), inputs.sample_tokens(len(sampling))
    assert batch.rows[last_tokens].tolist() == draws.rows.tolist() == sampling.tolist()
    assert (batch.positions[last_tokens] + 1).tolist() == [51 * row + counts[row] for row in sampling]
    assert loaded.replayable or sum(count > 1 or not samples for count in counts) > GRAPH_PROMPTS
    assert not loaded.replayable or any(loaded.shape in shapes for shapes in inputs.graph_shapes)


@pytest.mark.parametrize(("name", "replayed"), [("ministral", 0), ("nemotron-h", 3)])
@pytest.mark.parametrize("streams", [1, 64, 129, 256])
def test_streams_with_drafts_run_split_attention_in_a_graph(checkpoint, name, replayed, streams):
    model, device = build_model(Checkpoint(str(checkpoint(name))), Weights(torch.float32)), torch.device("cpu")
    shapes = StepShapes(True, 4000, 256, 2048, samples=True, eager=False, max_drafts=3, always_drafts=True)
    inputs, rows = Inputs(model, shapes, RequestState(model, shapes, device), {}), np.arange(streams, dtype=np.int32)
    loaded = inputs.load(Chunks(rows, 900 + rows, np.full_like(rows, 4 + replayed)), np.full_like(rows, 4))
    assert loaded.replayable
    assert shapes.sample_rows(loaded.shape) >= 4 * streams
    assert not any(metadata.tiles.any() for _, metadata in inputs.batch(loaded.shape).groups.values())


def test_streams_with_a_shared_prefix_are_brought_together_to_read_it_once(checkpoint):
    model, device = build_model(Checkpoint(str(checkpoint("qwen3"))), Weights(torch.float32)), torch.device("cpu")
    shapes = StepShapes(True, max_length=4000, max_requests=8, max_step_tokens=256, samples=True, eager=False)
    state, rows = RequestState(model, shapes, device), np.arange(4, dtype=np.int32)
    tables = [(row, 0, [*range(1 + 16 * (row % 2), 17 + 16 * (row % 2)), 40 + row]) for row in range(4)]
    state.update(Step(blocks=[BlockChanges(tables, [], [], [])]))
    inputs = Inputs(model, shapes, state, {})
    batch = inputs.batch(inputs.load(Chunks(rows, 1030 + rows, np.ones_like(rows)), np.ones_like(rows)).shape)
    ((_, metadata),) = batch.groups.values()
    assert batch.rows[:4].tolist() == [0, 2, 1, 3]
    assert metadata.parts[0] == 2 * 2 + 4, "two segments of each prefix, and each stream's own"


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3"])
def test_lists_that_are_moved_back_and_on_across_a_segments_border_give_the_same_attention(checkpoint, name):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = build_model(Checkpoint(str(checkpoint(name))), Weights(torch.float32))
    shapes = StepShapes(True, 640, max_requests=4, max_step_tokens=128, samples=True, eager=True, max_drafts=3)
    state, storage = RequestState(model, shapes, device), CacheStorage(model.layout, [13], device)
    state.update(Step(blocks=[BlockChanges([(row, 0, [*range(1 + row, 10 + row)]) for row in range(4)], [], [], [])]))
    storage.memory.view(torch.float32).normal_()
    inputs, (kind,) = Inputs(model, shapes, state, cache := model.view_cache(storage)), model.first_attention
    queries = torch.randn(128, kind.heads.queries, kind.heads.width, device=device)
    starts, rejected, counts = np.array([[509, 511, 3, 1], [3, 2, 1, 3], [4, 2, 1, 70]], np.int32)
    state.rejected[:4] = torch.from_numpy(rejected)

    def attend(starts, follows_drafts, most_advances=0, advances=0):
        chunks = Chunks(np.arange(4, dtype=np.int32), starts, counts)
        loaded = inputs.load(chunks, counts % 5, (), follows_drafts, most_advances)
        for _ in range(advances):
            inputs.advance()
        batch = inputs.batch(loaded.shape)
        out = model.attend(kind, queries[: len(batch.rows)].clone(), batch, cache)[: counts.sum()]
        return out, batch.positions.clone(), inputs.draws(7).positions.clone()

    tolerance = 1e-6 * (device.type == "cpu")  # The interpreter's sums depend on a row's place.
    expected = attend(starts, False)
    torch.testing.assert_close(attend(starts + rejected, True), expected, atol=tolerance, rtol=0)
    torch.testing.assert_close(attend(starts + rejected - 1, True, 3, 1), expected, atol=tolerance, rtol=0)


def test_a_step_with_image_tokens_has_the_graph_of_one_without(inputs_of):
    inputs, chunks = inputs_of("qwen3-vl", False), Chunks(*np.array([[0, 1], [0, 0], [5, 100]], np.int32))
    text = inputs.load(chunks, np.zeros(2, np.int32))
    assert (inputs.batch(text.shape).images.rows == -1).all()
    loaded = inputs.load(chunks, np.zeros(2, np.int32), [(1, 2, 40), (1, 3, 41)])
    assert (loaded.shape, loaded.replayable) == (text.shape, True)
    assert inputs.batch(loaded.shape).images.rows[6:10].tolist() == [-1, 40, 41, -1]


class RerunGraph:
    """Stands in for a CUDA graph on a CPU: it runs its pass again, with the shape that it was made for."""

    def __init__(self, run):
        self.run, self.output = run, torch.zeros(2, 0, dtype=torch.int32)

    def replay(self):
        if (output := self.run(lambda: None)) is not None:
            self.output.set_(output)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it is the stand-in for the tests of real graphs")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "name", ["ministral", "nemotron-h", "mtp-deepseek-v3", pytest.param("gemma4-assistant", marks=pytest.mark.large)]
)
def test_padded_steps_in_tritons_interpreter_give_the_tokens_of_the_cpu_path(checkpoint, draft_case, monkeypatch, name):
    path, draft = 2 * [checkpoint(name)] if name in SMALL_MODELS else draft_case(name)
    limits = {"max_requests": 3, "max_step_tokens": 80, "max_model_len": 128, "draft_tokens": 2}
    plan = plan_for(
        path,
        device="cpu",
        memory="700MiB",
        draft=draft if name in ("ministral", "gemma4-assistant") else "auto",
        **limits,
    )
    folder = Checkpoint(str(path))
    model = build_model(folder, open_weights(build_model(folder, Weights(plan.dtype)).weights, folder, plan.device))
    drafter = load_drafter(folder, plan, model)
    monkeypatch.setattr(graphs, "capture", lambda runs, _: [([one], one.output) for one in map(RerunGraph, runs)])

    def generate(on_gpu):
        runner = Runner(replace(plan, shapes=replace(plan.shapes, on_gpu=on_gpu)), model, Grammars(folder, 1), drafter)
        runner.prepare()
        scheduler, sampling = Scheduler(plan.scheduler_limits), Sampling(4, temperature=1, top_k=5)
        sequences = [
            Sequence(random_prompt(length, seed), length, sampling._replace(seed=seed))
            for seed, length in enumerate([3, 66, 2])
        ]
        arriving = list(sequences)
        with drafts_made() as drafts:
            while (arriving and scheduler.add(arriving.pop(0))) or (step := scheduler.schedule()):
                scheduler.commit(runner.launch(step).wait())
        assert len(drafts) > 2
        return [one.tokens for one in sequences], drafts, runner.counts["graph_steps"], runner.counts["eager_steps"]

    with torch.no_grad():
        *expected, _, steps = generate(on_gpu=False)
        monkeypatch.setattr(attention, "rotate_and_cache", rotate_and_cache_triton)
        assert generate(on_gpu=True) == (*expected, steps, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["qwen3-moe", "gemma4-sharing", "glm", "nemotron-h", "kimi-k3"])
def test_steps_of_prompts_and_streams_replay_graphs_with_the_bits_of_eager_steps(checkpoint, name):
    prompts = [random_prompt(length, seed) for seed, length in enumerate([3, 900, 70, 1, 1500, 64, 200] * 3)]
    options = [{}, {"top_k": 20, "top_p": 0.9}, {"top_p": 0.8}]
    params = [SamplingParams(seed=index, max_tokens=40, ignore_eos=True, **options[index % 3]) for index in range(21)]

    def generate(eager):
        with LLM(checkpoint(name), dtype="bfloat16", memory="3GiB", max_step_tokens=500, eager=eager) as llm:
            return llm.generate(prompts, params, progress=False), llm._engine.counts["eager_steps"]

    assert generate(eager=False) == (generate(eager=True)[0], 0)


def make_cache(engine):
    for lengths in [1], [5, 70], [300, 1100, 64, 3], [17] * GRAPH_PROMPTS, [2] * (GRAPH_PROMPTS + 1):
        for seed, length in enumerate(lengths):
            engine.scheduler.add(Sequence(random_prompt(length, seed), length))
        while engine.fill() or engine.in_flight:
            engine.collect()
    return torch.cat([pool[1:200].flatten() for pool in engine.runner.storage.pools])  # Not the spares.


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form"),
    [("qwen3-moe", None), ("qwen3-moe", "nvfp4"), ("glm", None), ("nemotron-h", None), ("ministral", None)],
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
