"""--kv-cache-dtype fp8, against transformers with a cache that rounds alike."""

import statistics

import pytest
import torch
from transformers import DynamicCache

from ekiden import LLM, SamplingParams, StartupError
from ekiden.cli.worker_layout import describe
from tests.checkpoints import load_reference, random_prompt
from tests.in_one_loop import running
from tests.plans import memory_for, plan_for
from tests.quantized import RoundingCache
from tests.servers import bits, bits_in_process


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # The oldest transformers has no other name.
@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("qwen3", "cpu"),
        ("ministral", "cpu"),
        ("deepseek-v3", "cpu"),
        pytest.param("qwen3", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_prompt_attends_to_rounded_keys_and_values(checkpoint, name, where):
    settings = {"device": where, "dtype": "float32", "kv_cache_dtype": "fp8", "max_step_tokens": 32}
    prompts, reference = (
        [random_prompt(length, seed=0) for length in (*range(2, 12), 70)],
        load_reference(checkpoint(name)),
    )
    with LLM(checkpoint(name), memory=memory_for(checkpoint(name), 16, **settings), **settings) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=1, seed=0, logprobs=0), progress=False)
        assert not llm._engine.counts["matmul_fallbacks"]

    @torch.no_grad()
    def error(cache, result):
        logits = reference(
            torch.tensor([result.prompt_token_ids]), past_key_values=cache(config=reference.config)
        ).logits
        (output,) = result.outputs
        return abs(logits[0, -1].log_softmax(0)[output.token_ids[0]] - output.logprobs[0].logprob)

    # Now and then, a rounding falls the other way.
    rounded, exact = (
        statistics.median(error(cache, one) for one in results) for cache in (RoundingCache, DynamicCache)
    )
    assert rounded < 1e-3 < exact / 10


def test_bits_depend_on_neither_the_batch_nor_the_host_cache(make_llm, model, device):
    prompts, params = [random_prompt(300, seed) for seed in range(6)], SamplingParams(seed=0, max_tokens=5, logprobs=1)
    settings = {"device": device, "kv_cache_dtype": "fp8"}
    llm = make_llm(memory=memory_for(model, 12, **settings), host_cache="64MiB", **settings)
    alone = [llm.generate([prompt], params, progress=False)[0] for prompt in prompts]
    assert llm.generate(prompts, params, progress=False) == alone
    assert llm._engine.counts["blocks_restored"] >= 16
    assert not llm._engine.counts["matmul_fallbacks"]


async def test_a_hand_off_keeps_the_bits(tiny):
    prompt, fields = random_prompt(200, seed=0), {"seed": 0, "max_tokens": 5, "logprobs": 1}
    async with running(tiny, kv_cache_dtype="fp8") as (client, workers):
        body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | fields
        choices = (await client.post("/v1/completions", json=body)).raise_for_status().json()["choices"]
        assert workers["decode"][0].status().counts["handoffs"] == 1
    with LLM(tiny, device="cpu", memory="700MiB", kv_cache_dtype="fp8") as llm:
        assert bits_in_process(llm, prompt, **fields) == list(map(bits, choices))


@pytest.mark.parametrize(
    ("name", "bytes_per_token"), [("qwen3", 2 * 2 * 2 * 64), ("deepseek-v32", 2 * (48 + 16 + 2 * 24))]
)
def test_the_plan_counts_a_byte_for_each_value_but_the_indexers(checkpoint, name, bytes_per_token):
    plan = plan_for(checkpoint(name), device="cpu", dtype="bfloat16", kv_cache_dtype="fp8")
    assert describe(plan)["kv_bytes_per_token"] == bytes_per_token


def test_another_type_is_refused(tiny):
    with pytest.raises(StartupError, match="--kv-cache-dtype is 'fp8_e5m2', and must be auto or fp8"):
        LLM(tiny, kv_cache_dtype="fp8_e5m2")
