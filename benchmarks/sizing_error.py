"""Compare the estimates of `ekiden plan --card` with the committed figures of the comparison with vLLM."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import report
import torch
from shapes import SHAPES
from write_checkpoint import write_config

from ekiden.bench.workloads import WORKLOADS
from ekiden.cli.sizing import REQUEST_SECONDS, find_card
from ekiden.core.checkpoint import Checkpoint
from ekiden.engine.roofline import Roofline
from ekiden.models.registry import build_model
from ekiden.models.weights import SizedWeights

_STEP_TOKENS = 4096


def ratios(name: str, result: dict) -> Iterator[tuple[str, float]]:
    """Each figure's estimate over its measurement. One GPU did the work of both roles, so their times add up."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(SHAPES[name], Path(folder))
        model = build_model(Checkpoint(folder), SizedWeights(torch.bfloat16), "fp8" in SHAPES[name].flags)
    roofline = Roofline(find_card(result["card"].partition(",")[0]), model)
    for key, figures in result["ekiden"].items():
        if (workload := WORKLOADS[key]).turns > 1 or workload.image_sides or workload.rate:
            continue
        prefill = roofline.prefill_seconds(workload.prompt_tokens, _STEP_TOKENS)
        step = roofline.decode_seconds(workload.concurrency, workload.prompt_tokens + workload.output_tokens / 2)
        if workload.concurrency == 1:
            yield "TTFT alone", (prefill + REQUEST_SECONDS) * 1e3 / figures["ttft_p50_ms"]
            yield "ITL alone", step * 1e3 / figures["tpot_p50_ms"]
        else:
            seconds = prefill + step * workload.output_tokens / workload.concurrency
            yield f"{key}, requests/s", 1 / seconds / figures["requests_per_s"]


def main() -> None:
    for name, result in report.load(report.RESULTS).items():
        for figure, ratio in ratios(name, result) if SHAPES[name].workloads else ():
            print(f"{name:16}{figure:24}{ratio - 1:+.0%}")


if __name__ == "__main__":
    main()
