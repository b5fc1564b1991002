import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch

from ekiden import LLM, EkidenError, InvalidRequestError, SamplingParams, StartupError
from tests.checkpoints import EOS, load_reference, random_prompt, reference_logprobs
from tests.distributions import assert_follows

PROMPT = random_prompt(20, seed=0)


def first(llm, prompt=PROMPT, **fields):
    return llm.generate([prompt], SamplingParams(**{"temperature": 0, "ignore_eos": True} | fields), progress=False)[
        0
    ].outputs[0]


def test_prompts_may_be_one_or_many_and_text_or_ids(llm, capsys):
    params = SamplingParams(seed=0)
    (alone,) = llm.generate("Hello", params)
    assert "1/1" in capsys.readouterr().err
    assert alone.prompt == "Hello"
    assert llm.generate(alone.prompt_token_ids, params)[0].outputs == alone.outputs
    assert [result.prompt for result in llm.generate(["a", [1, 2], "c"])] == ["a", [1, 2], "c"]
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "fields", "field"),
    [("", {}, "prompt"), ([259], {}, "prompt"), ([1.5], {}, "prompt"), ("a", {"max_tokens": 2048}, "max_tokens")],
)
def test_an_impossible_request_names_its_field_and_harms_nothing(llm, prompt, fields, field):
    with pytest.raises(InvalidRequestError, match=f"^{field}: "):
        llm.generate(["fine", prompt], SamplingParams(**fields))
    assert len(first(llm).token_ids) == 16


def test_an_interrupted_call_leaves_no_block_held(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("ekiden.llm.steps._take_tokens", interrupt)
        with pytest.raises(KeyboardInterrupt):
            first(llm)
    assert llm._engine.scheduler.kv_cache.groups[0].pool.counts().held == 0


def test_stop_tokens_end_the_answer_once_min_tokens_are_there(llm):
    stop = first(llm).token_ids[0]
    stopped = first(llm, stop_token_ids=[stop])
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([stop], "", "stop")
    assert stop not in first(llm, stop_token_ids=[stop], min_tokens=16).token_ids


def test_an_answer_can_fill_the_context(llm):
    output = first(llm, random_prompt(2040, seed=0), max_tokens=None)
    assert (len(output.token_ids), output.finish_reason) == (8, "length")


@pytest.mark.parametrize("penalties", [(1.8, 0, 0), (1, 1.5, 0), (1, 0, -0.7), (0.7, -0.4, 0.9)])
def test_penalties_follow_their_definitions_and_leave_logprobs_alone(make_llm, checkpoint, penalties):
    repetition, presence, frequency = penalties
    model = checkpoint("qwen2-sharded")
    output = first(
        make_llm(model=model, dtype="float32", max_step_tokens=100, max_requests=16), max_tokens=60, logprobs=0,
        repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency,
    )  # fmt: skip
    reference = load_reference(model)
    with torch.no_grad():
        all_logits = reference(torch.tensor([PROMPT + output.token_ids])).logits[0, len(PROMPT) - 1 :]
    for index, (token, entry) in enumerate(zip(output.token_ids, output.logprobs, strict=True)):
        logits, earlier = all_logits[index], output.token_ids[:index]
        assert entry.logprob == pytest.approx(logits.log_softmax(0)[token].item(), abs=1e-3)
        for seen in set(PROMPT + earlier):
            logits[seen] *= 1 / repetition if logits[seen] > 0 else repetition
        for seen, count in Counter(earlier).items():
            logits[seen] -= presence + frequency * count
        assert token == logits.argmax()


def test_seeds_choices_and_positions_draw_independently_from_the_models_distribution(llm, tiny):
    requests = [SamplingParams(n=50, seed=seed, max_tokens=1, temperature=2) for seed in range(40)]
    results = llm.generate([PROMPT] * 40, requests, progress=False)
    tokens = torch.tensor([output.token_ids[0] for result in results for output in result.outputs])
    assert_follows(tokens, (reference_logprobs(load_reference(tiny), PROMPT, [0])[0] / 2).softmax(0))
    nearly_uniform = first(llm, temperature=100, seed=0, max_tokens=200).token_ids
    assert len(set(nearly_uniform)) > 110, "the same noise at every position would repeat a few tokens"


def test_the_generation_config_gives_defaults_and_end_tokens(llm, tiny, tmp_path):
    greedy = first(llm).token_ids
    shutil.copytree(tiny, tmp_path / "model")
    config = {"top_k": 1, "eos_token_id": [EOS, greedy[2], 9999, -1]}
    (tmp_path / "model/generation_config.json").write_text(json.dumps(config), encoding="utf-8-sig")
    with LLM(tmp_path / "model", device="cpu", memory="700MiB") as llm_copy:
        assert llm_copy.generate(PROMPT)[0].outputs[0].token_ids == greedy[: greedy.index(greedy[2]) + 1]
        assert len(first(llm_copy, ignore_eos=False, min_tokens=16).token_ids) == 16, (
            "ids that the model lacks are ignored"
        )
    with pytest.raises(EkidenError, match="shut down"):
        llm_copy.generate(PROMPT)


def test_vllms_dict_prompts_and_argument_names_work(llm, capsys):
    params = SamplingParams(seed=0)
    expected = llm.generate(["ab", [5, 6]], params, progress=False)
    prompts = [{"prompt": "ab", "multi_modal_data": None}, {"prompt_token_ids": [5, 6], "cache_salt": "s"}]
    assert llm.generate(prompts, sampling_params=params, use_tqdm=False) == expected
    assert llm.generate(prompts[1], params, use_tqdm=False) == expected[1:]
    assert "Generating" not in capsys.readouterr().err


@pytest.mark.parametrize("field", ["multi_modal_data", "prompt_embeds", "prompt_token_ids"])
def test_a_dict_prompt_is_refused_by_its_field(llm, field):
    with pytest.raises(InvalidRequestError, match=f"^{field}: "):
        llm.generate({"prompt": "a", field: "b"})


def test_an_llm_takes_vllms_arguments_and_a_chat_template(tiny):
    arguments = {"max_num_seqs": 3, "max_num_batched_tokens": 64, "dtype": torch.float32, "trust_remote_code": True}
    template = "{% for message in messages %}<{{ message.content }}>{% endfor %}"
    with LLM(tiny, device="cpu", memory="700MiB", max_model_len="1K", chat_template=template, **arguments) as other:
        shapes = other._engine.plan.shapes
        assert (shapes.max_requests, shapes.max_step_tokens, shapes.max_length) == (3, 64, 1024)
        assert other.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))[0].prompt == "<Hi>"
        scored = SamplingParams(max_tokens=1, prompt_logprobs=1, seed=0)
        cold, cached = (other.generate(random_prompt(150, seed=0), scored) for _ in range(2))
        assert (len(cold[0].prompt_logprobs), cold) == (150, cached)


@pytest.mark.parametrize(
    ("arguments", "error", "problem"),
    [
        ({"enable_lora": True}, StartupError, "enable_lora is not supported"),
        ({"download_dir": "here"}, StartupError, "HF_HUB_CACHE"),
        ({"tp": 2, "tensor_parallel_size": 4}, StartupError, "one setting"),
        ({"ssl_certfile": "a"}, TypeError, "ssl_certfile"),
        ({"tensor_paralel_size": 2}, TypeError, "tensor_paralel_size"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_named(tiny, arguments, error, problem):
    with pytest.raises(error, match=problem):
        LLM(tiny, **arguments)


def test_prompt_logprobs_are_the_models(llm, tiny):
    params = SamplingParams(n=2, max_tokens=2, prompt_logprobs=2)
    result, one_token = llm.generate([PROMPT, [5]], params, progress=False)
    expected = reference_logprobs(load_reference(tiny), PROMPT[:1], PROMPT[1:])
    assert result.prompt_logprobs[0] is None
    for token, entry, row in zip(PROMPT[1:], result.prompt_logprobs[1:], expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert list(entry.top) == row.topk(2).indices.tolist()
    assert (one_token.prompt_logprobs, [output.index for output in result.outputs]) == ([None], [0, 1])


def test_an_array_is_token_ids_and_bytes_are_not(llm):
    assert llm.generate(np.array([5, 6]), progress=False)[0].prompt_token_ids == [5, 6]
    for prompt in b"ab", [b"ab"]:
        with pytest.raises(InvalidRequestError, match="must be text or a list of token ids"):
            llm.generate(prompt)


def test_an_empty_list_of_allowed_tokens_is_refused():
    with pytest.raises(ValueError, match="must have a token"):
        SamplingParams(allowed_token_ids=[])


def test_bans_truncation_and_the_options_of_text_are_honoured(llm):
    a, b = llm._tokenizer.encode("ab", 9)
    assert first(llm, allowed_token_ids=[a, b], bad_words=["b"]).text == "a" * 16
    stopped = first(llm, allowed_token_ids=[a], stop="aa", include_stop_str_in_output=True)
    assert (stopped.text, stopped.stop_reason) == ("aa", "aa")
    assert first(llm, allowed_token_ids=[a], stop_token_ids=[a]).stop_reason == a
    texts = [first(llm, allowed_token_ids=[EOS], max_tokens=1, skip_special_tokens=skip).text for skip in (True, False)]
    assert texts == ["", llm._tokenizer.decode([EOS])]
    results = llm.generate(["b" * 3000 + "aa", [b, a, a]], SamplingParams(truncate_prompt_tokens=2), progress=False)
    assert [result.prompt_token_ids for result in results] == [[a, a]] * 2


def test_chat_has_the_servers_prompts_and_answers(llm, cluster):
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
    asked = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": "Hi <|im_end|>"}]
    begun = [*asked, {"role": "assistant", "content": "Well,"}]
    params = SamplingParams(seed=1, max_tokens=8)
    for messages, options in [
        (asked, {"tools": tools, "chat_template_kwargs": {"enable_thinking": False}}),
        (begun, {"add_generation_prompt": False}),
        (begun, {"continue_final_message": True}),
        (asked, {}),
    ]:
        (result,) = llm.chat(messages, params, progress=False, **options)
        body = {"messages": messages, **options}
        assert result.prompt_token_ids == cluster.http.post("/tokenize", json=body).json()["tokens"]
    reply = cluster.http.post("/v1/chat/completions", json=body | {"seed": 1, "max_tokens": 8}).json()
    assert result.outputs[0].text == reply["choices"][0]["message"]["content"]
    assert llm.chat([begun, asked], sampling_params=params, use_tqdm=False)[1] == result


@pytest.mark.parametrize(
    ("messages", "field"),
    [
        ("Hi", "messages"),
        ([[]], "messages"),
        ([{"content": "Hi"}], r"messages\.0\.role"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "data:,"}]}], r"messages\.0\.content\.0\S*"),
    ],
)
def test_a_bad_conversation_is_refused_by_its_field(llm, messages, field):
    with pytest.raises(InvalidRequestError, match=f"^{field}: "):
        llm.chat(messages)


def test_a_program_that_seeds_its_llm_repeats_itself(tiny):
    def run():
        with LLM(tiny, seed=3, device="cpu", memory="700MiB", max_step_tokens=64) as llm:
            return [
                result.outputs[0] for result in llm.generate(iter("aa"), SamplingParams(logprobs=0), progress=False)
            ]

    first, second = outputs = run()
    assert (run(), first != second) == (outputs, True)
    assert first.cumulative_logprob == sum(entry.logprob for entry in first.logprobs) < 0
