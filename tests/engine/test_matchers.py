"""Grammars are compiled beside the steps, on every rank."""

import asyncio
import threading

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits

from ekiden import LLM, SamplingParams
from ekiden.core import grammars
from ekiden.core.checkpoint import Checkpoint
from ekiden.engine import grammar_bitmasks
from ekiden.scheduler.sequence import Sequence
from tests.in_one_loop import running, until
from tests.servers import bits


def test_a_follower_has_compiled_a_grammar_before_it_gets_a_step_with_it(tiny, monkeypatch):
    with LLM(tiny, device="cpu", memory="700MiB", tp=2) as llm:
        ask, calls, ready = llm._engine.followers.ask, [], []

        def watched(method, **arguments):
            if method == "step":
                ready.append(calls[0][0] == "prepare" and all(reply.done() for reply in calls[0][1]))
            calls.append((arguments.get("call", method), replies := ask(method, **arguments)))
            return replies

        monkeypatch.setattr(llm._engine.followers, "ask", watched)
        (result,) = llm.generate(["a"], SamplingParams(structured_outputs={"regex": "[a-c]{5}"}), progress=False)
        assert (len(result.outputs[0].text), set(ready)) == (5, {True})
        llm._engine._launcher.submit(int).result()
        assert "forget" in dict(calls)


async def test_neither_compiling_nor_a_slow_mask_holds_up_another_stream(tiny, monkeypatch):
    gates = {"compile": threading.Event(), "mask": threading.Event()}
    gates["mask"].set()

    def compile_(tokenizer, grammar, **options):
        assert "held" not in grammar or gates["compile"].wait(60)
        return LLMatcher(tokenizer, grammar, **options)

    def mask_later(function):
        return in_new_thread(lambda: (function.__name__ != "is_slow" or gates["mask"].wait(60)) and function())

    in_new_thread = grammar_bitmasks.in_new_thread
    monkeypatch.setattr(grammars, "LLMatcher", compile_)
    monkeypatch.setattr(grammar_bitmasks, "in_new_thread", mask_later)
    async with running(tiny) as (client, workers):
        decode, _ = workers["decode"]

        async def ask(regex):
            body = {"prompt": "a", "seed": 0, "max_tokens": 60, "logprobs": 0, "return_token_ids": True, "n": 2}
            reply = await client.post("/v1/completions", json=body | {"guided_regex": regex})
            return list(map(bits, reply.raise_for_status().json()["choices"]))

        held = asyncio.create_task(ask("held[a-z]{50}"))
        await until(lambda: decode.engine.runner.bitmasks._matchers)
        await ask("[a-z]{50}")
        assert not held.done()
        gates["compile"].set()
        expected = await held

        gates["mask"].clear()
        monkeypatch.setattr(grammar_bitmasks, "SLOW_MASK_SECONDS", -1)
        held = asyncio.create_task(ask("held[a-z]{50}"))
        await until(lambda: [one.masked_length for one in decode.engine.scheduler.running] == [0, 0])
        await ask(None)
        assert not held.done()
        gates["mask"].set()
        assert await held == expected
        assert decode.status().counts["masks_made_ahead"] > 80
        await until(lambda: not decode.engine.runner.bitmasks._matchers)


def test_a_matcher_that_outgrows_its_lexer_harms_no_other_of_its_grammar(tiny, monkeypatch):
    monkeypatch.setattr(grammars, "_LIMITS", LLParserLimits(max_lexer_states=100))
    maker, grammar = grammars.Grammars(Checkpoint(str(tiny)), 259), "start: /a{0,5000}/"
    under_way, long = maker.matcher(grammar), maker.matcher(grammar)
    (token,) = maker.tokenizer.tokenize_str("a")
    for _ in range(200):
        long.consume_token(token)
        long.compute_bitmask()
    under_way.consume_token(token)
    under_way.compute_bitmask()
    assert [matcher.is_error() for matcher in (long, under_way, maker.matcher(grammar))] == [True, False, False]


def test_rejected_drafts_cannot_make_a_grammar_outgrow_its_lexer(tiny, monkeypatch):
    """The drafter always proposes the next 15 letters of a path that the answer never takes."""
    monkeypatch.setattr(grammars, "_LIMITS", LLParserLimits(max_lexer_states=100))
    maker = grammars.Grammars(Checkpoint(str(tiny)), 259)
    bitmasks, (a, b) = grammar_bitmasks.GrammarBitmasks(maker, 259, has_drafts=True), maker.tokenizer.tokenize_str("ab")
    paths = "|".join(f"b{{{count}}}a{{20}}{chr(100 + count)}" for count in range(9))
    bitmasks.prepare(1, f"start: /{paths}/", []).result()
    bitmasks.join(Sequence([], 0, row=0, matcher_id=1))
    for _ in range(8):
        bitmasks.expect(torch.full((16,), a))
        assert bitmasks.masks([0] * 16)[1] == []
        bitmasks.advance(torch.full((16,), b))
    assert bitmasks._grammar(1).scout is None, "it has outgrown its own"


def test_a_mask_that_was_made_ahead_is_not_made_again_in_the_step(tiny, monkeypatch):
    maker = grammars.Grammars(Checkpoint(str(tiny)), 259)
    bitmasks = grammar_bitmasks.GrammarBitmasks(maker, 259, has_drafts=False)
    bitmasks.prepare(1, f'start: "ab{"c" * 2**14}"', []).result()
    bitmasks.join(Sequence([], 0, row=0, matcher_id=1))
    monkeypatch.delattr(grammar_bitmasks, "fill_next_token_bitmask_par")
    for token in maker.tokenizer.tokenize_str("abc"):
        assert np.unpackbits(bitmasks.masks([0])[0], bitorder="little").nonzero()[0].tolist() == [token]
        bitmasks.advance(torch.tensor([token]))
        bitmasks.mask_ahead(1).result()
