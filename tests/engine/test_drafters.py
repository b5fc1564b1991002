"""Every drafter leaves tokens and logprobs as they are without one. Everything is compared with ==."""

import json
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from ekiden import LLM, SamplingParams
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.engine.drafters import models
from ekiden.kernels.sampling.sample import sample
from ekiden.models.quantize import quantize_checkpoint
from tests.checkpoints import edit_checkpoint, load_reference, random_prompt
from tests.draft_checkpoints import digest
from tests.drafts import drafts_made
from tests.plans import memory_for, plan_for

BY_VLLM = json.loads(Path(__file__).with_name("vllm_drafts.json").read_text())
_SCHEMA = {"type": "array", "items": {"type": "object", "properties": {"a": {"enum": ["xy", 7]}}}, "minItems": 4}
_COMMON = {"max_tokens": 70, "logprobs": 3, "ignore_eos": True}
# When it is hot, the noise that a drafter shares with the target makes even a random one right. A bias of 100 gives
# n-grams something to find.
_HOT = {"temperature": 30, **_COMMON}
REQUESTS = [
    (random_prompt(1, seed=0), SamplingParams(seed=1, temperature=30, max_tokens=70, ignore_eos=True)),
    (random_prompt(60, seed=0), SamplingParams(temperature=0, prompt_logprobs=1, **_COMMON)),
    (random_prompt(127, seed=1), SamplingParams(seed=2, n=2, top_p=0.9, logit_bias={5: 100, 6: 100}, **_COMMON)),
    (random_prompt(470, seed=0), SamplingParams(seed=3, repetition_penalty=9, frequency_penalty=2, **_HOT)),
    (random_prompt(9, seed=2), SamplingParams(seed=4, stop_token_ids=list(range(20, 50)), min_tokens=9, **_HOT)),
    (random_prompt(9, seed=3), SamplingParams(seed=5, stop=["e", "t"], **_HOT)),
    (
        random_prompt(9, seed=4),
        SamplingParams(seed=6, max_tokens=60, temperature=30, structured_outputs={"json": _SCHEMA}),
    ),
    (
        random_prompt(9, seed=5),
        SamplingParams(seed=7, max_tokens=60, temperature=30, structured_outputs={"regex": "(ab|[c-z ]+){9}"}),
    ),
]


def generate(llm, requests=REQUESTS):
    results = llm.generate(*zip(*requests, strict=True), progress=False)
    return [(result.outputs, result.prompt_logprobs) for result in results]


def accepted(llm):
    return llm._engine.counts["draft_tokens_accepted"], llm._engine.counts["draft_tokens"]


@pytest.fixture(scope="module")
def settings(device):
    return {"device": device, "memory": "1GiB" if device == "cpu" else "4GiB", "max_model_len": 640}


@pytest.fixture(scope="module")
def pair(checkpoint, draft_case):
    """Gives a target and its `--draft`, by the name of a case, or by "TARGET by DRAFTER"."""

    def get(name):
        if " by " not in name:
            target, drafter = draft_case(name)
            return target, "mtp" if drafter == target else drafter
        target, drafter = name.split(" by ")
        return checkpoint(target), drafter if drafter == "ngram" else checkpoint(drafter)

    return get


@pytest.mark.parametrize(
    "name",
    [
        "qwen3 by ngram", "nemotron-h by ngram", "mistral-window by ministral", "nemotron-h by llama3-tied",
        "eagle3-original", "eagle3-speculators", "mtp-glm", "mtp-qwen3.5", "gemma4-assistant",
    ],
)  # fmt: skip
def test_drafts_change_no_bit_in_a_batch_in_chunks_from_the_prefix_cache_or_after_preemption(make_llm, pair, name):
    target, draft = pair(name)
    expected = generate(make_llm(target, draft="none"))
    llm = make_llm(target, draft=draft, draft_tokens=3, max_step_tokens=50)
    assert generate(llm) == expected
    assert generate(llm, REQUESTS[2:3]) == expected[2:3]
    group = llm._engine.scheduler.kv_cache.groups[0]
    group.pool.allocate(group.pool.available - 3)
    group._unclaimed = 3  # A sliding window admits by its own count.
    assert generate(llm, REQUESTS[:2]) == expected[:2]
    right, drafted = accepted(llm)
    assert 20 < right < drafted
    assert min(llm._engine.counts[name] for name in ("preemptions", "prefix_hit_tokens")) > 0


@pytest.mark.parametrize("name", ["qwen3", "deepseek-v3", "ministral"])
def test_a_model_that_drafts_for_itself_is_always_right_even_after_steps_without_drafts(make_llm, checkpoint, name):
    model = checkpoint(name)
    llm = make_llm(model, draft=checkpoint(name), draft_tokens=5, max_step_tokens=23)
    requests = [(random_prompt(length), SamplingParams(seed=1, top_k=9, **_COMMON)) for length in (3, 200, 62, 200)]
    assert generate(llm, requests) == generate(make_llm(model, draft="none"), requests)
    right, drafted = accepted(llm)
    assert right == drafted > 100


@pytest.mark.parametrize("name", ["qwen3 by ngram", "qwen3 by llama3-tied", "eagle3-original", "mtp-deepseek-v32"])
def test_a_step_that_is_prepared_beside_drafts_has_the_bits_and_drafts_of_one_that_waits(make_llm, pair, name):
    target, draft = pair(name)
    requests = [
        (random_prompt(length, 0), SamplingParams(seed=1, temperature=30, max_tokens=40, ignore_eos=True))
        for length in (2, 50, 490)
    ]
    requests.append(REQUESTS[2])
    expected, drafts = generate(make_llm(target, draft="none"), requests), []
    for overlap in False, True:
        llm = make_llm(target, draft=draft, draft_tokens=3)
        scheduler, inputs = llm._engine.scheduler, llm._engine.runner.inputs
        scheduler.limits = replace(scheduler.limits, drafts=scheduler.limits.drafts._replace(overlap=overlap))
        inputs._copy_moved_back = moved_back = Mock(wraps=inputs._copy_moved_back)
        with drafts_made() as made:
            assert generate(llm, requests) == expected
        assert (moved_back.call_count > 10) is overlap
        drafts.append({context: own[:3] for context, own in made.items() if len(own) >= 3})
    assert len(common := drafts[0].keys() & drafts[1].keys()) > 30
    assert all(drafts[0][context] == drafts[1][context] for context in common)


@pytest.mark.parametrize(
    ("name", "overlap"),
    [
        ("qwen3 by ngram", True),
        ("qwen3 by ministral", False),
        ("ministral by ngram", False),
        ("nemotron-h by ngram", False),
    ],
)
def test_steps_wait_for_drafts_under_windows_and_recurrent_state(pair, name, overlap):
    target, draft = pair(name)
    assert plan_for(target, device="cpu", draft=draft).scheduler_limits.drafts.overlap is overlap


def test_they_also_wait_under_data_parallel_attention_on_one_rank(checkpoint):
    plan = plan_for(checkpoint("glm"), device="cpu", enable_expert_parallel=True)
    assert (plan.budget.layout.by_request, plan.scheduler_limits.drafts.overlap) == (True, False)


@pytest.mark.parametrize("name", ["eagle3-original", "mtp-deepseek-v32"])
def test_a_heads_drafts_depend_only_on_the_context(make_llm, pair, name):
    target, draft = pair(name)
    request = [(random_prompt(150, seed=0), SamplingParams(seed=1, temperature=3, max_tokens=60, ignore_eos=True))]
    with drafts_made() as expected:
        generate(make_llm(target, draft=draft, draft_tokens=3), request)
    llm = make_llm(target, draft=draft, draft_tokens=3, max_step_tokens=17)
    for _ in "cold", "cached":
        with drafts_made() as drafts:
            generate(llm, [REQUESTS[3], *request])
        common = [context for context in expected if len(drafts.get(context, ())) == len(expected[context]) == 3]
        assert len(common) > 5
        assert [drafts[context] for context in common] == [expected[context] for context in common]


@pytest.mark.parametrize("name", BY_VLLM["cases"])
def test_a_head_makes_the_drafts_of_vllm_with_the_same_logprobs(make_llm, pair, draft_case, monkeypatch, name):
    """benchmarks/vllm_drafts.py has recorded them. After GLM's first, it reuses that one's choice of keys."""
    case, compared, logprobs = BY_VLLM["cases"][name], 1 if name == "mtp-glm" else 3, {}
    assert list(map(digest, draft_case(name))) == list(case["digests"].values())

    def watched_sample(logits, draws):
        logprobs.setdefault(int(draws.positions[0]), []).append(float(logits[0].log_softmax(0).max()))
        return sample(logits, draws)

    target, draft = pair(name)
    llm = make_llm(target, draft=draft, draft_tokens=3, dtype="float32", eager=True, max_step_tokens=64)
    monkeypatch.setattr(models, "sample", watched_sample)
    for prompt, run in zip(BY_VLLM["prompts"], case["runs"], strict=True):
        logprobs.clear()
        with drafts_made() as drafts:
            ((outputs, _),) = generate(llm, [(prompt, SamplingParams(temperature=0, max_tokens=22, ignore_eos=True))])
        assert outputs[0].token_ids[:16] == run["generated"]
        steps = [step for step in run["steps"] if step["context"] < len(prompt) + 16]
        assert len(steps) > 10
        for step in steps:
            context = step["context"]
            assert drafts[tuple((prompt + run["generated"])[:context])][:compared] == step["drafts"][:compared]
            ours = [logprobs[context + depth].pop(0) for depth in range(3)]
            assert ours[:compared] == pytest.approx(step["logprobs"][:compared], abs=1e-3)


@torch.no_grad()
def test_qwens_mtp_layer_drafts_as_transformers_layer_does_in_vllms_equations(make_llm, pair):
    model, prompt = pair("mtp-qwen3.5")[0], random_prompt(70, seed=0)
    with drafts_made() as drafts:
        llm = make_llm(model, draft_tokens=3, dtype="float32")
        generate(llm, [(prompt, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))])
    target, tensors = load_reference(model), load_file(model / "model.safetensors")
    layer = deepcopy(target.model.layers[1])
    layer.load_state_dict({name: tensors[f"mtp.layers.0.{name}"] for name in layer.state_dict()})

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + tensors[f"mtp.{name}.weight"], 1e-6)

    assert len(drafts) > 5
    for context, made in drafts.items():
        tokens, hidden = list(context), target.model(torch.tensor([context[:-1]])).last_hidden_state
        for _ in made:
            embeddings = norm(target.model.embed_tokens(torch.tensor([tokens[1:]])), "pre_fc_norm_embedding")
            x = torch.cat([embeddings, norm(hidden, "pre_fc_norm_hidden")], dim=-1) @ tensors["mtp.fc.weight"].T
            last = norm(layer(x, target.model.rotary_emb(x, torch.arange(x.shape[1])[None, None]))[:, -1:], "norm")
            tokens, hidden = [*tokens, int(target.lm_head(last).argmax())], torch.cat([hidden, last], dim=1)
        assert tokens[len(context) :] == made


@torch.no_grad()
def test_gemma_4s_assistant_drafts_as_in_transformers(make_llm, pair):
    folder, draft = pair("gemma4-assistant")
    with drafts_made() as drafts:
        llm = make_llm(folder, draft=draft, draft_tokens=3, dtype="float32")
        generate(llm, [(random_prompt(60, seed=0), SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))])
    target, assistant = load_reference(folder), load_reference(draft)
    assert len(drafts) > 3
    for context, made in drafts.items():
        out = target.model(torch.tensor([context[:-1]]), return_shared_kv_states=True)
        shared = dict(out.shared_kv_states)
        shared["sliding_attention"] = [
            part[:, :, -target.config.sliding_window :] for part in shared["sliding_attention"]
        ]
        hidden, tokens, place = out.last_hidden_state[:, -1:], [context[-1]], torch.tensor([[len(context) - 1]])
        for _ in made:
            inputs = torch.cat([target.model.embed_tokens(torch.tensor([tokens[-1:]])), hidden], dim=-1)
            step = assistant(inputs_embeds=inputs, position_ids=place, shared_kv_states=shared)
            hidden, tokens = step.last_hidden_state, [*tokens, int(step.logits.argmax())]
        assert tokens[1:] == made


def test_the_default_drafts_by_what_it_measures_and_changes_no_bit(make_llm, tiny):
    llm, requests = make_llm(tiny), [([5, 6, 7] * 9, replace(REQUESTS[1][1], logit_bias={5: 100})), *REQUESTS]
    expected = generate(make_llm(tiny, draft="none"), requests)
    assert [generate(llm, [request])[0] for request in requests] == expected
    assert llm._engine.plan.draft == "ngram"
    assert accepted(llm)[0]


def test_a_quantised_target_with_an_fp8_cache_keeps_its_mtp_layer_and_its_bits(make_llm, pair, tmp_path):
    quantize_checkpoint(Checkpoint(str(pair("mtp-deepseek-v3")[0])), model := tmp_path / "fp8", "fp8", "cpu")
    llm = make_llm(model, draft_tokens=2, kv_cache_dtype="fp8")
    assert generate(llm, REQUESTS[:3]) == generate(make_llm(model, draft="none", kv_cache_dtype="fp8"), REQUESTS[:3])
    assert llm._engine.plan.draft == "mtp"
    assert accepted(llm)[0]


def test_a_head_in_pytorchs_file_drafts_as_in_safetensors(make_llm, pair, tmp_path):
    target, head = pair("eagle3-original")
    (tmp_path / "config.json").write_text((head / "config.json").read_text())
    torch.save(load_file(head / "model.safetensors"), tmp_path / "pytorch_model.bin")
    made = []
    for folder in head, tmp_path:
        with drafts_made() as drafts:
            generate(make_llm(target, draft=folder, draft_tokens=2), REQUESTS[:1])
        made.append(drafts)
    assert made[0] == made[1] != {}
    torch.save({"fc.weight": Checkpoint}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="holds more than tensors"):
        plan_for(target, draft=tmp_path)


def test_auto_takes_the_mtp_layer_unless_it_is_missing_or_the_context_would_not_fit(pair, tmp_path, caplog):
    model, limits = pair("mtp-deepseek-v3")[0], {"device": "cpu", "max_model_len": 640}
    plan, plain = plan_for(model, **limits), plan_for(model, draft="none", **limits)
    assert plan.draft == "mtp"
    assert plan.budget.layout.without_drafter == plain.budget.layout != plan.budget.layout
    assert (
        plan.budget.reserve_bytes > plain.budget.reserve_bytes + plan.draft_weights_bytes > plain.budget.reserve_bytes
    )
    assert not caplog.text

    tight = limits | {"memory": memory_for(model, 10, draft="ngram", **limits)}
    stripped = edit_checkpoint(model.parent / "plain", tmp_path / "stripped", num_nextn_predict_layers=1)
    partial = edit_checkpoint(model, tmp_path / "partial", lambda tensors: tensors.pop(max(filter(_is_enorm, tensors))))
    for folder, flags, cause in (model, tight, "of memory"), (stripped, limits, "without"), (partial, limits, "enorm"):
        assert plan_for(folder, **flags).draft == "ngram"
        assert cause in caplog.records[-1].getMessage()
        with pytest.raises(StartupError, match=cause):
            plan_for(folder, draft="mtp", **flags)


def _is_enorm(name):
    return ".enorm." in name


def test_a_drafter_that_cannot_serve_is_refused_with_the_cause(pair, checkpoint, tiny, tmp_path):
    head, other = pair("eagle3-speculators")[1], edit_checkpoint(tiny, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["another"] = 9999
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    narrow = edit_checkpoint(head, tmp_path / "narrow", target_hidden_size=32)
    odd = edit_checkpoint(tiny, tmp_path / "odd", num_attention_heads=3, num_key_value_heads=3)
    (edit_checkpoint(tiny, tmp_path / "eagle1") / "tokenizer.json").unlink()
    for flags, cause in [
        ({"draft": tmp_path / "eagle1"}, "EAGLE-1 and 2 are not supported"),
        ({"draft": "mtp"}, "has no MTP layer"),
        ({"draft": "eagle"}, "must be auto, none, ngram, mtp, a folder"),
        ({"draft": other}, "their vocabularies differ"),
        ({"draft": checkpoint("nemotron-h")}, "recurrent layers"),
        ({"draft": head}, r"reads the layers \[1, 3, 6\]"),
        ({"draft": narrow}, "a model of width 32"),
        ({"draft": pair("gemma4-assistant")[1]}, "assistant cannot draft: a layer is to read"),
        ({"draft": odd, "tp": 2}, "odd cannot draft: --tp is 2, .* of 3$"),
        ({"draft": tiny, "memory": "1MiB"}, "The drafter takes .* of the reserve"),
        ({"draft_tokens": 2.5}, "a whole number"),
        ({"draft_tokens": 0}, "give --draft none"),
        ({"draft_tokens": 16}, "from 1 to 15"),
    ]:
        with pytest.raises(StartupError, match=cause):
            LLM(tiny, device="cpu", **flags)
