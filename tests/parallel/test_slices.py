"""With one --tp-slices, every TP size gives the same bits. The ranks here are threads, joined by gloo."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product

import pytest
import torch

from ekiden.cache.layout import CacheLayout, CacheSpec, Segment
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.sampling import Sampling
from ekiden.engine.kernel_checks import check_gemms
from ekiden.engine.runner import Runner
from ekiden.models.quantize import quantize_checkpoint
from ekiden.models.registry import build_model
from ekiden.models.weights import Weights, open_weights
from ekiden.parallel.ranks import Ranks
from ekiden.scheduler.scheduler import Scheduler
from ekiden.scheduler.sequence import Sequence
from tests.checkpoints import assert_greedy_agrees, load_reference, random_prompt, write_checkpoint
from tests.plans import plan_for

PROMPT = random_prompt(70, seed=0)
_EIGHT = {"num_attention_heads": 8, "intermediate_size": 256}
_EIGHT_LATENT = _EIGHT | {"num_key_value_heads": 8}
_KDA = {"kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 8, "head_dim": 16, "short_conv_kernel_size": 4}
# What lets a small model be cut into eight.
WIDENED = {
    "llama": _EIGHT | {"num_key_value_heads": 2},
    "qwen3-moe": _EIGHT | {"num_experts": 16},
    "glm": _EIGHT_LATENT | {"n_routed_experts": 8},
    "nemotron-h": _EIGHT | {"n_groups": 8},
    "qwen3.5-moe": _EIGHT | {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "num_experts": 8},
    "gpt-oss": _EIGHT | {"num_local_experts": 8},
    "minimax-m2": _EIGHT,
    "gemma4-moe": _EIGHT,
    "kimi-k3": _EIGHT_LATENT | {"linear_attn_config": _KDA, "num_experts": 8},
}


def answer(folder, tp, device="cpu", **settings):
    """Returns the tokens and logprobs of a group of ranks, and those of the prompt."""
    limits = {"max_model_len": 128, "max_requests": 1, "max_step_tokens": 50, "draft": "none", "eager": True}
    plan, store = plan_for(folder, tp=tp, device=device, **limits | settings), torch.distributed.HashStore()
    plan = replace(plan, budget=replace(plan.budget, side_blocks=[4] * len(plan.budget.side_blocks)))
    plan = replace(plan, budget=replace(plan.budget, memory_bytes=plan.budget.memory_for(256)))
    checkpoint, runners = Checkpoint(str(folder)), []
    with ThreadPoolExecutor(tp) as threads:
        joined = list(threads.map(lambda rank: Ranks.connect(rank, tp, store, "127.0.0.1", nccl=False), range(tp)))
        for one in joined:
            ranks = replace(plan.ranks, rank=one.rank, backend=one.backend)
            planned = build_model(checkpoint, Weights(plan.dtype, ranks)).weights
            model = build_model(checkpoint, open_weights(planned, checkpoint, plan.device), plan.fp8_cache)
            assert not check_gemms(model, plan.shapes)
            runners.append(Runner(plan, model, None))
        scheduler = Scheduler(plan.scheduler_limits)
        scheduler.add(sequence := Sequence(list(PROMPT), len(PROMPT), Sampling(3, logprobs=0, prompt_logprobs=0)))
        while step := scheduler.schedule():
            first, *_ = threads.map(lambda runner, step: runner.launch(step).wait(), runners, [step] * tp)
            scheduler.commit(first)
    return sequence.tokens[len(PROMPT) :], [one.logprob for one in sequence.logprobs], sequence.prompt_logprobs


@pytest.fixture(scope="module")
def widened(tmp_path_factory):
    def write(name, **fields):
        write_checkpoint(name, folder := tmp_path_factory.mktemp("widened"), **WIDENED[name] | fields)
        return folder

    return write


@pytest.mark.parametrize(
    ("name", "expert_parallel"),
    [*product(WIDENED, [False]), *product(["qwen3-moe", "gpt-oss", "kimi-k3", "glm"], [True])],
)
def test_groups_of_1_2_4_and_8_ranks_agree_with_each_other_and_with_the_reference(widened, name, expert_parallel):
    folder = widened(name)
    first, *others = (answer(folder, tp, tp_slices=8, enable_expert_parallel=expert_parallel) for tp in (1, 2, 4, 8))
    assert others == [first] * 3
    assert_greedy_agrees(load_reference(folder), PROMPT, *first[:2])


def test_in_bfloat16_slices_change_the_bits_and_sizes_that_are_no_powers_of_two_do_not(widened):
    folder = widened("llama", num_attention_heads=6, num_key_value_heads=6, hidden_size=96, intermediate_size=240)
    first, *others = (answer(folder, tp, tp_slices=6, dtype="bfloat16") for tp in (1, 2, 3, 6))
    assert others == [first] * 3
    assert answer(folder, 1, dtype="bfloat16") != first


@pytest.mark.parametrize(("form", "expert_parallel"), [("fp8", False), ("fp8", True), ("nvfp4", False)])
def test_a_slice_scales_its_own_activations(widened, tmp_path, form, expert_parallel):
    folder = widened("qwen3-moe", moe_intermediate_size=256, num_experts=4, head_dim=32)
    quantize_checkpoint(Checkpoint(str(folder)), out := tmp_path / form, form)
    first, *others = (answer(out, tp, tp_slices=4, enable_expert_parallel=expert_parallel) for tp in (1, 2, 4))
    assert others == [first] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "form", "expert_parallel"),
    [
        ("qwen3-8b-layers", None, False), ("qwen3-8b-layers", "fp8", False), ("qwen3-30b-layers", "nvfp4", False),
        ("qwen3-30b-layers", "fp8", True), ("deepseek-v3-layers", None, False), ("nemotron-h-layers", None, False),
        ("qwen3.5-layers", None, True), ("gemma4-layers", None, False), ("kimi-linear-layers", None, False),
    ],
)  # fmt: skip
def test_1_2_and_4_ranks_that_share_a_gpu_agree_at_real_widths(checkpoint, tmp_path, name, form, expert_parallel):
    if form:
        quantize_checkpoint(Checkpoint(str(checkpoint(name))), tmp_path / form, form, "cuda")
    folder, settings = tmp_path / form if form else checkpoint(name), {"dtype": "bfloat16", "memory": "16GiB"}
    first, *others = (
        answer(folder, tp, "cuda", tp_slices=4, enable_expert_parallel=expert_parallel, **settings) for tp in (1, 2, 4)
    )
    assert others == [first] * 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tp": 2, "tp_slices": 3}, "multiple of the TP size 2"),
        ({"tp_slices": 0}, "--tp-slices is 0"),
        ({"tp_slices": 8}, "--tp-slices is 8, which does not divide the model's count of heads of 4"),
        (
            {"tp": 4, "enable_expert_parallel": True},
            "--tp is 4, which does not divide the model's count of experts of 6",
        ),
    ],
)
def test_slices_that_cannot_be_cut_are_refused(checkpoint, settings, cause):
    with pytest.raises(StartupError, match=cause):
        plan_for(checkpoint("gpt-oss"), device="cpu", **settings)


@pytest.mark.parametrize(("ranks", "peer_ranks"), [*product([1, 2, 4, 8], repeat=2)])
def test_a_rank_finds_each_byte_of_its_block_at_a_peer_of_any_size_in_few_spans(ranks, peer_ranks):
    specs = (CacheSpec(str(count), 3, (Segment("keys", 8),), 2, all_heads=count) for count in (1, 2, 16))
    whole = CacheLayout(tuple(specs), page_tokens=1)

    def block(rank, size):
        return [
            (spec.name, head, byte) for spec in whole.specs for head in spec.heads_of(rank, size) for byte in range(48)
        ]

    for rank in range(ranks):
        spans = whole.for_ranks(ranks).spans(0, rank, ranks, peer_ranks)
        read = [one for span in spans for one in block(span.peer_rank, peer_ranks)[span.peer_offset :][: span.size]]
        assert read == block(rank, ranks)
        assert len(spans) <= (1 if ranks == peer_ranks else 3 * max(1, peer_ranks // ranks))
