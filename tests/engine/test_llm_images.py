"""Images in the caller's process."""

import io

import numpy as np
import pytest
from PIL import Image

from ekiden import LLM, InvalidRequestError, SamplingParams
from tests.in_one_loop import running
from tests.plans import memory_for
from tests.servers import bits, bits_of
from tests.vision import file_of, picture, said

FIELDS = {"max_tokens": 4, "seed": 0, "ignore_eos": True}
PARAMS = SamplingParams(**FIELDS, logprobs=0)
PROMPT = "<|vision_start|><|image_pad|><|vision_end|>What?"
SMALL, LARGE = picture(120, 90, 0), picture(500, 400, 1)
CONVERSATIONS = [[said(LARGE, "And ", SMALL, SMALL, "?")], [said("No picture.")], [said("a" * 150, LARGE)]]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def seeing(request, checkpoint):
    """Its pool of embeddings is smaller than one picture, and that of KV cache so small that it preempts."""
    settings = {"device": request.param, "max_step_tokens": 100, "draft_tokens": 2}
    with LLM(checkpoint("qwen3-vl"), memory=memory_for(checkpoint("qwen3-vl"), 12, **settings), **settings) as llm:
        llm.device = request.param
        yield llm


async def test_chat_gives_the_bits_of_a_server(seeing, checkpoint):
    memory = {"memory": "4GiB"} if seeing.device == "cuda" else {}
    async with running(checkpoint("qwen3-vl"), device=seeing.device, **memory) as (client, _):
        fields = FIELDS | {"logprobs": True, "return_token_ids": True}
        replies = [await client.post("/v1/chat/completions", json={"messages": one} | fields) for one in CONVERSATIONS]
    results = seeing.chat(CONVERSATIONS, PARAMS, progress=False)
    assert [bits_of(result)[0] for result in results] == [bits(reply.json()["choices"][0]) for reply in replies]
    assert results[0].prompt_token_ids == replies[0].json()["prompt_token_ids"]
    as_objects = [said({"type": "image_pil", "image_pil": LARGE}, "And ", SMALL, SMALL, "?")]
    assert bits_of(seeing.chat(as_objects, PARAMS, progress=False)[0]) == bits_of(results[0])


def test_a_pil_part_keeps_its_bounds_and_a_closed_picture_is_refused(seeing):
    part = {"type": "image_pil", "image_pil": LARGE, "max_pixels": 9000}
    assert seeing.chat([said(part)], PARAMS, progress=False)[0].prompt_token_ids.count(258) == 6
    with Image.open(io.BytesIO(file_of(SMALL))) as closed:
        pass
    with pytest.raises(InvalidRequestError, match="was closed"):
        seeing.generate({"prompt": PROMPT, "multi_modal_data": {"image": closed}})


def test_every_form_of_an_image_gives_one_answer_in_any_batch(seeing):
    forms = (
        LARGE,
        [LARGE],
        np.asarray(LARGE),
        file_of(LARGE),
        Image.open(io.BytesIO(file_of(LARGE))),
        LARGE.convert("RGBA"),
    )
    prompts = [
        {"prompt": PROMPT, "multi_modal_data": {"image": form}, "cache_salt": str(index)}
        for index, form in enumerate(forms)
    ]
    params = SamplingParams(**FIELDS, logprobs=0, n=2)
    (alone,) = seeing.generate(prompts[0] | {"cache_salt": "alone"}, params, progress=False)
    assert [bits_of(result) for result in seeing.generate(prompts, params, progress=False)] == [bits_of(alone)] * 6
    kept, preempted = seeing.generate(
        prompts[:2], SamplingParams(**FIELDS | {"max_tokens": 190}, logprobs=0), progress=False
    )
    assert (bits_of(kept), seeing._engine.scheduler.preemptions > 0) == (bits_of(preempted), True)
    (small,) = seeing.generate(prompts[0] | {"mm_processor_kwargs": {"max_pixels": 4096}}, PARAMS, progress=False)
    assert [result.prompt_token_ids.count(258) for result in (alone, small)] == [192, 2]


@pytest.mark.parametrize(
    ("prompt", "data", "problem"),
    [
        ("What?", {"image": SMALL}, r"has <\|image_pad\|> 0 times, and 1 images"),
        ("<|image_pad|>", {"image": SMALL}, "must not end with an image"),
        (PROMPT, {"image": "photo.png"}, "image.0: must be a PIL image"),
        (PROMPT, {"image": file_of(SMALL)[:-200]}, "image.0: is damaged"),
        (PROMPT, {"audio": b""}, "multi_modal_data: must be"),
    ],
)
def test_a_bad_image_is_named_and_harms_no_later_call(seeing, prompt, data, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        seeing.generate({"prompt": prompt, "multi_modal_data": data}, PARAMS, progress=False)
    assert seeing.generate({"prompt": PROMPT, "multi_modal_data": {"image": SMALL}}, PARAMS, progress=False)
