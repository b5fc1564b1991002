"""A folder means what it means to transformers, or is refused at start by its cause."""

import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from ekiden import LLM, SamplingParams, StartupError
from ekiden.core.checkpoint import Checkpoint
from ekiden.models.quantize import quantize_checkpoint
from ekiden.models.registry import build_model
from ekiden.models.weights import Weights
from tests.checkpoints import EOS, assert_float32_agrees, edit_checkpoint, load_reference, random_prompt

PROMPT = random_prompt(20, seed=0)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def start(model, device="cpu", **settings):
    return LLM(model, device=device, memory="700MiB" if device == "cpu" else "3GiB", **settings)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model.layers.1.mlp.down_proj.weight", torch.nan),
        ("model.layers.0.self_attn.k_proj.weight", torch.inf),
        ("model.norm.weight", -torch.inf),
        (EMBEDDING, torch.nan),
    ],
)
def test_a_weight_that_is_not_finite_is_refused_by_name(tiny, tmp_path, device, name, value):
    model = edit_checkpoint(tiny, tmp_path / "model", lambda tensors: tensors[name].view(-1)[77].fill_(value))
    with pytest.raises(StartupError, match=f"{name} in .* is not finite"):
        start(model, device)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", ["model.layers.1.mlp.down_proj.weight", EMBEDDING])
def test_a_flipped_bit_of_an_exponent_is_refused_by_name(tiny, tmp_path, name, dtype):
    model = edit_checkpoint(tiny, tmp_path / "model", lambda t: t[name].view(torch.int16)[3, 5].bitwise_xor_(0x4000))
    with pytest.raises(StartupError, match=f"{name} in .* the file is damaged"):
        start(model, "cpu", dtype=dtype)


@pytest.mark.parametrize("eps", [float("inf"), float("nan"), -1e-6])
def test_an_epsilon_that_would_spoil_every_norm_is_refused(tiny, tmp_path, eps):
    with pytest.raises(StartupError, match="rms_norm_eps must be"):
        start(edit_checkpoint(tiny, tmp_path / "model", rms_norm_eps=eps), "cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_that_the_dtype_cannot_hold_is_refused_by_name(tiny, tmp_path, device):
    model = edit_checkpoint(tiny, tmp_path / "model", lambda tensors: tensors[HEAD][3, 3].fill_(1e5))
    with pytest.raises(StartupError, match=f"{HEAD} in .* too large for float16. Change --dtype"):
        start(model, device, dtype="float16")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("form", "part", "byte"), [("fp8", "weight", 0x7F), ("nvfp4", "weight_scale", 0xFF)])
def test_a_nan_among_quantised_bytes_is_refused_by_name(tiny, tmp_path, device, form, part, byte):
    quantize_checkpoint(Checkpoint(str(tiny)), tmp_path / form, form)
    name = f"model.layers.1.self_attn.o_proj.{part}"
    model = edit_checkpoint(tmp_path / form, tmp_path / "model", lambda t: t[name].view(torch.uint8)[5, 1].fill_(byte))
    with pytest.raises(StartupError, match=f"{name} in .* is not finite"):
        start(model, device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "form", "name", "value", "cause"),
    [
        ("deepseek-v3", "nvfp4", "model.layers.1.self_attn.kv_b_proj.weight_global_scale", torch.inf, "not finite"),
        ("deepseek-v3", "fp8", "model.layers.1.self_attn.kv_b_proj.weight_scale", torch.nan, "not finite"),
        ("deepseek-v3", "fp8", "model.layers.1.mlp.experts.3.down_proj.weight_scale", 1e30, "damaged"),
        ("nemotron-h", "fp8", "backbone.layers.0.mixer.D", 1e30, "damaged"),
    ],
)
def test_a_damaged_scale_is_refused_by_its_own_name(checkpoint, tmp_path, device, family, form, name, value, cause):
    quantize_checkpoint(Checkpoint(str(checkpoint(family))), tmp_path / form, form)
    model = edit_checkpoint(tmp_path / form, tmp_path / "model", lambda tensors: tensors[name].view(-1)[0].fill_(value))
    with pytest.raises(StartupError, match=f"{name} in .* {cause}"):
        start(model, device, max_requests=4)


def test_the_huge_global_scale_of_a_matrix_of_almost_nothing_is_no_damage(tiny, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    faint = edit_checkpoint(tiny, tmp_path / "faint", lambda tensors: tensors[name].mul_(1e-20))
    quantize_checkpoint(Checkpoint(str(faint)), tmp_path / "nvfp4", "nvfp4")
    with start(tmp_path / "nvfp4") as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(max_tokens=2, ignore_eos=True), progress=False)
    assert result.outputs[0].finish_reason == "length"


def test_both_loaders_name_a_damaged_expert_with_the_stack_that_holds_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    stack = "model.layers.1.mlp.experts.down_proj"
    model = edit_checkpoint(checkpoint("gpt-oss"), tmp_path / "model", lambda t: t[stack][2, 0].fill_(torch.nan))
    planned = build_model(source := Checkpoint(str(model)), Weights(torch.bfloat16)).weights
    for load in lambda: start(model), lambda: planned.load(source, torch.device("cpu")):
        with pytest.raises(StartupError, match=f"experts.2.down_proj.weight in {stack} in .* is not finite"):
            load()


@pytest.mark.parametrize(
    "edit",
    [
        pytest.param(lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].flip(0)}), id="another head"),
        pytest.param(lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}), id="a copy"),
        pytest.param(lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}), id="only the head"),
    ],
)
def test_a_tied_model_with_a_stored_head_is_read_as_transformers_reads_it(checkpoint, tmp_path, edit):
    assert_float32_agrees(edit_checkpoint(checkpoint("llama3-tied"), tmp_path / "model", edit), [PROMPT], "cpu")


def test_a_reranker_is_refused_by_name(checkpoint, tmp_path):
    model = edit_checkpoint(checkpoint("llama3-tied"), tmp_path / "model")
    AutoModelForSequenceClassification.from_pretrained(model, num_labels=1).save_pretrained(model)
    with pytest.raises(StartupError, match=r"LlamaForSequenceClassification.* the first being score\.weight"):
        start(model)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.0.mlp.up_proj.pre_quant_scale",
        "model.layers.2.input_layernorm.weight",
        "visual.merger.weight",
    ],
)
def test_a_tensor_that_nothing_explains_is_refused(tiny, tmp_path, name):
    model = edit_checkpoint(tiny, tmp_path / "model", lambda tensors: tensors.update({name: torch.ones(8)}))
    with pytest.raises(StartupError, match=f"has no place for, the first being {name}"):
        start(model)


def test_tensors_that_do_not_shape_the_answer_are_passed_over(tiny, tmp_path, llm):
    names = (
        "model.layers.0.self_attn.rotary_emb.inv_freq model.layers.0.self_attn.k_scale mtp.layers.0.norm.weight "
        "model.layers.1.mlp.up_proj.input_scale model.layers.2.eh_proj.weight model.layers.2.input_layernorm.weight"
    )
    model = edit_checkpoint(tiny, tmp_path / "model", lambda t: t.update({n: torch.ones(8) for n in names.split()}))
    with start(model) as served:
        assert served.generate(PROMPT, SamplingParams(seed=0)) == llm.generate(PROMPT, SamplingParams(seed=0))


@pytest.mark.parametrize("generation_config", ["replaces", "repeats", "is missing"])
def test_an_answer_ends_where_transformers_ends_it(tiny, tmp_path, llm, generation_config):
    greedy = llm.generate(PROMPT, SamplingParams(temperature=0))[0].outputs[0].token_ids
    model = edit_checkpoint(tiny, tmp_path / "model", eos_token_id=greedy[2])
    ends = {"replaces": [EOS], "repeats": [EOS, greedy[2]]}.get(generation_config)
    (model / "generation_config.json").unlink()
    if ends:
        (model / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    expected = load_reference(model).generate(torch.tensor([PROMPT]), max_new_tokens=16)[0, len(PROMPT) :].tolist()
    assert (len(expected) == 16) is (generation_config == "replaces")
    with start(model) as served:
        assert served.generate(PROMPT, SamplingParams(temperature=0))[0].outputs[0].token_ids == expected


def test_a_generation_config_that_does_not_sample_is_greedy(tiny, tmp_path):
    model = edit_checkpoint(tiny, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"do_sample": False, "eos_token_id": EOS}))
    expected = load_reference(model).generate(torch.tensor([PROMPT]), max_new_tokens=16)[0, len(PROMPT) :].tolist()
    with start(model) as served:
        assert served.generate(PROMPT)[0].outputs[0].token_ids == expected


def test_the_latent_norms_take_the_configs_epsilon(checkpoint, tmp_path):
    def shrink_latents(tensors):  # Until their variance is near the epsilon, which then matters.
        for name, tensor in tensors.items():
            if name.endswith(("q_a_proj.weight", "kv_a_proj_with_mqa.weight")):
                tensor *= 2**-8

    model = edit_checkpoint(checkpoint("glm"), tmp_path / "model", shrink_latents, rms_norm_eps=1e-5)
    assert_float32_agrees(model, [PROMPT], "cpu")


@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "sequence_bias"])
def test_a_token_that_the_generation_config_bans_is_not_drawn(tiny, tmp_path, llm, key):
    first = llm.generate(PROMPT, SamplingParams(temperature=0))[0].outputs[0].token_ids[0]
    model = edit_checkpoint(tiny, tmp_path / "model")
    ban = {"suppress_tokens": [first], "bad_words_ids": [[first]], "sequence_bias": [[[first], -1000.0]]}[key]
    (model / "generation_config.json").write_text(json.dumps({"do_sample": False, "eos_token_id": EOS, key: ban}))
    expected = load_reference(model).generate(torch.tensor([PROMPT]), max_new_tokens=16)[0, len(PROMPT) :].tolist()
    with start(model) as served:
        assert served.generate(PROMPT)[0].outputs[0].token_ids == expected


@pytest.mark.parametrize("setting", [{"bad_words_ids": [[1, 2]]}, {"no_repeat_ngram_size": 3}, {"min_new_tokens": 8}])
def test_a_generation_config_that_cannot_be_honoured_is_refused_by_name(tiny, tmp_path, setting):
    model = edit_checkpoint(tiny, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"num_beams": 1, "typical_p": 1.0} | setting))
    with pytest.raises(StartupError, match=f"sets {next(iter(setting))} to"):
        start(model)


def test_the_file_that_the_config_names_holds_the_weights(tiny, tmp_path):
    tuned = edit_checkpoint(tiny, tmp_path / "tuned", lambda tensors: tensors[HEAD].neg_())
    model = edit_checkpoint(tiny, tmp_path / "model", transformers_weights="tuned.safetensors")
    (tuned / "model.safetensors").rename(model / "tuned.safetensors")
    assert_float32_agrees(model, [PROMPT], "cpu")


def test_two_spellings_of_one_tensor_are_refused(tiny, tmp_path):
    model = edit_checkpoint(
        tiny, tmp_path / "model", lambda t: t.update({"model.text_model.norm.weight": torch.ones(128)})
    )
    with pytest.raises(StartupError, match="only one of them can be meant"):
        start(model)


def test_attention_that_is_not_causal_and_sparse_attention_in_float16_are_refused(tiny, checkpoint, tmp_path):
    with pytest.raises(StartupError, match="is_causal"):
        start(edit_checkpoint(tiny, tmp_path / "model", is_causal=False))
    with pytest.raises(StartupError, match="indexer could overflow"):
        start(checkpoint("glm"), dtype="float16")
