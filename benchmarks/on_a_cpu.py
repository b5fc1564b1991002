"""The five workloads at a tenth of their size, on a CPU: Ekiden, transformers' batched generate, and llama.cpp."""

import argparse
import random
import sys
import time
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from servers import ekiden_command, measure, running
from transformers import AutoModelForCausalLM

from ekiden.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS
from ekiden.core.errors import EkidenError

SCALED = {name: WORKLOADS[name].scaled(0.1) for name in DEFAULT_WORKLOADS}


def by_transformers(name: str) -> list[float]:
    """Each batch has as many prompts as the workload has clients. There is no server, and no streaming."""
    model, rates = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    model.generate(torch.ones(4, 64, dtype=torch.long), max_new_tokens=4)
    for seed, workload in enumerate(SCALED.values()):
        conversations, tokens = workload.conversations(32_000, random.Random(seed)), workload.output_tokens
        prompts = torch.tensor([conversation.body["prompt"] for conversation in conversations])
        start = time.perf_counter()
        for batch in prompts.split(workload.concurrency):
            model.generate(
                batch, attention_mask=torch.ones_like(batch), do_sample=True, temperature=0.7, top_k=0,
                min_new_tokens=tokens, max_new_tokens=tokens,
            )  # fmt: skip
        rates.append(len(prompts) * tokens / (time.perf_counter() - start))
    return rates


def by_server(command: list[str], log: Path) -> list[float]:
    with running(command, log) as server:
        return [measure(server, workload, seed)["tokens_per_s"] for seed, workload in enumerate(SCALED.values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--gguf", help="the same model in float32 for llama-server, which must be on the PATH")
    parser.add_argument("--out", type=Path, default=Path("build/benchmark"), help="a folder for logs")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    commands = {"ekiden": ekiden_command(arguments.model, "--device", "cpu")}
    if arguments.gguf:
        slots = max(workload.concurrency for workload in SCALED.values())
        commands["llama.cpp"] = ["llama-server", "-m", arguments.gguf, "-np", str(slots), "-c", str(slots * 1024)]
    peer = by_transformers(arguments.model)
    table = Table("tokens/s", *SCALED)
    table.add_row("transformers", *(f"{rate:.1f}" for rate in peer))
    for name, command in commands.items():
        try:
            rates = by_server(command, arguments.out / f"{name}.log")
        except EkidenError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            continue
        table.add_row(name, *(f"{rate:.1f} ({rate / base:.2f}x)" for rate, base in zip(rates, peer, strict=True)))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
