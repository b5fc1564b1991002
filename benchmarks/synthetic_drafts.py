"""Servers that draft with a forced accepted length: random weights accept nothing, so their figures are synthetic."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save_file
from shapes import Config

DRAFTS, ACCEPTED_LENGTH, DRAFT_VOCAB = 3, 2.7, 32_000
HEAD = "EAGLE3"  # In a server's flags, this stands for a random head.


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


def fill_in(flags: Sequence[str], head: Path) -> Sequence[str]:
    """Return the flags with which either engine runs the head that they name, if they name it."""
    if HEAD not in flags:
        return flags
    if "--draft" in flags:
        return "--draft", str(head), "--draft-tokens", str(DRAFTS)
    config = {"method": "eagle3", "model": str(head), "num_speculative_tokens": DRAFTS}
    config |= {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": ACCEPTED_LENGTH}
    return "--speculative-config", json.dumps(config)


def environment(flags: Sequence[str]) -> dict[str, str]:
    """Return what makes Ekiden accept the head's drafts at the forced length, and any other drafter's never."""
    if "--draft" not in flags:
        return {}
    path = os.pathsep.join([str(Path(__file__).resolve().parent / "synthetic"), os.environ.get("PYTHONPATH", "")])
    return {
        "PYTHONPATH": path.rstrip(os.pathsep),
        "SYNTHETIC_ACCEPTANCE_LENGTH": str(ACCEPTED_LENGTH if HEAD in flags else 1),
        "SYNTHETIC_DRAFTS": str(DRAFTS),
    }
