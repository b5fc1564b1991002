"""Small random drafters in their published layouts, and their targets.

They are float32, and each tensor is drawn from its name by a generator that numpy has frozen. So they are the same
everywhere, and vLLM's drafts on them can be stored. `python -m tests.draft_checkpoints FOLDER` writes every case.
"""

import hashlib
import json
import sys
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.checkpoints import _SMALL, GEMMA3, SMALL_MODELS, TEMPLATE, edit_checkpoint, randomize, write_tokenizer

# The target's name in SMALL_MODELS, and the arguments of write_eagle3.
EAGLE3_CASES = {
    "eagle3-original": ("llama3-tied", {}),
    "eagle3-narrow": ("llama3-tied", {"hidden_size": 96}),
    "eagle3-full-vocabulary": ("qwen3", {"draft_vocab_size": None, "fc_norm": True, "norm_output": True}),
    "eagle3-speculators": ("qwen3", {"layout": "speculators", "eagle_aux_hidden_state_layer_ids": [1, 3, 6]}),
    "eagle3-speculators-qwen3": ("qwen3", {"layout": "speculators", "model_type": "qwen3", "norm_before_fc": True}),
}
# The target's name, and the arguments of add_mtp.
MTP_CASES = {
    "mtp-deepseek-v3": ("deepseek-v3", {}),
    "mtp-deepseek-v32": ("deepseek-v32", {}),
    "mtp-glm": ("glm", {"copies": False, "index_share_for_mtp_iteration": True}),
    "mtp-glm4": ("glm4-moe", {}),
    "mtp-qwen3.5": ("qwen3.5", {}),
}


def write_case(name, folder):
    """Returns the folders of the target and of its drafter, which for MTP are the same."""
    if name in MTP_CASES:
        model, options = MTP_CASES[name]
        add = add_qwen_mtp if model.startswith("qwen") else add_mtp
        target = add(write_target(model, folder / "plain"), folder / "target", **options)
        return target, target
    if name == "gemma4-assistant":
        return write_target("gemma4-sharing", folder / "target"), write_assistant(folder / "assistant")
    model, options = EAGLE3_CASES[name]
    target = write_target(model, folder / "target", num_hidden_layers=8)  # A head reads layers 2, 4 and 5.
    return target, write_eagle3(target, folder / "head", **options)


def write_target(name, folder, seed=0, **config):
    """One of SMALL_MODELS, with these fields in its config."""
    config = AutoConfig.for_model(**_SMALL | SMALL_MODELS[name] | config)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    _save(_draw(shapes, f"target {seed}"), folder)
    write_tokenizer(folder, TEMPLATE)
    return folder


def write_assistant(folder):
    text = _SMALL | SMALL_MODELS["gemma4-sharing"] | {
        "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "layer_types": GEMMA3["layer_types"],
        "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False,
    }  # fmt: skip
    clusters = {"use_ordered_embeddings": True, "num_centroids": 37, "centroid_intermediate_top_k": 20}
    config = AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=128, **clusters)
    torch.manual_seed(0)
    with torch.no_grad():
        randomize(model := AutoModelForCausalLM.from_config(config), 0)
    model.masked_embedding.token_ordering[:] = torch.randperm(text["vocab_size"])
    model.save_pretrained(folder)
    return folder


def add_mtp(target, folder, seed=0, copies=True, **config):
    """Copies the target, with an MTP layer. With `copies` it repeats the embedding and the head, as DeepSeek's do."""
    fields = json.loads((target / "config.json").read_text())
    layers, hidden = fields["num_hidden_layers"], fields["hidden_size"]
    prefix = f"model.layers.{layers}."

    def edit(tensors):
        shapes = {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
        shapes["eh_proj.weight"] = (hidden, 2 * hidden)
        # It has an indexer of its own even where the last layer has none.
        for layer, part in (f"model.layers.{layers - 1}.", ""), ("model.layers.0.", "self_attn.indexer."):
            shapes |= {
                name.removeprefix(layer): t.shape for name, t in tensors.items() if name.startswith(layer + part)
            }
        added = _draw(shapes, f"mtp {seed}")
        if copies:
            added["embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            added["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        tensors.update({prefix + name: tensor for name, tensor in added.items()})

    # Published configs have these and vLLM reads them, but transformers does not write them.
    published = {"num_nextn_predict_layers": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    if fields["model_type"] == "glm_moe_dsa":
        published["indexer_rope_interleave"] = True
    return edit_checkpoint(target, folder, edit, **published | config)


def add_qwen_mtp(target, folder, seed=0):
    """Copies a Qwen3.5 target, with an MTP layer that is shaped as its layer of attention."""
    fields = json.loads((target / "config.json").read_text())
    layer, hidden = f"model.layers.{fields['layer_types'].index('full_attention')}.", fields["hidden_size"]

    def edit(tensors):
        shapes = {name.replace(layer, "mtp.layers.0."): t.shape for name, t in tensors.items() if layer in name}
        shapes |= {f"mtp.{norm}.weight": (hidden,) for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
        tensors.update(_draw(shapes | {"mtp.fc.weight": (hidden, 2 * hidden)}, f"mtp {seed}"))

    return edit_checkpoint(target, folder, edit, mtp_num_hidden_layers=1)


def write_eagle3(
    target, folder, layout="original", seed=0, draft_vocab_size=160, hidden_size=None, model_type="llama", **options
):
    """A head in the "original" or the "speculators" layout, with `options` at the top of its config.

    Its sizes, RoPE and epsilon differ from the target's, so that taking one from the wrong config shows.
    """
    fields = json.loads((target / "config.json").read_text())
    vocab, target_hidden = fields["vocab_size"], fields["hidden_size"]
    hidden = hidden_size or target_hidden
    layer = {
        "model_type": model_type, "vocab_size": vocab, "hidden_size": hidden, "intermediate_size": 176,
        "num_hidden_layers": 1, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 32,
        "max_position_embeddings": 2048, "rms_norm_eps": 1e-3, "rope_theta": 5e4, "tie_word_embeddings": False,
        "hidden_act": "silu", "bos_token_id": None, "eos_token_id": fields["eos_token_id"],
    }  # fmt: skip
    options["draft_vocab_size"] = draft_vocab_size or vocab
    if hidden != target_hidden:
        options["target_hidden_size"] = target_hidden
    if layout == "original":
        prefix, config = "midlayer", {"architectures": ["LlamaForCausalLM"], "torch_dtype": "float32"} | layer | options
    else:
        prefix, config = "layers.0", _speculators_config(layer, fields["architectures"]) | options

    shapes = {f"{prefix}.{name}.weight": shape for name, shape in _eagle3_layer(layer).items()}
    shapes |= {"fc.weight": (hidden, 3 * target_hidden), "norm.weight": (hidden,)}
    shapes["lm_head.weight"] = (options["draft_vocab_size"], hidden)
    if layout == "speculators" or hidden != target_hidden:
        shapes["embed_tokens.weight"] = (vocab, hidden)
    if options.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * target_hidden,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (target_hidden,) for index in range(3)}
    tensors = _draw(shapes, f"eagle3 {seed}")
    if draft_vocab_size:
        kept = torch.from_numpy(np.random.RandomState(seed).permutation(vocab)[:draft_vocab_size]).sort().values
        tensors["d2t"] = kept - torch.arange(draft_vocab_size)
        tensors["t2d"] = torch.isin(torch.arange(vocab), kept)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    _save(tensors, folder)
    return folder


def digest(folder):
    """Of the names, shapes and values of a checkpoint's tensors."""
    result = hashlib.sha256()
    for name, tensor in sorted(load_file(folder / "model.safetensors").items()):
        result.update(f"{name} {list(tensor.shape)}".encode() + tensor.numpy().tobytes())
    return result.hexdigest()[:16]


def _eagle3_layer(config):
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    shapes = {
        "input_layernorm": (hidden,), "hidden_norm": (hidden,), "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, 2 * hidden), "self_attn.k_proj": (keys, 2 * hidden),
        "self_attn.v_proj": (keys, 2 * hidden), "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden), "mlp.up_proj": (inner, hidden), "mlp.down_proj": (hidden, inner),
    }  # fmt: skip
    if config["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    return shapes


def _speculators_config(layer, target_architectures):
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"name_or_path": "target", "architectures": target_architectures},
        },
        "transformer_layer_config": layer,
        "norm_before_residual": True,
        "target_hidden_size": None,
        "torch_dtype": "float32",
    }


def _draw(shapes, seed):
    """Each layer's output is as large as its input and attention is sharp, so a wrong layer changes the drafts."""
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.RandomState(zlib.crc32(f"{seed} {name}".encode())).uniform(-1, 1, tuple(shape))
        if len(shape) == 1:
            values = 1 + values / 2 if name.endswith("weight") else values / 5
        else:
            gain = 3 if name.endswith(("embed_tokens.weight", "lm_head.weight")) else 1
            gain *= 2 if name.endswith(("q_proj.weight", "q_b_proj.weight")) else 1
            values *= gain * np.sqrt(3 / shape[-1])
        tensors[name] = torch.from_numpy(values).float()
    return tensors


def _save(tensors, folder):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    root, cases = Path(sys.argv[1]), {}
    for case in [name for name in EAGLE3_CASES | MTP_CASES if "qwen3.5" not in name]:  # That needs vLLM's C++.
        folders = dict(zip(("target", "drafter"), write_case(case, root / case), strict=True))
        cases[case] = {role: str(path.relative_to(root)) for role, path in folders.items()}
        cases[case]["digests"] = {role: digest(path) for role, path in folders.items()}
    (root / "cases.json").write_text(json.dumps(cases))
