"""Tokens, their text and their places in replies, from a real router and worker."""

import json
import shutil
from contextlib import closing
from datetime import date
from itertools import product

import pytest
from transformers import AutoTokenizer

from ekiden import SamplingParams
from ekiden.cli.worker_layout import lay_out
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.decode_service.service import DecodeService
from ekiden.router.options import RouterOptions
from ekiden.router.router import Router
from ekiden.worker.options import WorkerOptions
from tests.checkpoints import EOS
from tests.in_one_loop import ACCESS, client_of, joined, running
from tests.spm import TEMPLATE, VOCAB, write_sentencepiece

START = 256
HELLO = [{"role": "user", "content": "a"}]


def only(token, count=3):
    return {"logit_bias": {str(token): 100}, "max_tokens": count, "temperature": 0}


async def ask(client, route, **body):
    reply = await client.post(f"/v1/{route}", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]


@pytest.fixture(scope="module")
def sentencepiece(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("sentencepiece") / "model")
    dated = "{% if dated %}{{ strftime_now('%d %b %Y %H:%M:%S.%f') }}{% endif %}"
    write_sentencepiece(folder, dated + TEMPLATE)
    return folder


async def test_sentencepiece_tokens_keep_their_spaces_and_a_chat_answer_starts_without_one(sentencepiece):
    async with running(sentencepiece) as (client, _):
        words = only(VOCAB["▁b"], 2)
        for prompt, text, tokens, offsets in [
            ("a b c", "a b c b b", ["<s>", "a", " b", " c", " b", " b"], [0, 0, 1, 3, 5, 7]),
            ([1, VOCAB["▁a"]], "<s> a b b", ["<s>", " a", " b", " b"], [0, 3, 5, 7]),
            ([VOCAB["▁a"], VOCAB["▁c"]], "a c b b", ["a", " c", " b", " b"], [0, 1, 3, 5]),
        ]:
            choice = await ask(client, "completions", prompt=prompt, echo=True, logprobs=1, **words)
            scores = choice["logprobs"]
            assert (choice["text"], scores["tokens"], scores["text_offset"]) == (text, tokens, offsets)
            assert all(token in top for token, top in zip(tokens[1:], scores["top_logprobs"][1:], strict=True))

        choice = await ask(client, "chat/completions", messages=HELLO, logprobs=True, return_token_ids=True, **words)
        assert choice["message"]["content"] == AutoTokenizer.from_pretrained(sentencepiece).decode(choice["token_ids"])
        assert [entry["token"] for entry in choice["logprobs"]["content"]] == ["b", " b"]
        begun = [*HELLO, {"role": "assistant", "content": "a"}]
        choice = await ask(client, "chat/completions", messages=begun, continue_final_message=True, **words)
        assert choice["message"]["content"] == " b b"
        # The checkpoint's end token is an ordinary one of this tokenizer.
        spelt = {"structured_outputs": {"choice": [" a b"]}, **only(EOS, 9)}
        choice = await ask(client, "chat/completions", messages=HELLO, **spelt)
        assert choice["message"]["content"] == " a b"

        # Its template ends turns with </s>, which the checkpoint does not list as an end token.
        assert (await ask(client, "chat/completions", messages=HELLO, **only(2)))["finish_reason"] == "stop"
        assert (await ask(client, "completions", prompt="a", **only(2)))["finish_reason"] == "length"


async def test_a_date_in_the_prompt_is_pinned_and_part_of_the_fingerprint(sentencepiece):
    checkpoint, seen = Checkpoint(str(sentencepiece)), {}
    ((_, plan, _),) = lay_out(checkpoint, EngineSettings("cpu", memory="700MiB", max_requests=8), ["decode"])
    worker = DecodeService.load(WorkerOptions(checkpoint, plan, {}))
    with closing(worker.engine):
        async with joined(checkpoint, [worker]) as (first, _):
            for day, dated in product((5, 6, 5), (True, False)):
                router = Router(RouterOptions(checkpoint, {}, ACCESS, chat_date=date(2024, 3, day)), first.fleet)
                body = {"messages": HELLO, "chat_template_kwargs": {"dated": dated}}
                async with client_of(router) as client:
                    prompt = router.tokenizer.decode((await client.post("/tokenize", json=body)).json()["tokens"])
                    reply = (await client.post("/v1/chat/completions", json=body | only(4))).json()
                assert prompt.startswith(f"0{day} Mar 2024 00:00:00.000000" if dated else "<s>")
                assert seen.setdefault(prompt, reply["system_fingerprint"]) == reply["system_fingerprint"]
    assert len(seen) == len(set(seen.values())) == 3


async def test_a_character_over_two_tokens_has_its_bytes_and_offsets_and_a_special_token_stops(tiny):
    async with running(tiny) as (client, _):
        spelt = {"structured_outputs": {"choice": ["éb"]}}
        choice = await ask(client, "chat/completions", messages=HELLO, logprobs=True, top_logprobs=20, **spelt)
        entries = choice["logprobs"]["content"]
        assert [entry["bytes"] for entry in entries[:3]] == [[195], [169], [98]]
        assert all(top["bytes"] is not None for entry in entries for top in entry["top_logprobs"])

        body = {"prompt": "éb", "echo": True, "logprobs": 0, **spelt}
        offsets = [0, 0, 1, 2, 2, 3, 4]
        assert (await ask(client, "completions", **body))["logprobs"]["text_offset"] == offsets
        lines = (await client.post("/v1/completions", json=body | {"stream": True})).text.split("data: ")[1:-1]
        assert [at for line in lines for at in json.loads(line)["choices"][0]["logprobs"]["text_offset"]] == offsets

        choice = await ask(client, "completions", prompt="a", stop=["<|start|>"], return_token_ids=True, **only(START))
        assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [START], "stop")


def test_a_special_token_stops_an_answer_in_process(llm):
    params = SamplingParams(stop=["<|start|><|start|>"], logit_bias={START: 100}, temperature=0)
    (output,) = llm.generate("a", params, progress=False)[0].outputs
    assert (output.text, output.token_ids, output.finish_reason) == ("", [START] * 2, "stop")


async def test_vllms_options_for_the_prompt_and_the_text(tiny):
    async with running(tiny) as (client, _):

        async def complete(prompt="xyz", **fields):
            return await ask(client, "completions", prompt=prompt, return_token_ids=True, **fields)

        assert (await complete(**only(START, 2)))["text"] == ""
        assert (await complete(**only(START, 2), skip_special_tokens=False))["text"] == "<|start|>" * 2

        spelt = {"structured_outputs": {"choice": ["abcd"]}}
        a, b, c, d = (await complete(**spelt))["token_ids"][:4]
        for stop, reason, without, with_it in ({"stop": "bc"}, "bc", "a", "abc"), (
            {"stop_token_ids": [d], "logit_bias": {d: 100}, "structured_outputs": None}, d, "", "d"
        ):  # fmt: skip
            for option in {}, {"include_stop_str_in_output": True}, {"no_stop_trim": True}:
                choice = await complete(**spelt | stop, **option)
                assert (choice["text"], choice["stop_reason"]) == (with_it if option else without, reason)
        assert (await complete(**spelt))["stop_reason"] is None

        scores = (await complete(**only(a, 1), logprobs=0, return_tokens_as_token_ids=True))["logprobs"]
        assert (scores["tokens"], [*scores["top_logprobs"][0]]) == ([f"token_id:{a}"],) * 2

        short = await complete("cd", seed=1)
        assert short["prompt_token_ids"] == [c, d]
        for prompt in "a" * 5000 + "bcd", [a] * 5000 + [b, c, d]:
            assert await complete(prompt, seed=1, truncate_prompt_tokens=2) == short
        assert len((await complete("a" * 5000, truncate_prompt_tokens=-1, max_tokens=2))["prompt_token_ids"]) == 2046
        body = {"messages": HELLO, "return_token_ids": True, "max_tokens": 1, "truncate_prompt_tokens": 5}
        kept = (await client.post("/v1/chat/completions", json=body)).json()["prompt_token_ids"]
        assert kept == (await client.post("/tokenize", json={"messages": HELLO})).json()["tokens"][-5:]

        assert set((await complete(allowed_token_ids=[a, b], temperature=9, seed=1))["token_ids"]) == {a, b}
        banned = await complete(allowed_token_ids=[a, b, c], bad_words=["c", "aa"], temperature=9, seed=1)
        assert (set(banned["text"]), "aa" in banned["text"]) == ({"a", "b"}, False)
