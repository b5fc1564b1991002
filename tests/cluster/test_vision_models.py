"""Each family through the whole cluster, against transformers."""

import asyncio

import openai
import pytest
from PIL import Image, ImageDraw

from tests.in_one_loop import running, until
from tests.servers import FALLBACKS, served
from tests.vision import SMALL_VISION_MODELS, SMOLVLM, Reference, picture, said

GREEDY = {"temperature": 0, "max_tokens": 6}
CONVERSATIONS = [
    [said("No picture here, only a line of text that is long enough to be handed off.")],
    [said(picture(300, 200, 0), "What is this?")],
    [said("Compare ", picture(64, 64, 1), picture(700, 500, 2), " with ", picture(90, 410, 3), ".")],
    [said(picture(1, 1, 4), "And this?"), said("A dot.", role="assistant"), said("Now ", picture(333, 333, 5))],
]


@pytest.mark.parametrize("name", SMALL_VISION_MODELS)
async def test_small_checkpoints_agree_in_float32(checkpoint, name):
    """Steps of 100 tokens end inside images, and their pool of two pages is smaller than most."""
    async with running(checkpoint(name)) as (client, workers):
        fields = {"return_token_ids": True, "ignore_eos": True, "logprobs": True} | GREEDY
        asking = (client.post("/v1/chat/completions", json={"messages": one} | fields) for one in CONVERSATIONS)
        answers = [reply.raise_for_status().json() for reply in await asyncio.gather(*asking)]
        await until(lambda: not any(worker.status().blocks["held"] for worker, _ in workers.values()))
        reports = (await client.get("/v1/cluster")).json()["workers"]
    expected = {"images_encoded": 6, "handoffs": 4} | dict.fromkeys(
        ["local_prefills", "embedding_pages_held", *FALLBACKS], 0
    )
    assert {figure: sum(report.get(figure, 0) for report in reports) for figure in expected} == expected
    reference = Reference(checkpoint(name))
    for messages, answer in zip(CONVERSATIONS, answers, strict=True):
        reference.assert_agrees(messages, answer)


async def test_a_request_chooses_gemma_4s_token_budget(checkpoint):
    async def count(**options):
        body = {"messages": [said(picture(100, 100, 0))], "mm_processor_kwargs": options}
        reply = await client.post("/tokenize", json=body)
        return reply.json()["tokens"].count(258) if reply.is_success else reply.json()["error"]["param"]

    async with running(checkpoint("gemma4-clipped-vl")) as (client, _):
        assert [await count(), await count(max_soft_tokens=70), await count(max_soft_tokens=1120)] == [121, 64, 1089]
        assert await count(max_soft_tokens=100) == "mm_processor_kwargs.max_soft_tokens"
        assert await count(do_pan_and_scan=True) == "mm_processor_kwargs.do_pan_and_scan"


@pytest.mark.large
@pytest.mark.hub
@pytest.mark.timeout(600)
def test_smolvlm_describes_a_picture_and_agrees_in_float32(tmp_path):
    disc = Image.new("RGB", (600, 140), "white")
    ImageDraw.Draw(disc).ellipse((240, 10, 360, 130), "red")
    one = [said(disc, "What colour and shape is in this picture?")]
    several = [said(picture(50, 400, 0), " and ", disc, "Compare them.")]
    flags = "--max-image-tokens", 320, "--max-step-tokens", 128, "--max-requests", 4
    with (
        served(SMOLVLM, tmp_path, *flags) as cluster,
        openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none") as client,
    ):
        described = client.chat.completions.create(model=SMOLVLM, messages=one, temperature=0, max_tokens=30)
        assert {"red", "circle"} <= set(described.choices[0].message.content.lower().replace(".", "").split())
        answer = cluster.chat(*several, **GREEDY)
        cluster.assert_no_fallback()
    reference = Reference(SMOLVLM, size={"longest_edge": 1024})  # Two tiles across, which that limit allows.
    reference.assert_agrees(several, answer)
