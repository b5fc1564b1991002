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
    (tmp_path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))

    def planned(*flags, table=False):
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rate", 1, "--itl-ms", 0.1), "--itl-ms is 0.1, and the least on this card is about"),
        (("--rate", 1, "--ttft-ms", 1), "--ttft-ms is 1, and the least on this card is about"),
        (("--rate", 1, "--prompt-tokens", 50_000), "40960"),
        (("--rate", 1e6), "a plan has at most 4096"),
        (("--rate", 1, "--card", ""), "--rate needs --card"),
        (("--card", "Z9"), "must be one of A100-40GB, A100"),
    ],
)
def test_a_load_that_cannot_be_served_is_refused_with_its_cause(plan, flags, message):
    with pytest.raises(StartupError, match=message):
        plan(*flags)


@pytest.mark.parametrize(
    ("name", "card"), [("h100", "H100"), ("NVIDIA H100 PCIe", "H100-PCIe"), ("NVIDIA A100-SXM4-40GB", "A100-40GB")]
)
def test_a_card_is_found_by_the_name_that_its_driver_gives(name, card):
    assert find_card(name) is CARDS[card]
