"""The three services on one GPU, with NIXL between their pools."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.servers import bits, served
from tests.vision import SMALL_VISION_MODELS, VISION_MODELS, Reference, picture, said

pytestmark = pytest.mark.gpu
# transformers would take a generated placeholder for part of an image or a video.
FIELDS = {"max_tokens": 24, "seed": 0, "logit_bias": dict.fromkeys(range(258, 265), -100)}
CONVERSATIONS = [
    [said(picture(224, 224, 0), "What is this? " * 90)],  # Its last step has only text, and so is replayed.
    [said("Compare ", picture(64, 64, 1), picture(1344, 1344, 2), " with ", picture(90, 410, 3), ".")],
    *([said(picture(200 + 90 * seed, 1000 - 70 * seed, seed), "And this?")] for seed in range(4, 12)),
]


@pytest.mark.parametrize("name", VISION_MODELS)
def test_bits_are_stable_and_the_error_in_bfloat16_is_at_most_twice_that_of_transformers(checkpoint, tmp_path, name):
    memory = "3GiB" if name in SMALL_VISION_MODELS else "7GiB"
    with served(checkpoint(name), tmp_path, "--memory", memory, device="cuda") as cluster:
        answers = [cluster.chat(*messages, **FIELDS)["choices"][0] for messages in CONVERSATIONS]
        with ThreadPoolExecutor(len(CONVERSATIONS)) as clients:
            together = clients.map(lambda messages: cluster.chat(*messages, **FIELDS, cache_salt="new"), CONVERSATIONS)
            assert [bits(answer["choices"][0]) for answer in together] == list(map(bits, answers))
        assert [cluster.total(figure) for figure in ("graph_hits", "graph_misses", "handoffs")] == [24, 0, 20]
        (prefill,) = cluster.workers("prefill")
        assert (prefill["graph_steps"] > 0, prefill["eager_steps"]) == (True, 0)
        cluster.assert_no_fallback()
        cluster.assert_idle()

    def by_transformers(dtype):
        reference = Reference(checkpoint(name), dtype, "cuda")
        tokens = [answer["token_ids"] for answer in answers]
        logprobs = torch.cat([reference.logprobs(*pair)[1] for pair in zip(CONVERSATIONS, tokens, strict=True)])
        return logprobs.gather(1, torch.tensor(tokens).view(-1, 1))[:, 0]

    exact, ours = by_transformers(torch.float32), torch.tensor([bits(answer)[1] for answer in answers]).flatten()
    assert (ours - exact).abs().mean() <= 2 * (by_transformers(torch.bfloat16) - exact).abs().mean()
