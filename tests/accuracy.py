"""Each format's perplexity on real weights, beside that of transformers on the same checkpoint, dequantised.

python -m tests.accuracy [MODEL] [--device cuda]
"""

import argparse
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

TEXT, TOKENS = Path(__file__).parents[1] / "LICENSE", 2048
TOLERANCE = 0.02  # Of the perplexity.


def formats(source, root):
    """Yields each format's name, its checkpoint and the type of its KV cache."""

    def by_ekiden(form):
        quantize_checkpoint(Checkpoint(str(source)), root / form, form)
        return root / form

    def by_library(preset, **weights):
        return write_with_library(source, root / preset, preset, ["lm_head"], **weights)

    yield "Not quantised", source, "auto"
    yield "FP8 KV cache", source, "fp8"
    yield "FP8 by channel, activations by token", (fp8 := by_ekiden("fp8")), "auto"
    yield "FP8 by channel, weights only", without_activations(fp8, root / "weights-only"), "auto"
    yield "FP8 by block, activations by group", by_library("FP8_BLOCK"), "auto"
    yield "NVFP4", by_ekiden("nvfp4"), "auto"
    yield "MXFP4", by_library("MXFP4A16"), "auto"
    yield "INT4 by 64, with zero points", by_library("W4A16_ASYM", group_size=64), "auto"


def by_ekiden(model, tokens, **settings):
    plan = plan_for(model, False, max_model_len=TOKENS + 1, max_requests=1, eager=True, **settings)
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    source, device = Checkpoint(arguments.model).weight_files()[0].parent, arguments.device
    tokens = AutoTokenizer.from_pretrained(arguments.model)(" ".join(TEXT.read_text().split())).input_ids[:TOKENS]
    print("| Format | Perplexity | The reference's | Mean logprob error |\n|---|---|---|---|")
    unquantized, agree = None, True
    with tempfile.TemporaryDirectory() as root:
        for name, model, cache in formats(source, Path(root)):
            ours = by_ekiden(model, tokens, device=device, kv_cache_dtype=cache)
            theirs = by_transformers(model, tokens, device, cache)
            unquantized = theirs if unquantized is None else unquantized
            perplexity, expected = ((-logprobs.mean()).exp() for logprobs in (ours, theirs))
            print(
                f"| {name} | {perplexity:.3f} | {expected:.3f} | {(ours - unquantized).abs().mean():.3f} |", flush=True
            )
            agree &= bool(abs(perplexity / expected - 1) < TOLERANCE)
    sys.exit(not agree)


if __name__ == "__main__":
    main()
