"""The host cache's size, and its use in one process."""

import pytest

from ekiden import SamplingParams, StartupError
from ekiden.cli.worker_layout import describe, lay_out
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from tests.checkpoints import random_prompt
from tests.plans import memory_for


@pytest.mark.parametrize(("name", "tp"), [("qwen3", 1), ("qwen3", 2), ("nemotron-h", 1)])
def test_decode_workers_divide_the_size_and_never_exceed_it(checkpoint, name, tp):
    settings = EngineSettings("cpu", host_cache="1 gib", tp=tp)
    placed = lay_out(Checkpoint(str(checkpoint(name))), settings, ["prefill", "decode", "decode"])
    prefill, *decodes = (describe(plan)["host_cache_bytes"] for _, plan, _ in placed)
    assert prefill == 0
    assert all(2**29 - 2**17 < size <= 2**29 for size in decodes)


@pytest.mark.parametrize("typed", [None, 0, "0", "0.0", "0GiB", ""])
def test_a_size_of_nothing_means_none(typed):
    assert EngineSettings(host_cache=typed).host_cache_bytes == 0


@pytest.mark.parametrize(
    "changes",
    [{"host_cache": size} for size in ("64", "0.5", "-1GiB", "4TiB")] + [{"host_cache": "1GiB", "prefix_cache": False}],
    ids=str,
)
def test_a_size_that_cannot_be_had_names_the_flag(make_llm, changes):
    with pytest.raises(StartupError, match="--host-cache"):
        make_llm(**changes)


@pytest.mark.parametrize("tp", [1, 2])
def test_evicted_prompts_come_back_with_their_bits(make_llm, model, device, tp):
    if tp > 1 and device == "cuda":
        pytest.skip("it needs two GPUs")
    prompts = [random_prompt(300, seed) for seed in range(6)]
    params, limits = SamplingParams(seed=0, max_tokens=5, logprobs=1, n=2), {"device": device, "tp": tp}
    llm = make_llm(memory=memory_for(model, 12, **limits), host_cache="64MiB", **limits)
    expected, before = llm.generate(prompts, params, progress=False), llm._engine.counts["prompt_tokens_computed"]
    assert llm.generate(prompts, params, progress=False) == expected
    assert llm._engine.counts["blocks_restored"] >= 16
    assert llm._engine.counts["prompt_tokens_computed"] - before <= 6 * 2 * (300 - 256)
