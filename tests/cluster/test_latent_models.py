"""Latent and sparse attention through the cluster. Their cache is handed off, and found again."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ekiden import LLM
from tests.checkpoints import assert_greedy_agrees, load_reference, random_prompt
from tests.servers import bits, bits_in_process, served

FIELDS = {"temperature": 0, "max_tokens": 30, "logprobs": 0}
PROMPTS = [random_prompt(length, seed=0) for length in (3, 110, 250)]


@pytest.mark.parametrize(
    "name",
    ["glm", *(pytest.param(name, marks=pytest.mark.large) for name in ("deepseek-v3", "deepseek-v32"))],
)
def test_two_turns_agree_with_transformers_and_keep_their_bits(checkpoint, tmp_path, name):
    model = checkpoint(name)
    with served(model, tmp_path, "--max-step-tokens", 100) as cluster, ThreadPoolExecutor() as clients:
        answers = list(clients.map(lambda prompt: bits(cluster.complete(prompt, **FIELDS)["choices"][0]), PROMPTS))
        second_turn = PROMPTS[1] + answers[1][0] + random_prompt(70, seed=1)
        reply = cluster.complete(second_turn, **FIELDS)
        assert (reply["usage"]["prompt_tokens_details"]["cached_tokens"], cluster.total("handoffs")) == (128, 3)
        cluster.assert_no_fallback()
    reference = load_reference(model)
    with LLM(model, device="cpu", prefix_cache=False) as llm:
        for prompt, answer in zip([*PROMPTS, second_turn], [*answers, bits(reply["choices"][0])], strict=True):
            assert_greedy_agrees(reference, prompt, *answer)
            assert bits_in_process(llm, prompt, **FIELDS) == [answer]
