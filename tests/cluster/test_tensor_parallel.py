"""Workers of two ranks, each of which hands off its own cache."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from ekiden import LLM
from tests.checkpoints import assert_greedy_agrees, load_reference, random_prompt
from tests.servers import ByHand, bits, bits_in_process, free_port, is_running, served, wait_for
from tests.vision import Reference, picture, said

PROMPTS = [random_prompt(length, seed=0) for length in (1, 65, 129, 300, 700)]
GREEDY = {"temperature": 0, "max_tokens": 8, "logprobs": 0}
SAMPLED = {"seed": 1, "max_tokens": 12, "logprobs": 2, "n": 2, "top_p": 0.9, "presence_penalty": 1, "min_tokens": 3}


def test_the_cluster_agrees_with_one_rank_keeps_its_bits_and_replaces_a_whole_worker(checkpoint, tmp_path):
    model = checkpoint("qwen3-moe")
    with LLM(model, device="cpu", memory="700MiB") as llm:
        by_one_rank = [bits_in_process(llm, prompt, **GREEDY)[0] for prompt in PROMPTS]
    with served(model, tmp_path, "--tp", 2, "--max-step-tokens", 100, "--memory", "700MiB") as cluster:

        def ask(prompt, salt):
            return list(map(bits, cluster.complete(prompt, **SAMPLED, cache_salt=salt)["choices"]))

        for prompt, (tokens, logprobs) in zip(PROMPTS, by_one_rank, strict=True):
            assert bits(cluster.complete(prompt, **GREEDY)["choices"][0]) == (tokens, pytest.approx(logprobs, abs=1e-3))
        assert (cluster.total("handoffs"), cluster.total("tp")) == (4, 4)
        alone = [ask(prompt, "alone") for prompt in PROMPTS]
        with ThreadPoolExecutor() as clients:
            assert list(clients.map(ask, PROMPTS, "abcde")) == alone
        cluster.assert_no_fallback()

        (dead,) = cluster.workers("decode")
        (rank,) = psutil.Process(dead["pid"]).children()
        rank.kill()
        cluster.await_replacement(dead)
        assert ask(PROMPTS[-1], "again") == alone[-1]
        assert "rank 1 has ended, so the whole worker ends" in cluster.log.read_text()
        cluster.assert_idle()
        processes = psutil.Process(cluster.process.pid).children(recursive=True)
    wait_for(lambda: not any(map(is_running, processes)), 10)


def test_each_rank_hands_off_its_own_recurrent_state(checkpoint, tmp_path):
    model = checkpoint("nemotron-h")
    with served(model, tmp_path, "--tp", 2, "--max-step-tokens", 100, "--memory", "700MiB") as cluster:
        replies = [cluster.complete(PROMPTS[3], **GREEDY) for _ in range(2)]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 256]
        assert cluster.total("handoffs") == 1
        guided = {"guided_regex": "[a-z]{12}", "ignore_eos": False, "logit_bias": {70: 1}, "seed": 0, "logprobs": 0}
        (answer,) = cluster.complete(PROMPTS[3], **guided)["choices"]
        (echo,) = cluster.complete(PROMPTS[3] + answer["token_ids"], echo=True, logprobs=0, max_tokens=0)["choices"]
        assert echo["logprobs"]["token_logprobs"][-13:] == bits(answer)[1], "so both ranks drew the same tokens"
        cluster.assert_no_fallback()
        cluster.assert_idle()
    assert replies[0]["choices"] == replies[1]["choices"]
    assert_greedy_agrees(load_reference(model), PROMPTS[3], *bits(replies[0]["choices"][0]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ranks_on_two_hosts_serve_an_image_and_end_together(checkpoint, tmp_path, program, device):
    """A host is a command of its own. On a GPU all ranks share it, so they use gloo."""
    model, flags = checkpoint("qwen3-vl"), ("--device", device, "--dtype", "float32", "--eager")
    memory = "700MiB" if device == "cpu" else "4GiB"
    with ExitStack() as stack:
        cluster = ByHand(stack, tmp_path, model, program("redis-server"))
        cluster.start_redis()
        cluster.start("router")
        cluster.start("encoder", *flags, "--memory", "1900MiB" if device == "cpu" else "4GiB")
        hosts = {}
        for role in "prefill", "decode":
            spread = "--tp", 2, "--tp-hosts", 2, "--tp-leader", f"127.0.0.1:{free_port()}", "--max-step-tokens", 100
            hosts[role] = [
                cluster.start(role, *flags, "--memory", memory, *spread, "--tp-host-index", index) for index in (1, 0)
            ]
        wait_for(lambda: cluster.health() == 200, 180)
        cluster.await_replacement({"id": "none"}, workers=3)
        messages = [said("Compare ", picture(64, 64, 1), picture(700, 500, 2), ".")]
        answer = cluster.chat(*messages, temperature=0, max_tokens=6)
        cluster.assert_no_fallback()
        assert cluster.total("handoffs") == 1
        os.kill(hosts["decode"][1].pid, signal.SIGKILL)
        hosts["prefill"][0].terminate()
        assert [hosts["decode"][0].wait(10), *(host.wait(30) for host in hosts["prefill"])] == [1, 0, 0], "it drained"
    Reference(model).assert_agrees(messages, answer)
