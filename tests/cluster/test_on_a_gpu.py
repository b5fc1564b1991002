import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden import LLM
from tests.checkpoints import random_prompt
from tests.servers import bits, bits_in_process, served

pytestmark = pytest.mark.gpu
FIELDS = {"max_tokens": 70, "seed": 3, "top_p": 0.95, "logprobs": 2, "n": 2}


def test_both_services_share_a_gpu_and_give_the_bits_of_one_process(checkpoint, tmp_path):
    model = checkpoint("qwen3-8b-layers")
    prompts = [random_prompt(length) for length in (1, 63, 64, 65, 128, 129, 700, 1900) * 5]
    with LLM(model, memory="8GiB", eager=True) as llm:
        expected = [bits_in_process(llm, prompt, **FIELDS) for prompt in prompts]

    def ask(prompt, salt=""):
        return list(map(bits, cluster.complete(prompt, **FIELDS, cache_salt=salt)["choices"]))

    with served(model, tmp_path, "--memory", "8GiB", device="cuda") as cluster, ThreadPoolExecutor(40) as clients:
        assert list(clients.map(ask, prompts)) == expected
        assert cluster.total("handoffs") == 25
        assert cluster.total("graph_steps") > 0
        cluster.assert_no_fallback()
        cluster.assert_idle()

        for role in "prefill", "decode":
            (dead,) = cluster.workers(role)
            os.kill(dead["pid"], signal.SIGKILL)
            cluster.await_replacement(dead)
            handoffs = cluster.total("handoffs")
            assert ask(prompts[-1], salt=role) == expected[-1]
            assert cluster.total("handoffs") == handoffs + 1
