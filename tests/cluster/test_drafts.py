"""Drafts across hand-offs, between workers with different drafters, with pictures and with several ranks."""

from contextlib import ExitStack, asynccontextmanager, closing

import pytest

from ekiden import LLM
from ekiden.core.checkpoint import Checkpoint
from ekiden.decode_service.service import DecodeService
from ekiden.prefill_service.service import PrefillService
from tests.checkpoints import random_prompt
from tests.drafts import drafts_made
from tests.in_one_loop import client_of, joined, load_worker, running
from tests.servers import bits, bits_in_process, served
from tests.vision import picture, said

PROMPT = random_prompt(300, seed=0)
FIELDS = {"seed": 1, "temperature": 10, "max_tokens": 40, "logprobs": 1}


@asynccontextmanager
async def pair_of(model, prefill, decode):
    """Gives the reply to `PROMPT`, and the status of the decode worker."""
    with ExitStack() as stack:
        workers = load_worker(PrefillService, model, **prefill), load_worker(DecodeService, model, **decode)
        for worker in workers:
            stack.enter_context(closing(worker.engine))
        async with joined(Checkpoint(str(model)), workers) as (router, _), client_of(router) as client:
            body = {"prompt": PROMPT, "return_token_ids": True, "ignore_eos": True} | FIELDS
            yield (await client.post("/v1/completions", json=body)).json(), workers[1].status()


@pytest.mark.parametrize("name", ["eagle3-original", "mtp-deepseek-v3"])
async def test_a_heads_cache_is_handed_off_and_workers_with_other_drafters_pair_all_the_same(draft_case, name):
    model, head = draft_case(name)
    plain, drafting = {"draft": "none"}, {"draft": "mtp" if head == model else head, "draft_tokens": 3}
    with LLM(model, device="cpu", memory="700MiB", **drafting) as llm, drafts_made() as without_a_handoff:
        expected = bits_in_process(llm, PROMPT, **FIELDS)[0]
    fingerprints = set()
    for prefill, decode in (plain, plain), (drafting, drafting), (plain, drafting), (drafting, plain):
        with drafts_made() as drafts:
            async with pair_of(model, prefill, decode) as (reply, status):
                assert bits(reply["choices"][0]) == expected
                assert (status.counts["handoffs"], status.counts["handoffs_failed"]) == (1, 0)
                assert bool(status.counts["draft_tokens_accepted"]) == (decode is drafting)
        assert (drafts == without_a_handoff) == (prefill is decode is drafting)
        fingerprints.add(reply["system_fingerprint"])
    assert len(fingerprints) == 1


async def test_a_vision_model_keeps_its_bits_with_a_drafter_that_sees_no_picture(checkpoint):
    body = {"messages": [said("What is ", picture(200, 150, 1), "?")], "return_token_ids": True, "ignore_eos": True}
    body |= FIELDS | {"logprobs": True}
    choices = []
    for settings in {"draft": "none"}, {"draft": checkpoint("qwen3-vl"), "draft_tokens": 2}:
        async with running(checkpoint("qwen3-vl"), **settings) as (client, workers):
            choices.append((await client.post("/v1/chat/completions", json=body)).json()["choices"])
            accepted = workers["decode"][0].status().counts["draft_tokens_accepted"]
    assert choices[0] == choices[1]
    assert accepted


@pytest.mark.large
def test_two_ranks_draft_alike_by_vllms_flag_and_report_it(draft_case, tmp_path):
    model, head = draft_case("eagle3-original")
    config = f'{{"method": "eagle3", "model": "{head}", "num_speculative_tokens": 3}}'
    flags = "--tp", 2, "--max-step-tokens", 100, "--memory", "700MiB", "--speculative-config", config
    guided = FIELDS | {"guided_regex": "[a-z ]{30}", "ignore_eos": False}
    with served(model, tmp_path, *flags) as cluster:
        for fields in FIELDS, guided:
            (answer,) = cluster.complete(PROMPT, **fields)["choices"]
            tokens, logprobs = bits(answer)
            (echo,) = cluster.complete(PROMPT + tokens, echo=True, logprobs=0, max_tokens=0)["choices"]
            assert echo["logprobs"]["token_logprobs"][len(PROMPT) :] == logprobs
        (decode,), metrics = cluster.workers("decode"), cluster.metrics()
        assert decode["draft"] == str(head)
        assert decode["draft_tokens"] > decode["draft_tokens_accepted"] > 5
        assert metrics("ekiden_worker_draft_tokens_accepted_total") == decode["draft_tokens_accepted"]
        cluster.assert_no_fallback()
