"""Both services on one GPU, with shared weights, NIXL between their pools, and graphs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from ekiden import LLM
from tests.checkpoints import random_prompt
from tests.servers import bits, bits_in_process, served, wait_for

pytestmark = pytest.mark.gpu
FIELDS = {"max_tokens": 70, "seed": 3, "top_p": 0.95, "logprobs": 2, "n": 2}
PROMPTS = [random_prompt(length, seed) for seed in range(5) for length in (1, 63, 64, 65, 128, 129, 700, 1900)]


@pytest.fixture(scope="module")
def expected(checkpoint):
    with LLM(checkpoint("qwen3-8b-layers"), memory="8GiB", eager=True) as llm:
        return [bits_in_process(llm, prompt, **FIELDS) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def on_gpu(checkpoint, tmp_path_factory):
    with served(
        checkpoint("qwen3-8b-layers"), tmp_path_factory.mktemp("gpu"), "--memory", "8GiB", device="cuda"
    ) as cluster:
        yield cluster


def ask(cluster, prompt, salt=""):
    return list(map(bits, cluster.complete(prompt, **FIELDS, cache_salt=salt)["choices"]))


def test_the_cluster_gives_the_bits_of_one_process(expected, on_gpu):
    handoffs = on_gpu.total("handoffs")
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        assert list(clients.map(lambda prompt: ask(on_gpu, prompt), PROMPTS)) == expected
    assert on_gpu.total("handoffs") == handoffs + 25
    assert all(worker["graph_steps"] > 0 for worker in on_gpu.workers())
    on_gpu.assert_no_fallback()
    on_gpu.assert_idle()


@pytest.mark.parametrize("length", [3, 700])
def test_a_scored_prompt_has_the_bits_of_its_generation(on_gpu, length):
    prompt = random_prompt(length)
    (answer,) = on_gpu.complete(prompt, max_tokens=40, logprobs=0)["choices"]
    (echo,) = on_gpu.complete(prompt + answer["token_ids"], echo=True, logprobs=0, max_tokens=0)["choices"]
    assert echo["logprobs"]["token_logprobs"][-40:] == bits(answer)[1]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_killed_worker_comes_back_to_the_shared_weights(expected, on_gpu, role):
    (dead,) = on_gpu.workers(role)
    os.kill(dead["pid"], signal.SIGKILL)
    on_gpu.await_replacement(dead)
    handoffs = on_gpu.total("handoffs")
    assert ask(on_gpu, PROMPTS[-1], salt=role) == expected[-1]
    assert on_gpu.total("handoffs") == handoffs + 1


def test_killed_workers_change_no_stream_and_leave_no_memory_behind(expected, checkpoint, tmp_path):
    def kill(worker):
        os.kill(worker["pid"], signal.SIGKILL)
        cluster.await_replacement(worker, workers=3)

    def used_bytes():
        free, total = torch.cuda.mem_get_info()
        return total - free

    with served(checkpoint("qwen3-8b-layers"), tmp_path, "--memory", "7GiB", "--decode", 2, device="cuda") as cluster:
        with ThreadPoolExecutor(len(PROMPTS)) as clients:
            answers = clients.map(lambda prompt: ask(cluster, prompt), PROMPTS * 4)
            kill(wait_for(lambda: next((one for one in cluster.workers("decode") if one["running"] > 4), None)))
            assert list(answers) == expected * 4
        assert cluster.metrics()("ekiden_resubmissions_total", reason="worker_lost") > 0

        used = []
        for life in range(6):
            handoffs = cluster.total("handoffs")
            with ThreadPoolExecutor(4) as clients:  # So that both decode workers map the new pool.
                salts = [f"{life} {index}" for index in range(4)]
                assert list(clients.map(partial(ask, cluster, PROMPTS[-1]), salts)) == [expected[-1]] * 4
            assert cluster.total("handoffs") == handoffs + 4
            links = (link for one in cluster.workers("decode") for link in one["links"])
            assert [link["mapped"] for link in links if link["peer"].startswith("prefill")] == [True] * 2
            used.append(used_bytes())
            if life < 5:
                kill(*cluster.workers("prefill"))
        print("MiB in use in each life of the prefill worker:", [one >> 20 for one in used])
        assert max(used) - used[0] < 2**28
        cluster.assert_idle()


@pytest.mark.parametrize(
    ("name", "memory"),
    [
        ("deepseek-v3-layers", "14GiB"),
        ("glm-layers", "11GiB"),
        ("nemotron-h-layers", "7GiB"),
        ("ministral-layers", "5GiB"),
    ],
)
def test_other_kinds_of_cache_keep_their_bits_under_load_and_from_the_prefix_cache(checkpoint, tmp_path, name, memory):
    with LLM(checkpoint(name), memory=memory, eager=True, prefix_cache=False) as llm:
        alone = [bits_in_process(llm, prompt, **FIELDS) for prompt in PROMPTS]
    with served(checkpoint(name), tmp_path, "--memory", memory, device="cuda") as cluster:
        for _ in range(2):
            with ThreadPoolExecutor(len(PROMPTS)) as clients:
                assert list(clients.map(lambda prompt: ask(cluster, prompt), PROMPTS)) == alone
        assert min(map(cluster.total, ("handoffs", "prefix_hit_tokens"))) > 0
        assert all(worker["graph_steps"] > 0 for worker in cluster.workers())
        cluster.assert_no_fallback()
        cluster.assert_idle()
