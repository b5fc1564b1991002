"""A small Kimi K3 in its published layout, and mlx-lm as its judge, as transformers has no such model."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

_TEXT = {
    "hidden_act": "situ", "activation_situ_beta": 0.8, "activation_situ_linear_beta": 1.5, "attn_res_block_size": 2,
    "routed_expert_hidden_size": 64, "latent_moe_use_norm": True, "mla_use_output_gate": True,
    "rms_norm_eps": 1e-6,  # mlx-lm has this in MLA's two norms, whatever the config says.
}  # fmt: skip
_KDA = {"gate_lower_bound": -5.0, "use_full_rank_gate": True}


def turn_into_k3(folder, fields):
    """Give K3's additions to a checkpoint of Kimi Linear with these fields."""
    tensors, hidden, latent = load_file(folder / "model.safetensors"), fields["hidden_size"], 64

    def add(name, *shape):
        values = torch.randn(shape) / shape[1] ** 0.5 if len(shape) > 1 else 1 + 0.2 * torch.randn(shape)
        tensors[f"{name}.weight"] = values.bfloat16()

    def add_mix(name):
        add(f"{name}_res_proj", 1, hidden)
        add(f"{name}_res_norm", hidden)

    add_mix("model.output_attn")
    for name, tensor in sorted(tensors.items()):
        owner, _, part = name.removesuffix(".weight").rpartition(".")
        if part == "input_layernorm":
            add_mix(f"{owner}.self_attention")
            add_mix(f"{owner}.mlp")
        elif part == "o_proj":
            add(f"{owner}.g_proj", *tensor.T.shape)
        elif part in ("g_a_proj", "g_b_proj"):
            del tensors[name]
        elif part == "A_log":
            tensors[name] = torch.cat([tensor.flatten() / 4, torch.zeros(3)])
        elif part == "gate":
            add(f"{owner}.routed_expert_down_proj", latent, hidden)
            add(f"{owner}.routed_expert_up_proj", hidden, latent)
            add(f"{owner}.routed_expert_norm", latent)
        elif part in ("w1", "w2", "w3"):
            add(f"{owner}.{part}", *(latent if size == hidden else size for size in tensor.shape))
    nested = {
        f"language_model.{name.replace('layers.0.block_sparse_moe', 'layers.0.mlp')}": tensor
        for name, tensor in tensors.items()
    }
    save_file(nested | {"vision_tower.norm.weight": torch.ones(1)}, folder / "model.safetensors", {"format": "pt"})
    text = fields | _TEXT | {"linear_attn_config": fields["linear_attn_config"] | _KDA}
    config = {"model_type": "kimi_k3", "eos_token_id": fields["eos_token_id"], "text_config": text, "vision_config": {}}
    (folder / "config.json").write_text(json.dumps(config))


class MlxReference:
    """It is called as a model of transformers is."""

    device = "cpu"

    def __init__(self, folder):
        import mlx.core as mx
        from mlx_lm.utils import load_model

        mx.disable_compile()
        self._array, (self._model, _) = mx.array, load_model(folder)
        self._model.set_dtype(mx.float32)

    def __call__(self, tokens, logits_to_keep):
        logits = self._model(self._array(tokens.tolist()))[:, -logits_to_keep:]
        return SimpleNamespace(logits=torch.tensor(logits.tolist()))
