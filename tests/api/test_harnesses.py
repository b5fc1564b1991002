"""lm-eval and aiperf, as their users run them. .ci/install-harnesses installs both."""

import json
import os
import subprocess

import pytest

from tests.checkpoints import SMOLLM2
from tests.servers import served

pytestmark = [pytest.mark.large, pytest.mark.hub, pytest.mark.timeout(900)]
CAPITALS = {
    "France": "Paris", "Japan": "Tokyo", "Kenya": "Nairobi", "Peru": "Lima", "Turkey": "Ankara", "Canada": "Ottawa",
    "Australia": "Canberra", "Brazil": "Brasília", "Nigeria": "Abuja", "Bhutan": "Thimphu", "Malta": "Valletta",
    "Suriname": "Paramaribo",
}  # fmt: skip
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "write": {
        "output_type": "generate_until", "doc_to_target": "answer",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}{{answer}}."},
}  # fmt: skip


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    with served(SMOLLM2, tmp_path_factory.mktemp("smollm2"), "--memory", "2GiB") as cluster:
        yield cluster
        cluster.assert_no_fallback()
        assert "Traceback" not in cluster.log.read_text()


def test_lm_eval_scores_it_as_it_scores_transformers(smollm2, program, tmp_path):
    choices, data = list(CAPITALS.values()), tmp_path / "capitals.json"
    rows = (
        {"question": f"The capital of {land} is", "answer": f" {city}", "choices": choices, "label": label}
        for label, (land, city) in enumerate(CAPITALS.items())
    )
    data.write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}, "test_split": "train"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | {"task": name, "doc_to_text": "question"} | task))

    def scores(backend, arguments):
        flags = "--tasks", ",".join(TASKS), "--include_path", tmp_path, "--batch_size", "4", "--device", "cpu"
        command = program("lm_eval"), "--model", backend, "--model_args", arguments, "--output_path", tmp_path / backend
        # Or `datasets` reports each load to its makers, even that of a local file.
        subprocess.run([*command, *flags], check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
        results = json.loads(next((tmp_path / backend).rglob("results*.json")).read_text())["results"]
        return {
            (task, name): score for task in TASKS for name, score in results[task].items() if isinstance(score, float)
        }

    ours = scores("local-completions", f"model={SMOLLM2},base_url={smollm2.url}/v1/completions")
    print(ours)
    assert ours == pytest.approx(scores("hf", f"pretrained={SMOLLM2},dtype=float32"), rel=1e-4)
    assert 0 < ours["write", "exact_match,none"] < 1


@pytest.mark.parametrize("endpoint", ["chat", "completions"])
def test_aiperf_finishes_without_errors(smollm2, program, tmp_path, endpoint):
    target = "--model", SMOLLM2, "--url", smollm2.url, "--endpoint-type", endpoint, "--streaming", "--ui-type", "none"
    sizes = "--concurrency", "4", "--request-count", "16", "--isl", "100", "--osl", "16", "--no-gpu-telemetry"
    subprocess.run([program("aiperf"), "profile", *target, *sizes, "--artifact-dir", tmp_path], check=True)
    report = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (report["request_count"]["avg"], report["error_summary"]) == (16, [])
