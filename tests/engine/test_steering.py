"""Biases, bans and grammars in the sampler."""

import json
import re
import shutil

import jsonschema
import pytest
import torch

from ekiden import LLM, InvalidRequestError, SamplingParams
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.grammars import Grammars
from tests.checkpoints import load_reference, random_prompt
from tests.plans import memory_for

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "legs": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["name", "legs"],
    "additionalProperties": False,
}
TOO_WIDE_LATER = "start: /[ab]{5}/ (" + " | ".join(f'/[cd]/ "{index}"' for index in range(8300)) + ")"
STRUCTURES = [
    ({"json": SCHEMA}, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    ({"json": json.dumps(SCHEMA)}, lambda text: json.loads(text).keys() == {"name", "legs"}),
    ({"regex": r"\d{3}/[a-c駅]{200}"}, lambda text: re.fullmatch(r"[0-9]{3}/[a-c駅]{200}", text)),
    ({"choice": ['"yes"\n', "駅\\伝"]}, lambda text: text in ('"yes"\n', "駅\\伝")),
    ({"grammar": 'start: "(" start ")" | "x"'}, lambda text: text.count("(") == text.count(")") and "x" in text),
    ({"grammar": 'root ::= "a" | "b" [c-e]'}, lambda text: re.fullmatch("a|b[c-e]", text)),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def tight(request, tiny):
    """Its pool is so small that sequences are preempted."""
    settings = {
        "device": request.param,
        "dtype": "float32" if request.param == "cpu" else "auto",
        "max_step_tokens": 100,
        "draft_tokens": 2,  # Or its steps would depend on their times.
    }
    with LLM(tiny, memory=memory_for(tiny, 30, **settings), **settings) as made:
        yield made


def answers(llm, prompts, params):
    return [result.outputs[0] for result in llm.generate(prompts, params, progress=False)]


def test_answers_keep_to_their_grammar_with_the_same_bits_in_any_batch(tight):
    others = [{}, {"logit_bias": {70: 5}}, {"frequency_penalty": 1, "top_k": 40, "top_p": 0.9}, {"temperature": 0}]
    structures = [*STRUCTURES, (None, lambda text: True)] * 7
    params = [
        SamplingParams(
            seed=seed,
            max_tokens=700 if structure else 200,
            logprobs=1,
            structured_outputs=structure,
            **others[seed % 4],
        )
        for seed, (structure, _) in enumerate(structures)
    ]
    prompts = [random_prompt(50, seed) for seed in range(len(params))]
    together = answers(tight, prompts, params)
    assert tight._engine.scheduler.preemptions
    for answer, (structure, is_valid) in zip(together, structures, strict=True):
        assert answer.finish_reason == "stop" or not structure
        assert is_valid(answer.text), answer.text
    assert [
        answers(tight, [prompt], options)[0] for prompt, options in zip(prompts[-7:], params[-7:], strict=True)
    ] == together[-7:]


def test_a_grammar_chooses_the_likeliest_allowed_token(llm, tiny):
    prompt, allowed = random_prompt(20, 0), llm._tokenizer.encode("abcdef", 99)
    (answer,) = answers(llm, [prompt], SamplingParams(temperature=0, structured_outputs={"regex": "[a-f]{12}"}))
    with torch.no_grad():
        logits = load_reference(tiny)(torch.tensor([prompt + answer.token_ids])).logits[0, 19:31]
    assert answer.token_ids[:12] == [allowed[index] for index in logits[:, allowed].argmax(1)]


def test_biases_are_added_to_the_logits(llm, tiny):
    prompt, biases = random_prompt(20, 1), {token: (token % 7 - 3) * 2.0 for token in range(250)}
    (answer,) = answers(llm, [prompt], SamplingParams(temperature=0, logit_bias=biases, ignore_eos=True))
    with torch.no_grad():
        logits = load_reference(tiny)(torch.tensor([prompt + answer.token_ids])).logits[0, 19:-1]
    assert answer.token_ids != logits.argmax(1).tolist()
    logits[:, :250] += torch.tensor(list(biases.values()))
    assert answer.token_ids == logits.argmax(1).tolist()


def test_bans_hold_with_the_same_bits_in_any_batch(tight):
    allowed, words = tight._tokenizer.encode("abcd", 99), ["d", "ab", "cac"]
    bans = [{"allowed_token_ids": allowed, "bad_words": words}, {"bad_words": words, "regex": True}, {}] * 6
    params = [
        SamplingParams(
            seed=seed, max_tokens=150, temperature=5, allowed_token_ids=ban.get("allowed_token_ids"),
            bad_words=ban.get("bad_words"), structured_outputs={"regex": "[a-d]{150}"} if "regex" in ban else None,
        )
        for seed, ban in enumerate(bans)
    ]  # fmt: skip
    prompts, preempted = [random_prompt(100, seed) for seed in range(len(params))], tight._engine.scheduler.preemptions
    together = answers(tight, prompts, params)
    assert tight._engine.scheduler.preemptions > preempted
    for answer in (answer for answer, ban in zip(together, bans, strict=True) if ban):
        assert (set(answer.text), len(answer.text)) == ({"a", "b", "c"}, 150)
        assert not any(word in answer.text for word in words)
    assert [answers(tight, [prompts[index]], params[index])[0] for index in (-3, -2, -1)] == together[-3:]


def test_a_bad_word_costs_only_its_last_token(llm):
    prompt, (a, b) = random_prompt(20, 2), llm._tokenizer.encode("ab", 99)
    params = SamplingParams(temperature=0, allowed_token_ids=[a, b], logit_bias={a: 100}, bad_words=["aaa"])
    assert answers(llm, [[*prompt, a, a]], params)[0].text == ("aab" * 6)[:16], "and the prompt does not count"


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"structured_outputs": {"regex": "xab"}, "bad_words": ["ab"]}, "bad_words and allowed_token_ids"),
        ({"allowed_token_ids": [64], "bad_words": ["aa"]}, "allowed_token_ids: must leave a token"),
        ({"allowed_token_ids": [259]}, "allowed_token_ids: token id 259"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs: "),
        ({"structured_outputs": {"grammar": TOO_WIDE_LATER}}, "too complex"),
        ({"structured_outputs": {"regex": "a"}, "min_tokens": 2}, "min_tokens: cannot go with a grammar"),
        (
            {"structured_outputs": {"grammar": 'start: "a" /[ab]{0,9}c/ endless\nendless: "b" endless'}},
            "structured_outputs",
        ),
    ],
)
def test_steering_that_cannot_be_followed_is_an_error(llm, fields, problem):
    with pytest.raises(InvalidRequestError, match=problem):
        answers(llm, ["a"], SamplingParams(max_tokens=200, **fields))
    assert answers(llm, ["a"], SamplingParams())


def test_preparing_reads_the_tokenizer_once_and_survives_one_that_llguidance_cannot_take(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (usable := Grammars(Checkpoint(str(folder)), 259)).prepare()
    spelling = json.loads((folder / "tokenizer.json").read_text())
    spelling["model"]["vocab"]["a" * 1100] = spelling["model"]["vocab"].pop("~")
    (folder / "tokenizer.json").write_text(json.dumps(spelling))
    assert not usable.matcher('start: "a"').is_error()

    (unusable := Grammars(Checkpoint(str(folder)), 259)).prepare()
    with pytest.raises(InvalidRequestError, match="does not work with grammars"):
        unusable.matcher('start: "a"')
