"""The comparison with vLLM: its checkpoints, its table, and the whole run at a size for a CPU."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import against_vllm
import psutil
import pytest
import report
import vllm_peer
from against_vllm import list_entrants
from lineup import Entrant, Lineup
from servers import ServerProcess
from shapes import SHAPES, tiny
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from write_checkpoint import weights_bytes, write_config, write_weights

from ekiden import LLM, SamplingParams
from ekiden.core.errors import EkidenError
from tests.quantized import unpacked_matrices
from tests.servers import is_running, wait_for

HERE = Path(__file__).parent


def result(**ratios):
    """A shape's file, in which each of Ekiden's figures for a workload is this many times vLLM's."""
    figures = "tokens_per_s", "gap_p99_ms", "ttft_p50_ms", "ttft_p99_ms"
    return {
        "card": "H100", "versions": dict.fromkeys(("ekiden", "vllm", "torch", "triton"), "1"),
        "fallbacks": {"ekiden": {"matmul_fallbacks": 3, "handoffs_failed": 0}},
        "vllm": {name: dict.fromkeys(figures, 1000) | {"prompt_tokens": 5} for name in ratios},
        "ekiden": {name: dict.fromkeys(figures, 1000 * ratio) | {"prompt_tokens": 5} for name, ratio in ratios.items()},
    }  # fmt: skip


@pytest.mark.parametrize("name", ["dense", "moe", "mla", "vision", "hybrid"])
def test_transformers_finds_every_weight_of_a_shape(name, tmp_path):
    shape = tiny(SHAPES[name])
    write_config(shape, tmp_path)
    write_weights(shape, tmp_path)
    loader = AutoModelForImageTextToText if shape.vision_config else AutoModelForCausalLM
    _, problems = loader.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values()), problems


@pytest.mark.parametrize("name", ["dense-fp8", "dense-int4", "moe-fp8"])
def test_a_quantised_shape_loads_and_holds_weights_of_the_usual_size(name, tmp_path):
    write_config(shape := tiny(SHAPES[name]), tmp_path)
    write_weights(shape, tmp_path)
    assert {round(matrix.std().item(), 3) for _, matrix in unpacked_matrices(tmp_path)} == {0.02}


@pytest.mark.parametrize("name", ["hybrid-moe-fp8", "gpt-oss"])
def test_a_shape_whose_quantisation_transformers_cannot_run_here_generates(name, tmp_path):
    write_config(shape := tiny(SHAPES[name]), tmp_path)
    write_weights(shape, tmp_path)
    with LLM(tmp_path, device="cpu", max_model_len=64, max_requests=1) as llm:
        (result,) = llm.generate([[5, 6]], SamplingParams(max_tokens=2, ignore_eos=True), progress=False)
    assert result.outputs[0].finish_reason == "length"


def test_the_shapes_have_the_sizes_that_the_docs_give():
    gigabytes = {name: round(weights_bytes(shape) / 1e9) for name, shape in SHAPES.items() if shape.workloads}
    assert gigabytes == {
        "dense": 16,
        "dense-fp8": 9,
        "dense-int4": 6,
        "dense-fp8-cache": 16,
        "moe": 31,
        "moe-fp8": 16,
        "mla": 17,
        "vision": 18,
        "hybrid": 19,
        "hybrid-moe-fp8": 37,
        "gpt-oss": 13,
    }


def test_the_table_shows_losses_fallbacks_and_what_was_not_run():
    cut_off = result(single=1)
    del cut_off["vllm"]
    table = report.markdown({"dense": result(chat=2, agent=0.125), "moe": cut_off})
    assert "| dense | chat | 1,000 | 2,000 | 2.00 | **2.00** | **2.00** | **2.00** |" in table
    assert "| dense | agent | 1,000 | 125.0 | **0.12** | 0.12 | 0.12 | 0.12 |" in table
    assert "| moe | single | not run | 1,000 |  |" in table
    assert "| Geometric mean | 2 of 39 cases |  |  | **0.50** | 0.50 |" in table
    assert "| `matmul_fallbacks` 3 |" in table


def test_further_servers_are_compared_with_vllms_defaults():
    dense, always = result(agent=2), result(agent=0.5)["ekiden"]
    always["agent"]["counters"] = {"prefill.prompt_tokens_computed": 3, "decode.prompt_tokens_computed": 1}
    table = report.markdown({"dense": dense, "dense-placement": dense | {"ekiden --handoff always": always}})
    assert "-placement | agent | `ekiden --handoff always` | 500.0 | **0.50** | 0.50 | 0.50 | 0.50 |  | 75% |" in table
    assert "| Geometric mean | 1 of 39 cases |  |  | 2.00 |" in table


@pytest.mark.parametrize(("speed_up", "row"), [(4, "4,000 | 2,000 | **0.50**"), (0.5, "1,000 | 2,000 | 2.00")])
def test_the_main_table_has_vllms_fastest_server(speed_up, row):
    hybrid = result(chat=3, agent=2) | {"vllm --enable-prefix-caching": result(agent=speed_up)["ekiden"]}
    table = report.markdown({"hybrid": hybrid})
    assert f"| hybrid | agent | {row} |" in table
    assert "| hybrid | chat | 1,000 | 3,000 | 3.00 |" in table


def test_drafts_are_compared_with_ekiden_without_them():
    drafts = result(single=1) | {"ekiden --draft EAGLE3": result(single=2)["ekiden"]}
    assert "| `ekiden --draft EAGLE3` | single | 2,000 | 2.00 |" in report.markdown({"dense-eagle": drafts})


@pytest.mark.parametrize(("side_by_side", "sizes"), [(False, [1] * 7), (True, [3, 2, 1, 1])])
def test_servers_start_together_only_if_asked_and_while_they_fit(side_by_side, sizes, tmp_path):
    shapes = {name: tiny(SHAPES[name]) for name in ("dense-int4", "moe-fp8", "dense-recall")}
    entrants = [entrant for name, shape in shapes.items() for entrant in list_entrants(name, shape)]
    groups = Lineup(shapes, [], tmp_path, False, side_by_side).group(entrants)
    assert [entrant for group in groups for entrant in group] == entrants
    assert list(map(len, groups)) == sizes


def test_the_table_says_when_the_engines_saw_different_prompts():
    resized = result(photos=1)
    assert "prompt tokens" not in report.markdown({"vision": resized})
    resized["vllm"]["photos"]["prompt_tokens"] = 9
    assert "vLLM counted 9 prompt tokens and Ekiden 5" in report.markdown({"vision": resized})


def test_only_the_text_between_the_markers_is_replaced(tmp_path):
    page, results = tmp_path / "page.md", {"dense": result(chat=2)}
    page.write_text(f"before\n{report.BEGIN}\nstale\n{report.END}\nafter\n")
    for _ in range(2):
        report.write_tables(results, page)
        assert page.read_text() == f"before\n{report.BEGIN}\n\n{report.markdown(results)}\n{report.END}\nafter\n"


def test_the_docs_have_the_table_of_the_committed_results():
    assert f"{report.BEGIN}\n\n{report.markdown(report.load(report.RESULTS))}\n{report.END}" in report.PAGE.read_text()


def test_a_paused_server_is_frozen_with_its_children_and_leaves_none_behind(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with ServerProcess(["sh", "-c", "sleep 600 & echo $! loaded; wait"], tmp_path / "log") as process:
        process.pause_at("loaded")
        child = psutil.Process(int(process.log.read_text().split()[0]))
        wait_for(lambda: child.status() == psutil.STATUS_STOPPED)
        process.resume()
        wait_for(lambda: child.status() != psutil.STATUS_STOPPED)
        process.pause_at("loaded")
    wait_for(lambda: not is_running(child))


def test_all_of_the_following_groups_vllms_are_paused_as_soon_as_each_has_done_its_imports(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    script = f'case $0 in *mla) sleep 2;; esac; echo "{vllm_peer.BEFORE_GPU_USE}"; sleep 1; echo too late; sleep 60'
    shapes = {name: tiny(SHAPES[name]) for name in ("mla", "dense")}
    lineup = Lineup(shapes, ["sh", "-c", script], tmp_path, False, False)
    with closing(lineup), lineup.started([], [Entrant(name, "vllm", ()) for name in shapes]):
        assert [log.read_text() for log in lineup.logs.iterdir()] == 2 * [vllm_peer.BEFORE_GPU_USE + "\n"]


def test_a_workload_in_which_vllm_compiled_a_kernel_does_not_count(tmp_path, monkeypatch):
    def measure(server, workload, seed, *_):
        if seed not in warm:
            (tmp_path / str(seed)).mkdir(exist_ok=True)
            (tmp_path / str(seed) / "kernel.cubin").touch()
        return seed

    monkeypatch.setattr(vllm_peer, "_KERNELS", tmp_path)
    monkeypatch.setattr(against_vllm, "measure", measure)
    warm = 1, 102
    assert [against_vllm._measure_vllm(None, None, seed, 0, 0) for seed in (1, 2)] == [1, 102]
    with pytest.raises(EkidenError, match="compiled kernels in each of 3 attempts"):
        against_vllm._measure_vllm(None, None, 3, 0, 0)


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_two_shapes_are_compared_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("EKIDEN_HANDOFF", "always")
    flags = (
        "--tiny",
        "--side-by-side",
        "--revision",
        "test",
        "--results",
        tmp_path,
        "--work",
        tmp_path,
        "--vllm",
        f"{sys.executable} {HERE}/stand_in_vllm.py",
    )
    script = report.RESULTS.with_name("against_vllm.py")
    table = subprocess.check_output([sys.executable, script, "moe", "mla", *flags], text=True)
    assert "| Geometric mean | 6 of 39 cases |" in table
    assert "prompt tokens" not in table
    long = json.loads((tmp_path / "mla.json").read_text())["ekiden"]["long"]
    assert long["counters"]["handoffs"] == 2
    assert long["counters"]["prefill.prompt_tokens_computed"] == long["prompt_tokens"] - 2
