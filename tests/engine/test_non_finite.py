"""Activations that overflow fail their own request, and leave every other its bits."""

import pytest

from ekiden import LLM, EkidenError, SamplingParams
from tests.checkpoints import edit_checkpoint, overflow_at, random_prompt

POISON = 255
PREFIX = random_prompt(128, seed=0, vocab=POISON)
CLEAN = SamplingParams(seed=0, logprobs=2, logit_bias={POISON: -100}, ignore_eos=True)


# With seven heads to a KV head, a GPU's tiles of attention straddle the borders of blocks.
@pytest.fixture(scope="module", params=[("qwen2-sharded", "v_proj"), ("deepseek-v3", "kv_a_proj_with_mqa")], ids=str)
def overflowing(request, checkpoint, tmp_path_factory, device):
    name, projection = request.param
    model = edit_checkpoint(checkpoint(name), tmp_path_factory.mktemp(name) / "model", overflow_at(POISON, projection))
    settings = {"device": device, "dtype": "float16", "memory": "1GiB" if device == "cpu" else "3GiB"}
    with LLM(model, **settings, prefix_cache=False) as cold:
        expected = cold.generate([*PREFIX, 1], CLEAN, progress=False)
    with LLM(model, **settings) as llm:
        yield llm, expected


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"top_p": 0.9, "top_k": 5, "logprobs": 3, "n": 2},
        {"repetition_penalty": 1.5, "min_tokens": 3},
        {"structured_outputs": {"regex": "[a-c]+"}},
    ],
)
def test_it_is_an_error_and_the_blocks_before_it_stay_good(overflowing, fields):
    llm, expected = overflowing
    with pytest.raises(EkidenError, match="NaN or infinite"):
        llm.generate([*PREFIX, POISON, 1, 2], SamplingParams(**fields), progress=False)
    hits = llm._engine.counts["prefix_hit_tokens"]
    assert llm.generate([*PREFIX, 1], CLEAN, progress=False) == expected
    assert llm._engine.counts["prefix_hit_tokens"] - hits == len(PREFIX)


def test_a_generated_token_that_overflows_is_an_error_too(overflowing):
    llm, _ = overflowing
    params = SamplingParams(temperature=0, logit_bias={POISON: 100}, max_tokens=1)
    assert llm.generate([5, 6], params, progress=False)[0].outputs[0].token_ids == [POISON]
    with pytest.raises(EkidenError, match="NaN or infinite"):
        llm.generate([5, 6], SamplingParams(temperature=0, logit_bias={POISON: 100}), progress=False)


def test_finite_activations_that_overflow_a_norm_are_an_error(checkpoint, tmp_path, device):
    def edit(tensors):
        overflow_at(POISON, "v_proj")(tensors)
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 2.0**39
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 2.0**36

    model = edit_checkpoint(checkpoint("qwen2-sharded"), tmp_path / "model", edit)
    with LLM(model, device=device, memory="1GiB" if device == "cpu" else "3GiB") as llm:
        assert llm.generate([1, 2], CLEAN, progress=False)
        with pytest.raises(EkidenError, match="NaN or infinite"):
            llm.generate([1, 2, POISON], CLEAN, progress=False)
