"""Workers of different TP sizes, each rank a process: hand-offs, pulls and failover change no bit."""

import asyncio
from contextlib import ExitStack

import pytest

from ekiden import LLM
from ekiden.core.checkpoint import Checkpoint
from ekiden.decode_service.service import DecodeService
from ekiden.prefill_service.service import PrefillService
from tests.checkpoints import random_prompt, write_checkpoint
from tests.in_one_loop import client_of, joined, load_worker, until
from tests.servers import bits, bits_in_process, served

FIELDS = {"seed": 1, "max_tokens": 12, "logprobs": 1, "n": 2}
PROMPTS = [random_prompt(length, seed=0) for length in (70, 200, 330)]


async def ask(client, prompt, **fields):
    body = {"prompt": prompt, "return_token_ids": True, "ignore_eos": True} | FIELDS | fields
    return list(map(bits, (await client.post("/v1/completions", json=body)).raise_for_status().json()["choices"]))


@pytest.mark.parametrize(
    ("name", "changes", "sizes", "expert_parallel"),
    [
        ("qwen3.5", {"num_key_value_heads": 1}, (2, 1), False),  # Recurrent state, and copies of a KV head.
        ("kimi-linear", {}, (1, 2), True),  # MLA by request, beside state by head.
        pytest.param("gemma4-moe", {}, (1, 4), False, marks=pytest.mark.large),  # Windows.
        pytest.param("glm", {}, (2, 4), True, marks=pytest.mark.large),
    ],
)
async def test_cache_crosses_between_sizes_in_both_directions(tmp_path, name, changes, sizes, expert_parallel):
    write_checkpoint(name, tmp_path, **changes)
    settings = {"tp_slices": max(sizes), "enable_expert_parallel": expert_parallel}
    with LLM(tmp_path, device="cpu", memory="700MiB", prefix_cache=False, **settings) as llm:
        expected = [bits_in_process(llm, prompt, **FIELDS) for prompt in PROMPTS]
        longer = PROMPTS[2] + expected[2][0][0] + random_prompt(100, seed=1)
        expected_longer = bits_in_process(llm, longer, **FIELDS)
    with ExitStack() as stack:
        prefill, decode = workers = [
            load_worker(service, tmp_path, tp=tp, host_cache="8MiB", **settings)
            for service, tp in zip((PrefillService, DecodeService), sizes, strict=True)
        ]
        for worker in workers:
            stack.callback(worker.engine.close)
        async with joined(Checkpoint(str(tmp_path)), workers) as (router, _), client_of(router) as client:
            assert await asyncio.gather(*(ask(client, prompt) for prompt in PROMPTS)) == expected
            assert decode.status().counts["handoffs"] == 3
            await until(lambda: not any(worker.status().blocks["held"] for worker in workers))
            for group in (group for shard in prefill.engine.scheduler.kv_cache.shards for group in shard):
                group.pool.release(group.pool.allocate(group.pool.available))
            assert await ask(client, longer) == expected_longer
            assert prefill.status().counts["pulled_tokens"] == 320, "the other way"
        for worker in workers:
            assert not any(count for key, count in worker.status().counts.items() if key.endswith("_failed"))
        shards = decode.engine.scheduler.kv_cache.shards
        assert sum(bool(first.pool.counts().cached) for first, *_ in shards) >= 1 + expert_parallel


async def test_a_stream_moves_to_a_worker_of_another_size_and_no_bit_changes(checkpoint):
    model, fields = checkpoint("qwen3-moe"), {"max_tokens": 100, "n": 1}
    with ExitStack() as stack:
        first, second = workers = [load_worker(DecodeService, model, tp=tp, tp_slices=2) for tp in (2, 1)]
        for worker in workers:
            stack.callback(worker.engine.close)
        async with joined(Checkpoint(str(model)), [first]) as (router, members), client_of(router) as client:
            expected = await ask(client, PROMPTS[0], **fields)
            under_way = asyncio.create_task(ask(client, PROMPTS[0], **fields))
            await until(lambda: any(len(one.tokens) > 80 for one in first.engine.scheduler.running))
            await members.remove(first)
            await members.add(second)
            assert await under_way == expected
            assert router.metrics.registry.get_sample_value("ekiden_resubmissions_total", {"reason": "worker_lost"})


def test_serve_gives_each_role_its_size_and_they_pair(checkpoint, tmp_path):
    with LLM(model := checkpoint("qwen3"), device="cpu", memory="700MiB", tp_slices=2) as llm:
        expected = bits_in_process(llm, PROMPTS[1], **FIELDS)
    with served(model, tmp_path, "--prefill-tp", 2, "--max-step-tokens", 100, "--memory", "700MiB") as cluster:
        assert list(map(bits, cluster.complete(PROMPTS[1], **FIELDS)["choices"])) == expected
        assert [cluster.total(key) for key in ("tp", "handoffs")] == [3, 1]
        cluster.assert_no_fallback()
