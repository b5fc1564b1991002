"""`ekiden plan` for GPUs that are not at hand: each worker's GPUs, and the workers that a load needs."""

import json

import pytest

from ekiden import StartupError
from ekiden.cli.sizing import find_card
from ekiden.engine.roofline import CARDS
from tests.checkpoints import REAL_SHAPES
from tests.cli.test_commands import run


@pytest.fixture
def plan(tmp_path):
    config = REAL_SHAPES["qwen3-8b-layers"] | {"num_hidden_layers": 36, "max_position_embeddings": 40960}

    def planned(*flags, table=False, **changes):
        (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"} | changes))
        arguments = "plan", tmp_path, "--card", "H100", *flags
        return run(*arguments, COLUMNS="200") if table else json.loads(run(*arguments, "--json"))

    return planned


def gpus(planned):
    return {role: own["workers"] * own["tp"] for role, own in planned.items()}


def test_each_worker_gets_gpus_of_its_own_and_the_total_is_stated(plan):
    flags = "--prefill", 2, "--prefill-tp", 2, "--decode-tp", 4
    prefill, decode = plan(*flags).values()
    assert (prefill["gpus"], decode["gpus"]) == ([[0, 1], [2, 3]], [[4, 5, 6, 7]])
    assert prefill["tp_slices"] == decode["tp_slices"] == 4
    assert "8 GPUs in all" in plan(*flags, table=True)


def test_gpus_are_numbered_past_what_a_torch_device_holds(plan):
    flags = "--prefill", 20, "--decode", 20, "--tp", 8
    assert [gpu for own in plan(*flags).values() for worker in own["gpus"] for gpu in worker] == list(range(320))
    assert "320 GPUs in all" in plan(*flags, table=True)


def test_a_tp_size_that_does_not_divide_is_answered_with_those_that_do(plan):
    with pytest.raises(StartupError, match=r"These TP sizes work\D+1, 2, 4, 8, 16\D+32"):
        plan("--tp", 3)


def test_the_workers_for_a_load_meet_its_targets_and_grow_with_it(plan):
    light, long_prompts, long_answers = (
        plan("--rate", 100, "--prompt-tokens", prompt, "--output-tokens", output)
        for prompt, output in ((500, 100), (4000, 100), (500, 2000))
    )
    for planned in light, long_prompts, long_answers:
        assert 0 < planned["prefill"]["ttft_ms"] <= 1000
        assert 0 < planned["decode"]["itl_ms"] <= 50
    assert gpus(long_prompts)["prefill"] > 4 * gpus(light)["prefill"]
    assert gpus(long_answers)["decode"] > 4 * gpus(light)["decode"]
    # A token takes 2 x 7e9 operations, and an H100 does at most 989e12 a second.
    assert 1 < gpus(long_prompts)["prefill"] / (100 * 4000 * 14e9 / 989e12) < 2.5


def test_a_tight_target_raises_the_tp_size_of_its_role_alone(plan):
    planned = plan("--rate", 1, "--itl-ms", 4.5)
    assert planned["prefill"]["tp"] == 1 < planned["decode"]["tp"]
    advice = "--prefill 1 --prefill-tp 1 --decode {workers} --decode-tp {tp}".format(**planned["decode"])
    assert advice in plan("--rate", 1, "--itl-ms", 4.5, table=True)


def test_sizes_slices_and_a_share_of_the_card_that_are_given_are_kept(plan):
    prefill, decode = plan("--rate", 1, "--decode-tp", 4, "--tp-slices", 8, "--memory", 0.5).values()
    assert [(own["tp"], own["tp_slices"]) for own in (prefill, decode)] == [(1, 8), (4, 8)]
    assert decode["memory_bytes"] == pytest.approx(39.8 * 2**30)


def test_sizes_that_work_alone_but_not_as_a_pair_are_neither_chosen_nor_advised(plan):
    narrow = {"intermediate_size": 12352, "quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    with pytest.raises(StartupError, match=r"At size 1, these values work: 1$"):
        plan("--prefill-tp", 2, **narrow)
    prefill, decode = plan("--rate", 0.1, "--prompt-tokens", 8000, "--ttft-ms", 150, **narrow).values()
    assert prefill["tp"] == decode["tp"] == 2


def test_a_model_that_fits_only_with_whole_experts_is_told_so_and_its_cache_counts_on_every_rank(plan):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
    moe = REAL_SHAPES["qwen3-30b-layers"] | {"num_hidden_layers": 400, "quantization_config": fp8}
    with pytest.raises(StartupError, match="The least --tp at which it fits is 4, with --enable-expert-parallel"):
        plan(**moe)
    mla = REAL_SHAPES["deepseek-v3-layers"] | {"num_key_value_heads": 128}
    split, whole = (plan("--tp", 8, *flag, **mla)["decode"] for flag in ((), ("--enable-expert-parallel",)))
    for own, caches in (split, 1), (whole, 8):
        assert own["kv_tokens"] == caches * (own["pool_bytes"] // own["kv_bytes_per_token"] - 64)


def test_prefill_loads_no_mtp_layer_that_decode_has_no_room_for(plan):
    mla = REAL_SHAPES["deepseek-v3-layers"] | {
        "num_hidden_layers": 4,
        "num_key_value_heads": 128,
        "num_nextn_predict_layers": 1,
    }
    roomy = plan("--draft", "mtp", "--max-model-len", 40960, **mla)
    assert [own["draft"] for own in roomy.values()] == ["mtp", "mtp"]
    prefill, decode = (own["memory_bytes"] - own["pool_bytes"] for own in roomy.values())
    tight = f"{decode + 40960 * roomy['decode']['kv_bytes_per_token'] - 2**26}B"
    assert prefill < decode
    assert [own["draft"] for own in plan("--memory", tight, **mla).values()] == ["ngram", "ngram"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rate", 1, "--itl-ms", 0.1), "--itl-ms is 0.1, and the least on this card is about"),
        (("--rate", 1, "--ttft-ms", 1), "--ttft-ms is 1, and the least on this card is about"),
        (("--rate", 1, "--prompt-tokens", 50_000), "40960"),
        (("--rate", 1e6), "a plan has at most 4096"),
        (("--rate", 1, "--card", ""), "--rate needs --card"),
        (("--rate", 1, "--prefill", 0), "--rate chooses the number of workers"),
        (("--prefill-tp", 2, "--decode-tp", 3), "size 2 and decode 3, which pair only with a --tp-slices .* such as 6"),
        (("--decode-tp", 0), "--decode-tp is 0"),
        (("--memory", "200GiB"), "this card has 79.6 GiB"),
        (("--card", "A100", "--kv-cache-dtype", "fp8"), "which this card lacks"),
        (("--card", "Z9"), "must be one of A100-40GB, A100"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(plan, flags, message):
    with pytest.raises(StartupError, match=message):
        plan(*flags)


@pytest.mark.parametrize(
    ("name", "card"), [("h100", "H100"), ("NVIDIA H100 NVL", "H100-NVL"), ("NVIDIA A100-SXM4-40GB", "A100-40GB")]
)
def test_a_card_is_found_by_the_name_that_its_driver_gives(name, card):
    assert find_card(name) is CARDS[card]
