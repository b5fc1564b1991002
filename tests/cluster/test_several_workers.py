"""Two workers of each role, with pools that barely hold one request."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden import SamplingParams
from tests.checkpoints import random_prompt
from tests.plans import memory_for
from tests.servers import bits, bits_in_process, bits_of, served

BLOCKS = 8


@pytest.fixture(scope="module")
def tight(tiny, tmp_path_factory):
    # With a short context and one request's worth of logits, both roles' reserves are the same.
    settings = {"max_model_len": BLOCKS * 64, "max_requests": 8, "max_step_tokens": 100}
    memory = memory_for(tiny, BLOCKS, device="cpu", **settings)
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    with served(
        tiny, tmp_path_factory.mktemp("tight"), "--prefill", 2, "--decode", 2, "--memory", memory, *flags
    ) as cluster:
        assert all(worker["blocks"]["total"] < 2 * BLOCKS for worker in cluster.workers())
        yield cluster
        assert "Traceback" not in cluster.log.read_text()


def test_under_load_all_workers_are_used_and_every_answer_is_the_undisturbed_one(tight, llm):
    rng, requests = random.Random(0), []
    for seed in range(28):
        length = rng.choice([10, 70, 70, 130, 400])
        fields = {"seed": seed, "max_tokens": min(150, BLOCKS * 64 - length), "logprobs": 0, "n": rng.choice([1, 1, 2])}
        requests.append((random_prompt(length, seed), fields | {"presence_penalty": 0.5}))
    with ThreadPoolExecutor(28) as clients:
        replies = list(clients.map(lambda request: tight.complete(request[0], **request[1]), requests))
    prompts, params = zip(*((ids, SamplingParams(ignore_eos=True, **fields)) for ids, fields in requests), strict=True)
    for reply, result in zip(replies, llm.generate(list(prompts), list(params), progress=False), strict=True):
        assert list(map(bits, reply["choices"])) == bits_of(result)
    assert all(worker["blocks_zeroed"] for worker in tight.workers())
    assert 0 < tight.total("preemptions") < 100
    assert not any(worker["preemptions"] for worker in tight.workers("prefill"))
    tight.assert_idle()
    # A preempted sequence's blocks are the ones that its worker needs next, so a peer often asks for them too late.
    tight.assert_no_fallback(but="pulls_evicted")


def test_a_request_that_can_never_fit_is_refused(tight):
    reply = tight.http.post("/v1/completions", json={"prompt": [1] * 500, "max_tokens": 13})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "max_tokens")


def test_a_stream_goes_on_unchanged_when_its_worker_is_killed_and_the_worker_is_restarted(tight, llm):
    prompt, fields, choices = random_prompt(100), {"seed": 1, "max_tokens": 400, "logprobs": 0}, []
    body = {"prompt": prompt, "stream": True, "return_token_ids": True, "ignore_eos": True} | fields
    with tight.http.stream("POST", "/v1/completions", json=body) as reply:
        (victim,) = (worker for worker in tight.workers("decode") if worker["running"])
        os.kill(victim["pid"], signal.SIGKILL)
        choices = [json.loads(line[6:])["choices"][0] for line in reply.iter_lines() if line.startswith("data: {")]
    joined = tuple([value for choice in choices for value in bits(choice)[part]] for part in (0, 1))
    assert [joined] == bits_in_process(llm, prompt, **fields)
    assert 'ekiden_resubmissions_total{reason="worker_lost"} 1.0' in tight.http.get("/metrics").text
    tight.await_replacement(victim, workers=4)
    tight.assert_idle()
