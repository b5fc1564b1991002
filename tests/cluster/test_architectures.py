"""Every kind of cache through both services: it is budgeted, zeroed, handed off, and found again."""

import asyncio

import pytest

from ekiden import LLM
from ekiden.cli.worker_layout import describe
from ekiden.core.worker_metrics import pool_usage
from ekiden.models.families import FAMILIES
from ekiden.models.registry import VISION_ARCHITECTURES
from tests.checkpoints import SMALL_MODELS, assert_greedy_agrees, load_reference, random_prompt
from tests.in_one_loop import running, until
from tests.servers import bits, bits_in_process
from tests.vision import SMALL_VISION_MODELS

FIELDS = {"temperature": 0, "max_tokens": 20, "logprobs": 0, "n": 2}
# The longer ones pass index_topk. Of the last, prefill computes exactly four blocks.
PROMPTS = [random_prompt(length, seed=0) for length in (3, 110, 257)]
_CONFIGS = SMALL_MODELS | {name: config for name, (config, _) in SMALL_VISION_MODELS.items()}
BY_TYPE = {config["model_type"]: name for name, config in reversed(_CONFIGS.items())}


@pytest.mark.parametrize("model_type", [*FAMILIES, *VISION_ARCHITECTURES])
async def test_the_plan_the_report_and_the_allocation_agree_to_the_byte(checkpoint, model_type):
    async with running(checkpoint(BY_TYPE[model_type])) as (client, workers):
        reported = {one["role"]: one for one in (await client.get("/v1/cluster")).json()["workers"]}
        assert reported.keys() == workers.keys()
        for role, (worker, plan) in workers.items():
            runner, planned = getattr(worker, "engine", worker).runner, describe(plan)
            pools = filter(None, (runner.storage, getattr(runner, "embeddings", None)))
            assert sum(pool.memory.untyped_storage().nbytes() for pool in pools) == planned["pool_bytes"]
            sizes = "weights_bytes", "reserve_bytes", "pool_bytes"
            assert [reported[role][size] for size in sizes] == [planned[size] for size in sizes]
            assert 0 <= planned["memory_bytes"] - sum(planned[size] for size in sizes) < plan.budget.layout.block_bytes


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-v3",
        "deepseek-v32",
        "glm",
        "nemotron-h",
        "qwen3.5",
        "gpt-oss",
        "gemma4-sharing",
        "kimi-k3",
        "mistral-window",
        "ministral",
    ],
)
async def test_two_turns_over_stale_pools_agree_with_transformers_and_keep_their_bits(checkpoint, name):
    async with running(model := checkpoint(name)) as (client, workers):
        (prefill, _), (decode, _) = workers.values()
        for storage in prefill.engine.runner.storage, decode.engine.runner.storage:
            for pool in storage.pools:
                pool[1:] = 0xFF

        async def ask(prompt):
            body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | FIELDS
            reply = (await client.post("/v1/completions", json=body)).raise_for_status().json()
            return list(map(bits, reply["choices"])), reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        answers = [choices for choices, _ in await asyncio.gather(*map(ask, PROMPTS))]
        second_turn = PROMPTS[1] + answers[1][0][0] + random_prompt(70, seed=1)
        second_answer, cached = await ask(second_turn)
        assert (cached, decode.status().counts["handoffs"]) == (128, 3)

        await until(lambda: not decode.status().blocks["held"])
        pool = decode.engine.scheduler.kv_cache.groups[0].pool
        pool.release(pool.allocate(pool.available))
        assert await ask(PROMPTS[2]) == (answers[2], 256), "wholly from prefill's cache"
        await until(lambda: not any(pool_usage(worker.status()) for worker in (prefill, decode)))
        assert not decode.status().counts["handoffs_failed"]

    reference = load_reference(model)
    with LLM(model, device="cpu", memory="700MiB", prefix_cache=False) as llm:
        for prompt, choices in zip([*PROMPTS, second_turn], [*answers, second_answer], strict=True):
            assert_greedy_agrees(reference, prompt, *choices[0])
            assert bits_in_process(llm, prompt, **FIELDS) == choices
