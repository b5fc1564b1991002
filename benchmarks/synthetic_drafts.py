"""Measure speculative decoding on the dense shape, with an EAGLE-3 head and a forced accepted length.

Random weights accept nothing, so every figure with drafts is synthetic. `useless` is the default, with no draft right.
"""

import argparse
import json
import os
import shlex
from pathlib import Path

import torch
import vllm_peer
from safetensors.torch import save_file
from servers import ServerProcess, ekiden_command, measure
from shapes import SHAPES, Config, tiny
from write_checkpoint import write_config, write_weights

from ekiden.bench.workloads import BATCH_WARM_UP, WORKLOADS, warm_ups

DRAFTS, ACCEPTED_LENGTH, DRAFT_VOCAB = 3, 2.7, 32_000
_RUNS = "none", "eagle3", "useless", "vllm"


def write_head(target: Config, folder: Path) -> None:
    """Write a head as the published ones for such a target are: one of its layers, and a smaller vocabulary."""
    hidden, inner, vocab = target["hidden_size"], target["intermediate_size"], min(DRAFT_VOCAB, target["vocab_size"])
    queries, keys = (target[f"num_{kind}_heads"] * target["head_dim"] for kind in ("attention", "key_value"))
    in_layer = {
        "self_attn.q_proj": (queries, 2 * hidden), "self_attn.k_proj": (keys, 2 * hidden),
        "self_attn.v_proj": (keys, 2 * hidden), "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner),
        **dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (hidden,)),
    }  # fmt: skip
    sizes = {f"midlayer.{name}": size for name, size in in_layer.items()}
    sizes |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (vocab, hidden)}
    torch.manual_seed(0)
    tensors = {
        f"{name}.weight": (torch.randn(size) * 0.02 if len(size) > 1 else torch.ones(size)).bfloat16()
        for name, size in sizes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors | {"d2t": torch.zeros(vocab, dtype=torch.int64)}, folder / "model.safetensors", {"format": "pt"})
    own = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(target | own | {"draft_vocab_size": vocab}))


def launch(run: str, model: Path, head: Path, vllm: list[str], log: Path) -> ServerProcess:
    if run == "vllm":
        config = {"method": "eagle3", "model": str(head), "num_speculative_tokens": DRAFTS}
        config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": ACCEPTED_LENGTH}
        return vllm_peer.launch(vllm, model, log, "--speculative-config", json.dumps(config))
    if run == "none":
        return ServerProcess(ekiden_command(model, "--draft", "none"), log)
    flags = ("--draft", str(head), "--draft-tokens", str(DRAFTS)) if run == "eagle3" else ()
    length = ACCEPTED_LENGTH if run == "eagle3" else 1
    path = os.pathsep.join([str(Path(__file__).resolve().parent / "synthetic"), os.environ.get("PYTHONPATH", "")])
    forcing = {
        "PYTHONPATH": path.rstrip(os.pathsep),
        "SYNTHETIC_ACCEPTANCE_LENGTH": str(length),
        "SYNTHETIC_DRAFTS": str(DRAFTS),
    }
    return ServerProcess(ekiden_command(model, *flags), log, forcing)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", nargs="+", choices=_RUNS, default=_RUNS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["single", "chat"])
    parser.add_argument("--vllm", default="vllm serve", help="the command that starts vLLM; the model follows it")
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"), help="for logs and checkpoints, 17 GB")
    parser.add_argument("--tiny", action="store_true", help="shrink the shape and workloads, to try this on a CPU")
    arguments = parser.parse_args()
    shape, scale = (tiny(SHAPES["dense"]), 0.03) if arguments.tiny else (SHAPES["dense"], 1.0)
    shape = shape._replace(config=shape.config | {"num_hidden_layers": max(7, shape.config["num_hidden_layers"])})
    model, head = (
        arguments.work.resolve() / ("tiny" if arguments.tiny else "models") / name for name in ("dense", "eagle3")
    )
    if not (model / "model.safetensors.index.json").exists():
        write_config(shape, model)
        write_weights(shape, model)
    write_head(shape.config, head)
    workloads = {name: WORKLOADS[name].scaled(scale) for name in arguments.workloads}
    untimed, vocab = [BATCH_WARM_UP, *warm_ups(list(workloads.values()))], min(49_000, shape.config["vocab_size"] // 2)
    first: dict[str, float] = {}
    for run in arguments.runs:
        with launch(run, model, head, shlex.split(arguments.vllm), arguments.work / f"drafts-{run}.log") as process:
            server = process.wait_until_ready()
            for seed, warm_up in enumerate(untimed):
                measure(server, warm_up, seed, vocab)
            for seed, (name, workload) in enumerate(workloads.items(), len(untimed)):
                rate, label = measure(server, workload, seed, vocab)["tokens_per_s"], ", synthetic" * (run != "none")
                print(
                    f"{run:8}{name:10}{rate:>10,.1f} tokens/s, {rate / first.setdefault(name, rate):.2f}x{label}",
                    flush=True,
                )
            for worker in server.workers() if run != "vllm" else ():
                if worker.get("draft_tokens"):
                    print(f"{run:8}{worker['draft_tokens_accepted']} of {worker['draft_tokens']} drafts", flush=True)


if __name__ == "__main__":
    main()
