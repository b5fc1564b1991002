"""Which images are encoded, in what order, and how they share a small pool."""

import asyncio
import random
import secrets
import threading
from contextlib import suppress

import pytest

from ekiden.core.images import PromptImage
from ekiden.encoder_service import runner, supply
from ekiden.router.chat.conversation import Conversation, Turn
from ekiden.router.inputs.image_files import ImageSource
from ekiden.router.inputs.supply import ImageFile, SupplyCall
from ekiden.router.request import Request
from tests.encoder.trio import FILES, SMALL_FILES
from tests.in_one_loop import until, whole_answer
from tests.vision import file_of, picture


async def test_a_burst_beyond_the_encoders_pool_is_served_without_a_retry(started):
    async with started() as trio:
        alone = [await trio.ask(file) for file in FILES]
        assert await asyncio.gather(*map(trio.ask, FILES)) == alone
        assert trio.resubmissions("handoff_failed") == 0


async def test_prompts_with_more_images_than_the_encoders_pool_holds_all_end(started):
    async with started() as trio:
        groups = FILES[:4], [FILES[4], FILES[5], FILES[4], FILES[6]], FILES[6:]
        alone = [await trio.ask(*files) for files in groups]
        assert (trio.count("images_encoded"), trio.count("embeddings_evicted_early")) == (10, 0)
        assert await asyncio.gather(*(trio.ask(*files) for files in groups)) == alone
        assert trio.resubmissions("handoff_failed") == trio.count("embedding_pulls_failed") == 0


async def test_prompts_that_share_images_and_hang_up_leave_the_rest_their_answers(started):
    draw = random.Random(0)
    prompts = [draw.choices([*FILES[:4], *SMALL_FILES], k=draw.randint(1, 4)) for _ in range(12)]

    async def ask(files):
        await asyncio.sleep(draw.random() / 2)
        with suppress(TimeoutError):
            async with asyncio.timeout(draw.choice([None, draw.random()])):
                return await trio.ask(*files, max_tokens=1, salt=f"{salt}{len(files) % 2}", priority=draw.randint(0, 1))

    async with started() as trio:
        salt = secrets.token_hex()
        for files, answer in list(zip(prompts, await asyncio.gather(*map(ask, prompts)), strict=True))[:4]:
            assert answer is None or answer == await trio.ask(*files, max_tokens=1)
        await until(lambda: trio.is_idle() and not trio.encoder.scheduler._jobs)
        assert trio.count("embedding_pulls_failed") == trio.resubmissions("handoff_failed") == 0


async def test_only_the_new_image_of_a_turn_is_uploaded_and_encoded(started, monkeypatch):
    uploads, receive = [], supply.PromptSupply.receive
    monkeypatch.setattr(supply.PromptSupply, "receive", lambda *args: uploads.append(args[2]) or receive(*args))
    files, salt = [file_of(picture(256, 128, seed)) for seed in range(40)], secrets.token_hex()
    async with started() as trio:
        for turn in 20, 38, 39, 40:  # The encoder's pool holds nine.
            answer = await trio.ask(*files[:turn], salt=salt, max_tokens=1)
            await until(trio.is_idle)
            await asyncio.sleep(0.15)  # The router hears what the workers have cached.
        assert (uploads, trio.count("images_encoded")) == (files, 40)
        assert await trio.ask(*files, max_tokens=1) == answer


async def test_images_whose_kv_cache_is_gone_are_fetched_without_a_retry(started, monkeypatch):
    async with started() as trio:
        expected = await trio.ask(*FILES[:4])
        monkeypatch.setattr(trio.router.fleet.placement, "held_tokens", lambda keys: 10**6)
        assert await trio.ask(*FILES[:4]) == expected
        assert (trio.count("images_encoded"), trio.resubmissions("handoff_failed")) == (8, 0)


async def test_prefill_starts_on_the_first_image_while_a_later_one_is_decoded(started, monkeypatch):
    gate, decode = threading.Event(), runner.decode_picture
    async with started() as trio:
        expected = await trio.ask(FILES[0], SMALL_FILES[0])
        monkeypatch.setattr(runner, "decode_picture", lambda one: (one.width > 200 or gate.wait(20)) and decode(one))
        before = trio.count("prompt_tokens_computed")
        asking = asyncio.create_task(trio.ask(FILES[0], SMALL_FILES[0]))
        await until(
            lambda: trio.count("prompt_tokens_computed") > before + 192 and not trio.count("embedding_pages_held")
        )
        gate.set()
        assert await asking == expected


@pytest.mark.parametrize(("newcomer", "priority"), [(SMALL_FILES[0], 0), (FILES[8], -1)], ids=["small", "urgent"])
async def test_an_image_passes_those_of_a_large_request(started, hold_up, monkeypatch, newcomer, priority):
    uploads, receive = [], supply.PromptSupply.receive
    monkeypatch.setattr(supply.PromptSupply, "receive", lambda *args: uploads.append(args[2]) or receive(*args))
    async with started() as trio:
        gate, large = hold_up(runner, "decode_picture"), asyncio.create_task(trio.ask(*FILES[:8]))
        await until(lambda: len(uploads) >= 2)
        passing = asyncio.create_task(trio.ask(newcomer, priority=priority))
        await until(lambda: trio.encoder.status().waiting == 9)
        begun = len(uploads)
        gate.set()
        await asyncio.gather(large, passing)
        assert uploads.index(newcomer) == begun <= 3


async def test_an_image_that_comes_twice_is_reported_ready_in_both_places(started, monkeypatch):
    want = SupplyCall.want
    async with started() as trio:
        expected = await trio.ask(FILES[0], FILES[1], FILES[0])
        # As when a first attempt had the KV cache of the first two, and its worker has died.
        monkeypatch.setattr(SupplyCall, "want", lambda call, first: (want(call, 2), want(call, first)))
        async with asyncio.timeout(20):
            assert await trio.ask(FILES[0], FILES[1], FILES[0]) == expected


async def test_images_are_described_once_for_all_choices_and_not_on_the_event_loop(started, monkeypatch):
    threads = []
    for kind in ImageFile, PromptImage:
        monkeypatch.setattr(
            kind,
            "to_proto",
            lambda image, real=kind.to_proto: threads.append(threading.current_thread()) or real(image),
        )
    async with started() as trio:
        await trio.members.remove(trio.prefill)  # Decode would describe them to it.
        await until(lambda: not trio.router.fleet.prefills)
        prompt = Conversation([Turn("user", [*(ImageSource("image", file) for file in SMALL_FILES), "And?"])])
        await whole_answer(trio.router, Request("", [prompt], {"max_tokens": 1, "n": 3}, secrets.token_hex()))
    assert len(threads) == 2 * len(SMALL_FILES)
    assert threading.current_thread() not in threads
