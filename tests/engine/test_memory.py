import gc
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
import torch
import triton
from safetensors.torch import load_file

from ekiden import LLM, SamplingParams, StartupError
from ekiden.cache.storage import CacheStorage
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import NonFiniteError
from ekiden.engine.plan import RUNTIME_BYTES
from ekiden.engine.shapes import StepShapes
from ekiden.models.quantize import quantize_checkpoint
from tests.checkpoints import random_prompt
from tests.plans import memory_for

PROMPTS = [random_prompt(length, seed=0) for length in (5, 63, 100, 600)]
PARAMS = SamplingParams(max_tokens=70, seed=0, logprobs=1, ignore_eos=True, n=2)


def answers_over_a_pool_of_nan(llm):
    llm._engine.runner.storage.pools[0][1:] = 0xFF
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return llm.generate(PROMPTS, PARAMS, progress=False)


def count_partly_stale_blocks(llm):
    stale = llm._engine.runner.storage.pools[0][1:].view(torch.int32) == -1
    return int((stale.any(dim=1) & ~stale.all(dim=1)).sum())


def test_stale_nan_in_free_blocks_changes_nothing_and_is_zeroed_before_reuse(make_llm, monkeypatch):
    llm = make_llm(prefix_cache=False)
    expected = llm.generate(PROMPTS, PARAMS, progress=False)
    assert answers_over_a_pool_of_nan(llm) == expected
    assert count_partly_stale_blocks(llm) == 0
    monkeypatch.setattr(CacheStorage, "zero", lambda *_: None)
    with suppress(NonFiniteError):  # On a GPU, a masked NaN reaches the logits.
        answers_over_a_pool_of_nan(llm)
    assert count_partly_stale_blocks(llm) > 0


def test_the_plan_is_the_bytes_that_are_allocated(make_llm, model, settings):
    memory = memory_for(model, 11, **settings) + 1000
    engine = make_llm(memory=memory)._engine
    budget = engine.plan.budget
    assert engine.scheduler.kv_cache.groups[0].pool.counts().total == 11
    assert engine.runner.storage.pools[0].untyped_storage().nbytes() == budget.pool_bytes
    stored = sum(tensor.numel() for tensor in load_file(model / "model.safetensors").values())
    assert stored * engine.plan.dtype.itemsize == budget.weights_bytes
    assert budget.weights_bytes + budget.reserve_bytes + budget.pool_bytes == memory - 1000


def test_a_reserve_that_the_largest_step_overruns_ends_the_start(make_llm, device, monkeypatch):
    monkeypatch.setattr(StepShapes, "working_bytes", lambda *_: -RUNTIME_BYTES[device] - 2**26)
    with pytest.raises(StartupError, match=r"the largest step took .* Lower --max-step-tokens"):
        make_llm()


def test_memory_that_is_not_free_ends_the_start(make_llm):
    with pytest.raises(StartupError, match=r"is free\. Lower --memory"):
        make_llm(memory="4TiB")


def test_shutting_down_returns_the_memory(model, settings, device):
    def used():
        gc.collect()
        return torch.cuda.memory_allocated() if device == "cuda" else psutil.Process().memory_info().rss

    before = used()
    large_pool = {"memory": "1GiB"} if device == "cpu" else {}
    with LLM(model, **settings | large_pool) as llm:
        llm.generate(PROMPTS[0], progress=False)
        pool = llm._engine.plan.budget.pool_bytes
        assert used() - before > 0.9 * pool
    assert used() - before < 0.2 * pool


def test_on_a_cpu_steps_of_ever_new_sizes_take_no_more_memory(tiny):
    program = f"""
import psutil, ekiden
with ekiden.LLM({str(tiny)!r}, device="cpu", memory="700MiB", prefix_cache=False) as llm:
    for lengths in range(150, 130, -1), range(1, 130):
        for length in lengths:
            llm.generate([0] * length, ekiden.SamplingParams(max_tokens=1), progress=False)
        print(psutil.Process().memory_info().rss)
"""  # The libraries' caches are sized once in a process.
    before, after = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert after - before < 16 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("smollm2-shape", None),
        ("qwen3-30b-layers", "nvfp4"),
        ("qwen3-30b-layers", "fp8"),
        ("glm-layers", None),
        ("nemotron-h-layers", None),
        ("gemma4-layers", None),
        ("kimi-linear-layers", None),
    ],
)
def test_no_request_compiles_a_kernel_or_waits_for_the_device(checkpoint, monkeypatch, tmp_path, name, form):
    if form:
        quantize_checkpoint(Checkpoint(str(checkpoint(name))), tmp_path / form, form, "cuda")
    with LLM(tmp_path / form if form else checkpoint(name), memory="8GiB") as llm:
        compiled = []
        monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
        launch = llm._engine.runner.launch

        def launch_without_waiting(step):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch(step)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(llm._engine.runner, "launch", launch_without_waiting)
        for count in 1, 3, 19, 70, 301:
            prompts = [random_prompt(1 + 37 * index % 700) for index in range(count)]
            options = [
                {},
                {"top_p": 0.9, "logprobs": 1, "n": 2},
                {"presence_penalty": 1, "min_tokens": 2, "logprobs": 16},
            ]
            llm.generate(prompts, [SamplingParams(**options[index % 3]) for index in range(count)], progress=False)
        assert compiled == []
