"""Each format's perplexity on real weights, beside that of transformers on the same checkpoint, dequantised.

python -m tests.accuracy [MODEL] [--device cuda] [--vllm /path/to/python]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import torch
from transformers import AutoTokenizer

from ekiden.core.checkpoint import Checkpoint
from ekiden.engine.engine import Engine
from ekiden.models.quantize import quantize_checkpoint
from ekiden.scheduler.sequence import Sequence
from tests.checkpoints import load_reference, reference_logprobs
from tests.plans import plan_for
from tests.quantized import (
    RoundingCache,
    read_config,
    round_inputs,
    without_activations,
    write_unpacked,
    write_with_library,
)

ROOT = Path(__file__).parents[1]
TEXT, TOKENS = ROOT / "LICENSE", 2048
TOLERANCE = 0.02  # Of the perplexity.


def by_quantize(form):
    return lambda source, folder: quantize_checkpoint(Checkpoint(str(source)), folder, form)


def by_library(preset, **weights):
    return lambda source, folder: write_with_library(source, folder, preset, ["lm_head"], **weights)


def weights_only(source, folder):
    by_quantize("fp8")(source, whole := folder.with_suffix(".whole"))
    without_activations(whole, folder)


# Each format's writer, if it needs one, the type of its KV cache, and whether it rounds more than weights.
FORMATS = {
    "Not quantised": (None, "auto", False),
    "FP8 KV cache": (None, "fp8", True),
    "FP8 by channel, activations by token": (by_quantize("fp8"), "auto", True),
    "FP8 by channel, weights only": (weights_only, "auto", False),
    "FP8 by block, activations by group": (by_library("FP8_BLOCK"), "auto", True),
    "NVFP4": (by_quantize("nvfp4"), "auto", False),
    "MXFP4": (by_library("MXFP4A16"), "auto", False),
    "INT4 by 64, with zero points": (by_library("W4A16_ASYM", group_size=64), "auto", False),
}


def by_ekiden(model, tokens, **settings):
    plan = plan_for(model, False, max_model_len=TOKENS + 1, max_requests=1, eager=True, memory="4GiB", **settings)
    with closing(Engine(Checkpoint(str(model)), plan)) as engine:
        engine.scheduler.add(prompt := Sequence(tokens, len(tokens), top_scores=0))
        while engine.fill() or engine.in_flight:
            engine.collect()
    return torch.tensor([entry.logprob for entry in prompt.prompt_logprobs])


def by_transformers(model, tokens, device, kv_cache_dtype):
    with tempfile.TemporaryDirectory() as scratch:
        quantization = read_config(model).get("quantization_config")
        reference = load_reference(
            write_unpacked(model, Path(scratch, "plain")) if quantization else model, device=device
        )
        if quantization and any(group.get("input_activations") for group in quantization["config_groups"].values()):
            round_inputs(reference, model)
        cache = {"past_key_values": RoundingCache(config=reference.config)} if kv_cache_dtype == "fp8" else {}
        return reference_logprobs(reference, tokens[:1], tokens[1:], **cache)[range(len(tokens) - 1), tokens[1:]]


def by_vllm(model, tokens, python, kv_cache_dtype):
    """None if vLLM fails on the checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "tokens.json")).write_text(json.dumps(tokens))
        command = [*shlex.split(python), ROOT / "benchmarks/vllm_logprobs.py", model, kv_cache_dtype, file]
        failed = subprocess.run(command, stdout=sys.stderr).returncode
        return None if failed else torch.tensor(json.loads(file.read_text()))


def read_tokens(model):
    return AutoTokenizer.from_pretrained(model)(" ".join(TEXT.read_text().split())).input_ids[:TOKENS]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--vllm", help="a Python with vLLM, for its error where more than weights are rounded")
    arguments = parser.parse_args()
    source, device = Checkpoint(arguments.model).weight_files()[0].parent, arguments.device
    tokens, unquantized, agree = read_tokens(arguments.model), None, True
    print("| Format | Perplexity | The reference's | Mean logprob error | vLLM's |\n|---|---|---|---|---|")
    for name, (write, cache, rounds_more) in FORMATS.items():
        with tempfile.TemporaryDirectory() as scratch:
            model = Path(scratch, "model") if write else source
            if write:
                write(source, model)
            ours = by_ekiden(model, tokens, device=device, kv_cache_dtype=cache)
            theirs = by_transformers(model, tokens, device, cache)
            vllm = by_vllm(model, tokens, arguments.vllm, cache) if arguments.vllm and rounds_more else None
        unquantized = theirs if unquantized is None else unquantized
        perplexity, expected = ((-logprobs.mean()).exp() for logprobs in (ours, theirs))
        errors = ("" if own is None else f"{(own - unquantized).abs().mean():.3f}" for own in (ours, vllm))
        print(f"| {name} | {perplexity:.3f} | {expected:.3f} | {' | '.join(errors)} |", flush=True)
        agree &= bool(abs(perplexity / expected - 1) < TOLERANCE)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
