"""Videos from a request to an answer, against transformers."""

import asyncio
import json
import random
import shutil
from array import array
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers

from ekiden import LLM, InvalidRequestError, SamplingParams
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.images import Detail, Layout, expand_images
from ekiden.core.video_header import VideoHeader, read_video_header
from ekiden.encoder_service.graphs import EncoderGraphs
from ekiden.encoder_service.runner import EncoderRunner
from ekiden.models.registry import build_tower
from ekiden.models.weights import Weights
from ekiden.protos import inference_pb2 as api
from ekiden.router.chat.conversation import Conversation, Turn
from ekiden.router.gateways.grpc.requests import read_generate
from ekiden.router.inputs import supply
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.preparer import Preparer
from tests.checkpoints import edit_checkpoint
from tests.in_one_loop import running, until
from tests.plans import encoder_plan_for
from tests.servers import bits, bits_of
from tests.vision import picture, prepare, said

pytest.importorskip("av")
from tests.videos import VideoMetadata, VideoReference, clip, damaged, processor_of, video_file

QWENS = "qwen2.5-vl", "qwen3-vl"
FIELDS = {"temperature": 0, "max_tokens": 4, "return_token_ids": True, "ignore_eos": True, "logprobs": True}
PHONE, ODD = video_file(14, (200, 120), turn=-90, audio=True), video_file(5, (97, 33), 1, "webm", "libvpx")


async def ask(client, *parts, route="/v1/chat/completions", **options):
    fields = {} if route == "/tokenize" else FIELDS
    body = {"messages": [said(*parts)], "mm_processor_kwargs": options} | fields
    return (await client.post(route, json=body)).json()


@pytest.mark.parametrize("name", [*QWENS, pytest.param("qwen3.5-vl", marks=pytest.mark.large)])
async def test_the_cluster_agrees_with_transformers(checkpoint, name, monkeypatch):
    monkeypatch.setattr(supply, "_PIECE_BYTES", 5000)
    cases = [
        ([clip(PHONE), "What happens?"], {}),
        (["Compare: ", clip(ODD), picture(90, 70, 0), clip(PHONE), "."], {}),
        ([clip(PHONE)], {"fps": 3.3, "size": {"shortest_edge": 4096, "longest_edge": 20000}}),
        ([clip(PHONE)], {"num_frames": 3}),
    ]
    async with running(checkpoint(name), max_batch_images=3) as (client, workers):
        encoder = workers["encoder"][0]
        counted = await ask(client, *cases[0][0], route="/tokenize")
        faster = await ask(client, clip(PHONE) | {"fps": 4}, route="/tokenize")
        assert faster == await ask(client, clip(PHONE), route="/tokenize", fps=4)
        assert not encoder.status().counts["images_encoded"]
        answers = await asyncio.gather(*(ask(client, *parts, **options) for parts, options in cases))
        assert counted["tokens"] == answers[0]["prompt_token_ids"]
        assert encoder.status().counts["images_encoded"] == 5
        assert "choices" in await ask(client, clip(video_file(1)))

        for file in PHONE[:-2000], damaged(video_file()):
            assert (await ask(client, "a", clip(file)))["error"]["param"] == "messages.0.content.1.video_url"
        for url in "clip.mp4", "data:video/mp4,a":
            assert "data:video/" in (await ask(client, {"type": "video_url", "video_url": url}))["error"]["message"]
        assert "at most 64 videos" in (await ask(client, *[clip(b"a")] * 65))["error"]["message"]
        assert "not both" in (await ask(client, clip(ODD), fps=1, num_frames=2))["error"]["message"]
        assert encoder.status().counts["images_refused"] == 1
        if name == "qwen2.5-vl":
            sparse = clip(video_file(4, milliseconds=[0, 10**6, 2 * 10**6, 2 * 10**6 + 1]))
            assert "positions, and the context has" in (await ask(client, sparse, sparse, "?"))["error"]["message"]
        await until(lambda: not any(worker.status().blocks["held"] for worker, _ in workers.values()))
    reference = VideoReference(checkpoint(name))
    for (parts, reference.options), answer in zip(cases, answers, strict=True):
        assert answer["prompt_token_ids"] == reference.inputs([said(*parts)])["input_ids"][0].tolist()
        reference.assert_agrees([said(*parts)], answer)

    with LLM(
        checkpoint(name), device="cpu", memory="700MiB", max_step_tokens=100, mm_processor_kwargs={"fps": 2}
    ) as llm:
        params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
        (chatted,) = llm.chat([said(*cases[1][0])], params, progress=False)
        assert bits_of(chatted)[0] == bits(answers[1]["choices"][0])
        (chatted,) = llm.chat([said(*cases[3][0])], params, mm_processor_kwargs=cases[3][1], progress=False)
        assert bits_of(chatted)[0] == bits(answers[3]["choices"][0])
        text = "<|start|>user\n<|vision_start|><|video_pad|><|vision_end|>What happens?<|end|>\n<|start|>assistant\n"
        (result,) = llm.generate({"prompt": text, "multi_modal_data": {"video": PHONE}}, params, progress=False)
        assert bits_of(result)[0] == bits(answers[0]["choices"][0])
        with pytest.raises(InvalidRequestError, match="video file's bytes"):
            llm.generate({"prompt": text, "multi_modal_data": {"video": [picture(9, 9)]}})


async def test_a_video_that_is_slow_to_decode_holds_up_no_picture(checkpoint, hold_up):
    async with running(checkpoint("qwen3-vl")) as (client, workers):
        encoder, plan = workers["encoder"]
        gate = hold_up(type(encoder.runner.tower), "prepare_video")
        files = [video_file(2 + index) for index in range(plan.decoding_threads + 1)]
        videos = asyncio.gather(*(ask(client, clip(file)) for file in files))
        await until(lambda: encoder.status().waiting == len(files))
        assert "choices" in await ask(client, picture(64, 64))
        gate.set()
        assert all("choices" in answer for answer in await videos)


@pytest.mark.parametrize("name", QWENS)
@pytest.mark.parametrize("is_capped", [False, True])
def test_frames_and_sizes_are_those_of_the_processor(checkpoint, tmp_path, name, is_capped):
    """With the sizes of the published checkpoints, and videos too long to make."""
    folder, draw = shutil.copytree(checkpoint(name), tmp_path / name), random.Random(0)
    sizes = {"min_pixels": 3136, "max_pixels": 12845056}
    sizes = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}} if name == "qwen3-vl" else sizes
    (folder / "video_preprocessor_config.json").write_text(json.dumps(sizes | {"cap_pixels_per_frame": is_capped}))
    (folder / "preprocessor_config.json").write_text('{"max_pixels": 100000000}')
    tower = build_tower(Checkpoint(str(folder)), Weights(torch.float32), None, 10**8)
    limited = build_tower(Checkpoint(str(folder)), Weights(torch.float32), 40, 100)
    processor = processor_of(folder).video_processor
    for _ in range(200):
        width, height = draw.choice([(1920, 1080), (1080, 1920), (draw.randint(16, 3000), draw.randint(16, 2000))])
        video = VideoHeader(width, height, 0, int(2 ** draw.uniform(2, 16)), draw.choice([1, 24, 30000 / 1001, 60]))
        options = draw.choice([{"fps": 2}, {"fps": draw.uniform(0.1, 9)}, {"num_frames": draw.randint(2, 4)}])
        fit = tower.fit(video, Detail(**options))
        frames = processor.sample_frames(VideoMetadata(video.frames, video.fps), **options).tolist()
        frames = [frame for frame in frames if frame < video.frames]  # Its range of floats can overshoot.
        assert list(fit.frames) == frames + frames[-1:] * (len(frames) % 2)
        blank, side = torch.empty(1, len(frames), 3, height, width, device="meta"), 2 * tower.shape.size
        resized = processor.resize(blank, processor.size, None, side, 2, is_capped)
        assert (fit.rows * side, fit.columns * side) == resized
        fit = limited.fit(video, Detail(10**9, 10**10, 10**10, fps=1000))
        assert fit.tokens <= 100
        assert 0 < fit.rows * fit.columns <= 40
        assert len(tower.fit(video, Detail(max_frames=3)).frames) <= 4


@pytest.mark.parametrize("name", QWENS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tiles_and_pictures_keep_their_bits_in_any_batch(checkpoint, name, device):
    model = Checkpoint(str(checkpoint(name)))
    with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
        runner = EncoderRunner(model, encoder_plan_for(model, device))
        tiles = runner.prepare(PHONE, runner.tower.fit(read_video_header(PHONE)[0], Detail()), lambda: True)
        parts = [*tiles, prepare(runner.tower, picture(100, 70, 0))]
        alone = EncoderGraphs(runner.tower, [1], 1, eager=True).encode(parts)
        for graphs in runner.graphs, EncoderGraphs(runner.tower, [64], 32, runner.plan.eager):
            assert all(map(torch.equal, graphs.encode(parts), alone))
            assert device == "cpu" or not graphs.statistics.misses


def test_a_timestamp_shares_a_token_with_the_punctuation_before_it():
    vocabulary = ["a", ".", "<", ".<", "0", ">", "[", "V", "]"]
    bpe = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(vocabulary)}, [(".", "<")]))
    bpe.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = SimpleNamespace(
        placeholders={"video": 7}, encode_markup=lambda text: bpe.encode(text).ids, spell=bpe.id_to_token
    )
    prompt = array("I", bpe.encode("a.[V]a").ids)
    expanded, _ = expand_images(prompt, [Layout("<0>[V]", 1, 2, replaces="[V]")], tokenizer)
    assert expanded.tolist() == bpe.encode("a.<0>[VV]a").ids


def test_grpc_takes_a_file_or_a_url():
    message = api.Message(role="user", parts=[api.Part(video=ODD), api.Part(video_url="data:"), api.Part(image=b"a")])
    raw = api.GenerateRequest(messages=[message], mm_processor_kwargs='{"fps": 0.5}').SerializeToString()
    request, _ = read_generate(None, raw)
    sources = [(source.kind, source.content) for source in request.prompts[0].images]
    assert (sources, request.detail.fps) == ([("video", ODD), ("video", "data:"), ("image", b"a")], 0.5)


def test_a_model_without_video_says_so(checkpoint):
    for name, problem in ("idefics3", "takes images, but no videos"), ("qwen3", "text model, and takes no videos"):
        conversation = Conversation([Turn("user", [ImageSource("part", ODD, kind="video")])])
        with pytest.raises(InvalidRequestError, match=f"part.*{problem}"):
            Preparer(Checkpoint(str(checkpoint(name))), (), None).dialect.encode(conversation, 100)


def test_a_checkpoint_that_normalises_videos_unlike_images_is_refused(checkpoint, tmp_path):
    folder = edit_checkpoint(checkpoint("qwen3-vl"), tmp_path / "model")
    (folder / "video_preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.4]}')
    with pytest.raises(StartupError, match="must have the same image_mean"):
        build_tower(Checkpoint(str(folder)), Weights(torch.float32), None)
