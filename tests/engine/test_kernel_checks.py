"""A form of a kernel that gives other bits is found at start, and replaced, counted and logged.

No device here has such a form, so each test plants one.
"""

import importlib

import pytest
import torch

from ekiden import LLM, SamplingParams, StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.engine.engine import Engine
from ekiden.kernels import norm
from ekiden.kernels.attention import mla, paged, paged_hopper, split_hopper
from ekiden.kernels.gemm import matmul
from ekiden.kernels.sampling import sample
from tests.checkpoints import random_prompt
from tests.plans import plan_for

PARAMS = SamplingParams(seed=0, logprobs=3, max_tokens=8, ignore_eos=True)
GPU = {"device": "cuda", "memory": "3GiB", "max_requests": 32, "max_step_tokens": 256, "prefix_cache": False}


def nudge(out):
    """In place, as a graph may hold its address."""
    return out.mul_(1.01)


def assert_same_bits_in_any_crowd(llm, crowds):
    prompt = random_prompt(9, seed=0)
    alone = llm.generate([prompt], PARAMS, progress=False)[0]
    for count, length in crowds:
        others = [random_prompt(length, seed=index) for index in range(count)]
        assert llm.generate([prompt, *others], PARAMS, progress=False)[0] == alone


@pytest.mark.parametrize("unstable", [range(33, 49), range(100, 129), range(161, 514)], ids=str)
def test_on_a_cpu_no_count_of_rows_goes_unchecked(tiny, monkeypatch, caplog, unstable):
    one_dnn = matmul._one_dnn
    monkeypatch.setattr(matmul, "_one_dnn", lambda x, w: one_dnn(x, w) * (1.01 if len(x) in unstable else 1))
    with LLM(tiny, device="cpu", memory="700MiB", prefix_cache=False) as llm:
        assert_same_bits_in_any_crowd(llm, [(1, 30), (1, 110), (1, 300)])
        in_use = unstable.start <= 128
        assert llm._engine.counts["matmul_fallbacks"] == 5 * in_use
    assert ("using a slower form" in caplog.text) is in_use


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "module", "forms"),
    [("qwen3", paged, range(5, 999)), ("qwen3", paged, range(1, 5)), ("glm", mla, range(1, 999))],
    ids=["from five streams", "up to four streams", "latent"],
)
def test_attention_whose_split_form_differs_runs_by_tiles(checkpoint, monkeypatch, caplog, name, module, forms):
    fold_parts = paged.fold_parts

    def differing(plan, lasts, out, *others):
        fold_parts(plan, lasts, out, *others)
        if len(plan.first_parts) in forms:
            nudge(out[: len(plan.first_parts)])

    with LLM(checkpoint(name), **GPU) as llm:
        expected = llm.generate([random_prompt(600, seed=1)], PARAMS, progress=False), llm._engine.numerics
    monkeypatch.setattr(module, "fold_parts", differing)
    with LLM(checkpoint(name), **GPU) as llm:
        assert_same_bits_in_any_crowd(llm, [(2, 3), (20, 3), (1, 200)])
        assert (llm.generate([random_prompt(600, seed=1)], PARAMS, progress=False), llm._engine.numerics) == expected
        counts = llm._engine.counts
        assert (counts["matmul_fallbacks"], counts["graph_steps"] > counts["eager_steps"]) == (1, True)
    assert "attention is not batch-invariant" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("split", [False, True])
def test_hoppers_attention_is_left_out_if_it_differs(tiny, monkeypatch, caplog, split):
    prompts = [random_prompt(600, seed=1)]
    module, name = (split_hopper, "attend_parts") if split else (paged_hopper, "attend_tiles")
    kernel = getattr(module, name)

    def differing(*arguments):
        kernel(*arguments)
        arguments[3].partials.add_(0.1) if split else nudge(arguments[5])

    with LLM(tiny, **GPU) as llm:
        expected = llm.generate(prompts, PARAMS, progress=False)
    monkeypatch.setattr(module, name, differing)
    with LLM(tiny, **GPU) as llm:
        assert (llm.generate(prompts, PARAMS, progress=False), llm._engine.counts["matmul_fallbacks"]) == (expected, 1)
    assert "Hopper's attention is not batch-invariant" in caplog.text


def plant_in_first_form(monkeypatch, kernel):
    """Makes a kernel's first form differ, whether it is asked for or chosen by the count of rows."""
    if kernel == "GEMM":
        original = matmul.gemm

        def differing(x, weight, gating=False, height=None, **options):
            out = original(x, weight, gating, height=height, **options)
            return nudge(out) if height == 0 or (height is None and len(x) <= 16) else out

        monkeypatch.setattr(matmul, "gemm", differing)
    elif kernel == "grouped GEMM":
        experts = importlib.import_module("ekiden.models.experts")
        original = experts.gemm

        def differing(x, weight, gating, routes, height=None, **options):
            out = original(x, weight, gating, routes, height, **options)
            return nudge(out) if routes.assignments is None else out

        monkeypatch.setattr(experts, "gemm", differing)
    elif kernel == "Mamba scan":
        mamba = importlib.import_module("ekiden.models.mamba")
        original = mamba.scan
        monkeypatch.setattr(mamba, "scan", lambda *inputs: original(*inputs).mul_(1.01 if inputs[-1] > 1 else 1))
    else:
        tail = importlib.import_module("ekiden.models.latent_tail")
        original = tail.add_projection

        def differing(out, latent, weight, gain, eps, form=None):
            original(out, latent, weight, gain, eps, form)
            if form == 0 or (form is None and len(out) <= 64):
                nudge(out)

        monkeypatch.setattr(tail, "add_projection", differing)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["GEMM", "grouped GEMM", "latent MoE's tail", "Mamba scan"])
def test_a_kernel_whose_forms_differ_is_pinned_to_one(checkpoint, monkeypatch, caplog, kernel):
    plant_in_first_form(monkeypatch, kernel)
    with LLM(checkpoint("nemotron-h"), **GPU) as llm:
        assert_same_bits_in_any_crowd(llm, [(2, 3), (20, 3), (1, 200)])
        assert llm._engine.counts["matmul_fallbacks"] > 0
    assert kernel in caplog.text


@pytest.mark.gpu
def test_a_kernel_with_no_invariant_form_is_refused(tiny, monkeypatch):
    original = matmul.gemm

    def by_place(*arguments, **options):
        nudge((out := original(*arguments, **options))[:1])
        return out

    monkeypatch.setattr(matmul, "gemm", by_place)
    with pytest.raises(StartupError, match="no form of the GEMM with"):
        LLM(tiny, **GPU)


def numerics_of(model, device, samples=True, **settings):
    plan = plan_for(model, samples, device=device, memory="700MiB" if device == "cpu" else "3GiB", **settings)
    engine = Engine(Checkpoint(str(model)), plan)
    engine.close()
    return engine.numerics


@pytest.mark.parametrize("name", ["qwen3", "glm", "nemotron-h"])
def test_the_numerics_depend_on_neither_the_role_nor_the_limits(checkpoint, device, name):
    model = checkpoint(name)
    small = numerics_of(model, device, max_step_tokens=3, max_requests=2, max_model_len=16, eager=True)
    assert numerics_of(model, device, samples=False, max_step_tokens=100) == small
    assert numerics_of(model, device, max_step_tokens=100, dtype="bfloat16" if device == "cpu" else "float32") != small


@pytest.mark.parametrize("change", ["norm", "noise"])
def test_the_numerics_follow_a_kernels_bits_with_no_version_to_raise(tiny, monkeypatch, change):
    before, norm_torch = numerics_of(tiny, "cpu", max_step_tokens=10), norm.norm_torch
    if change == "norm":
        monkeypatch.setattr(norm, "norm_torch", lambda *inputs: norm_torch(*inputs).nextafter(torch.zeros(1)))
    else:
        monkeypatch.setattr(sample, "_STEP", sample._STEP + 2)
    assert numerics_of(tiny, "cpu", max_step_tokens=10) != before
