"""A seeded request gives identical tokens and logprobs, whatever else happens. Everything is compared with ==."""

import random

import pytest

from ekiden import LLM, SamplingParams
from tests.checkpoints import random_prompt
from tests.plans import memory_for

_COMMON = {"max_tokens": 80, "logprobs": 5, "ignore_eos": True}
REQUESTS = [
    (random_prompt(1, seed=0), SamplingParams(seed=1, **_COMMON)),
    (random_prompt(60, seed=0), SamplingParams(temperature=0, **_COMMON)),
    (random_prompt(129, seed=0), SamplingParams(seed=-1, temperature=0.6, top_p=0.95, **_COMMON)),
    (random_prompt(470, seed=0), SamplingParams(seed=2**63 - 1, top_k=40, min_p=0.01, n=3, **_COMMON)),
    (random_prompt(1100, seed=0), SamplingParams(seed=5, repetition_penalty=1.3, frequency_penalty=0.5, **_COMMON)),
]


def generate(llm, requests):
    return [result.outputs for result in llm.generate(*zip(*requests, strict=True), progress=False)]


@pytest.fixture(scope="module")
def alone(model, settings):
    """Each request by itself, in one chunk, with no graphs, no cache and no drafts."""
    with LLM(model, **settings, draft="none", eager=True, prefix_cache=False, max_step_tokens=1200) as llm:
        return [generate(llm, [request])[0] for request in REQUESTS]


def test_anywhere_in_a_batch_of_any_size(make_llm, alone, device):
    llm, rng = make_llm(prefix_cache=False), random.Random(0)
    for crowd in (0, 3, 17, 40) if device == "cpu" else (0, 3, 17, 40, 100, 300):
        batch = [
            (random_prompt(rng.randint(1, 300), seed=index), SamplingParams(max_tokens=rng.randint(1, 90), top_p=0.9))
            for index in range(crowd)
        ] + REQUESTS
        rng.shuffle(batch)
        outputs = generate(llm, batch)
        assert [outputs[batch.index(request)] for request in REQUESTS] == alone
    counts = llm._engine.counts
    assert counts["matmul_fallbacks"] == 0
    assert device == "cpu" or counts["graph_steps"] > 5 * counts["eager_steps"]


@pytest.mark.parametrize("max_step_tokens", [7, 64, 201])
def test_in_any_chunks(make_llm, alone, max_step_tokens):
    assert generate(make_llm(max_step_tokens=max_step_tokens), REQUESTS) == alone


def test_from_cache_that_prefill_or_decoding_made(make_llm, alone):
    llm, cold = make_llm(), make_llm(prefix_cache=False)
    assert generate(llm, REQUESTS) == alone
    assert generate(llm, REQUESTS) == alone

    time_slice = [(REQUESTS[2][0] + alone[2][0].token_ids + [1, 2, 3], REQUESTS[2][1])]
    zeroed = llm._engine.counts["blocks_zeroed"]
    assert generate(llm, time_slice) == generate(cold, time_slice)
    assert llm._engine.counts["blocks_zeroed"] - zeroed == 2, "of five blocks, the first turn made three"


@pytest.mark.gpu
def test_beside_streams_that_share_the_read_of_a_prefix(make_llm, device):
    prefix, params = random_prompt(1100, seed=1), SamplingParams(seed=1, **_COMMON)
    starts = [prefix, prefix[:1000], prefix[:600], prefix[::-1]] * 3
    requests = [(start + random_prompt(1 + index, seed=index), params) for index, start in enumerate(starts)]
    llm = make_llm()
    assert generate(llm, requests) == generate(make_llm(prefix_cache=False), requests)
    assert llm._engine.counts["prefix_hit_tokens"] > 0


def test_preempted_and_resumed(make_llm, model, settings, alone):
    llm = make_llm(memory=memory_for(model, 19, draft_tokens=2, **settings), draft_tokens=2)
    crowd = [(random_prompt(60, seed=index), SamplingParams(max_tokens=200, ignore_eos=True)) for index in range(4)]
    assert generate(llm, crowd + REQUESTS * 2)[4:] == alone * 2
    assert llm._engine.counts["preemptions"] > 0


def test_choices_differ_and_do_not_depend_on_how_many_there_are(make_llm, alone):
    prompt, params = REQUESTS[3]
    assert len({tuple(output.token_ids) for output in alone[3]}) == 3
    only = SamplingParams(seed=params.seed, top_k=40, min_p=0.01, **_COMMON)
    assert generate(make_llm(), [(prompt, only)]) == [alone[3][:1]]


def test_recurrent_state_through_chunks_snapshots_few_slots_and_preemption(make_llm, checkpoint, settings):
    hybrid, requests = checkpoint("nemotron-h"), REQUESTS[:4]
    cold = make_llm(hybrid, draft="none", eager=True, prefix_cache=False, max_step_tokens=1200)
    expected = [generate(cold, [request])[0] for request in requests]
    limits = {"max_step_tokens": 37, "max_model_len": 640, "max_requests": 3, "draft_tokens": 2}
    llm = make_llm(hybrid, memory=memory_for(hybrid, 40, **settings | limits), **limits)
    pool = llm._engine.scheduler.kv_cache.groups[0].pool
    pool.allocate(pool.available - 10)
    assert generate(llm, requests * 2) == expected * 2
    assert min(llm._engine.counts[name] for name in ("preemptions", "prefix_hit_tokens")) > 0


def test_recurrent_state_in_a_crowd_whose_streams_give_up_their_snapshots(make_llm, checkpoint, settings):
    hybrid, params = checkpoint("nemotron-h"), SamplingParams(seed=1, **_COMMON | {"max_tokens": 150})
    requests = [(random_prompt(40 + 9 * index, seed=index), params) for index in range(6)]
    llm = make_llm(hybrid, max_model_len=640, max_requests=6, draft_tokens=2)
    slots = llm._engine.scheduler.kv_cache.groups[-1]
    slots.pool.allocate(slots.pool.available - 7)
    slots._crowd, cold = 3, make_llm(hybrid, draft="none", eager=True, prefix_cache=False)
    running, allocate = [], slots.allocate
    slots.allocate = lambda *arguments: (allocate(*arguments), running.append(len(slots.tables)))
    outputs = generate(llm, requests)
    assert outputs == generate(cold, requests)
    assert max(running) > 7 // 2
    turns = [([*prompt, *first.token_ids, 5], params) for (prompt, _), (first,) in zip(requests, outputs, strict=True)]
    assert generate(llm, turns) == generate(cold, turns)
