"""Small random checkpoints that transformers writes, and transformers as the judge of what they generate."""

import json
import random
import shutil
from copy import deepcopy

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ekiden import LLM, SamplingParams
from ekiden.core.checkpoint import Checkpoint
from tests.kimi_k3 import MlxReference, turn_into_k3
from tests.plans import memory_for

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EOS = 257
TEMPLATE = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}<|start|>assistant\n\n"

_SMALL = {
    "vocab_size": 259, "hidden_size": 128, "intermediate_size": 200, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 2048, "bos_token_id": None, "eos_token_id": EOS,
}  # fmt: skip
_STRETCHED = {"rope_theta": 1e4, "factor": 8.0}
_SHORT = {**_STRETCHED, "original_max_position_embeddings": 256}
_LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 48, "q_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24,
    "v_head_dim": 32, "first_k_dense_replace": 1, "n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 3,
    "topk_group": 2, "moe_intermediate_size": 32, "n_shared_experts": 2,
}  # fmt: skip
# With few heads, scores would tie at zero.
_INDEXED = _LATENT | {"index_topk": 40, "index_n_heads": 32, "index_head_dim": 24}
_HYBRID = {
    "model_type": "nemotron_h", "head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 24, "ssm_state_size": 20,
    "n_groups": 2, "n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 48, "rope_theta": 1e4,
    "moe_shared_expert_intermediate_size": 96, "routed_scaling_factor": 1.5, "num_hidden_layers": 6,
}  # fmt: skip
DELTA_NET = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 64,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 24, "linear_value_head_dim": 32,
}  # fmt: skip
GATED_EXPERTS = {
    "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64,
}  # fmt: skip
GEMMA3 = {
    "model_type": "gemma3_text", "head_dim": 48, "sliding_window": 20, "query_pre_attn_scalar": 24,
    "tie_word_embeddings": False,  # Its embeddings are scaled up, so a tied random model only repeats its last token.
    "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}  # fmt: skip
_GEMMA4 = {
    "model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "sliding_window": 20,
    "final_logit_softcapping": 5.0, "tie_word_embeddings": False, "layer_types": GEMMA3["layer_types"],
}  # fmt: skip
GEMMA4_MOE = _GEMMA4 | {
    "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32,
    "use_bidirectional_attention": "vision",
}  # fmt: skip
GEMMA4_SHARING = _GEMMA4 | {
    "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 300, "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *2 * GEMMA3["layer_types"]], "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}  # fmt: skip
_KIMI_LINEAR = {
    "model_type": "kimi_linear", "pad_token_id": None, "num_hidden_layers": 3, "num_key_value_heads": 4,
    "kv_lora_rank": 48, "qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "v_head_dim": 32, "first_k_dense_replace": 1,
    "num_experts": 6, "num_experts_per_token": 2, "num_shared_experts": 1, "moe_intermediate_size": 32,
    "routed_scaling_factor": 1.5, "head_dim": 72,  # As published, though no layer has such heads.
    "linear_attn_config": {
        "kda_layers": [1, 3], "full_attn_layers": [2], "num_heads": 2, "head_dim": 24, "short_conv_kernel_size": 4,
    },
}  # fmt: skip
SMALL_MODELS = {
    "kimi-linear": _KIMI_LINEAR,
    "kimi-k3": _KIMI_LINEAR | {"q_lora_rank": 64},  # And what `turn_into_k3` adds.
    "gemma3": GEMMA3,
    "gemma4-moe": GEMMA4_MOE,
    "gemma4-sharing": GEMMA4_SHARING,
    "gemma4-12b": _GEMMA4 | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True},
    "qwen3.5": {"model_type": "qwen3_5_text", **DELTA_NET, "tie_word_embeddings": True, "attention_bias": True},
    "qwen3.5-moe": {
        "model_type": "qwen3_5_moe_text", **DELTA_NET, **GATED_EXPERTS,
        "rope_parameters": {"rope_type": "yarn", "partial_rotary_factor": 0.25, **_SHORT},
    },
    "gpt-oss": {
        "model_type": "gpt_oss", "head_dim": 32, "sliding_window": 20, "num_local_experts": 6, "num_experts_per_tok": 2,
        "intermediate_size": 128, "swiglu_limit": 1.5, "max_position_embeddings": 2048,
        "rope_parameters": {"rope_type": "yarn", "truncate": False, **_SHORT},
    },
    "glm4-moe": {
        "model_type": "glm4_moe", "head_dim": 48, "attention_bias": True, "use_qk_norm": True, "n_routed_experts": 6,
        "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5,
    },
    "minimax-m2": {
        "model_type": "minimax_m2", "head_dim": 32, "rotary_dim": 16, "num_local_experts": 6, "num_experts_per_tok": 2,
        "intermediate_size": 64,
    },
    "nemotron-h": _HYBRID | {"hybrid_override_pattern": "ME*-ME", "moe_latent_size": 64},
    "nemotron-h-biased": _HYBRID | {
        "hybrid_override_pattern": "M-*E*M", "use_bias": True, "mlp_bias": True, "use_conv_bias": False,
        "conv_kernel": 3, "time_step_limit": [0.01, 0.1], "n_group": 3, "topk_group": 2,
    },
    "deepseek-v3": {
        "model_type": "deepseek_v3", **_LATENT,
        "rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.7, **_SHORT},
    },
    "deepseek-v3-plain-queries": {
        "model_type": "deepseek_v3", **_LATENT, "q_lora_rank": None, "rope_interleave": False, "attention_bias": True,
        "norm_topk_prob": False,
    },
    "deepseek-v32": {"model_type": "deepseek_v32", **_INDEXED},
    "glm": {
        "model_type": "glm_moe_dsa", **_INDEXED, "num_hidden_layers": 4, "n_group": 1, "topk_group": 1,
        "indexer_types": ["full", "shared", "full", "shared"],
    },
    "llama": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    "llama3-tied": {
        "model_type": "llama", "tie_word_embeddings": True, "num_key_value_heads": 1,
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SHORT},
    },
    "llama-linear": {"model_type": "llama", "rope_parameters": {"rope_type": "linear", **_STRETCHED}},
    "llama-dynamic": {"model_type": "llama", "rope_parameters": {"rope_type": "dynamic", **_STRETCHED}},
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 48},
    "mistral-window": {"model_type": "mistral", "sliding_window": 70},
    "mistral-yarn": {
        "model_type": "mistral", "sliding_window": 80, "max_position_embeddings": 80,
        "rope_parameters": {"rope_type": "yarn", **_STRETCHED, "factor": 32.0},
    },
    "ministral": {
        "model_type": "ministral", "head_dim": 32, "sliding_window": 20, "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen2-sharded": {"model_type": "qwen2", "hidden_size": 168, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen2-yarn": {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn", **_SHORT}},
    "qwen3": {"model_type": "qwen3", "head_dim": 64},
    "qwen3-moe": {
        "model_type": "qwen3_moe", "num_hidden_layers": 3, "mlp_only_layers": [1], "num_experts": 12,
        "num_experts_per_tok": 3, "moe_intermediate_size": 64, "intermediate_size": 192, "norm_topk_prob": True,
    },
    "qwen3-moe-unnormalised": {
        "model_type": "qwen3_moe", "decoder_sparse_step": 2, "num_experts": 5, "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
    },
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 96},
    "qwen2-window": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1},
    "mixtral-window": {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 96, "sliding_window": 33},
    # Wide enough for several blocks of FP8, also in each of two ranks.
    "qwen2-wide": {"model_type": "qwen2", "hidden_size": 256, "intermediate_size": 512, "num_key_value_heads": 1},
}  # fmt: skip
_WIDE_LATENT = {
    "num_attention_heads": 128, "num_key_value_heads": 128, "intermediate_size": 12288, "n_routed_experts": 32,
    "first_k_dense_replace": 1,
}  # fmt: skip
REAL_SHAPES = {
    "smollm2-shape": {
        "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
        "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True,
    },
    "qwen3-8b-layers": {
        "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    },
    "ministral-layers": {
        "model_type": "ministral", "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "sliding_window": 100,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "deepseek-v3-layers": {"model_type": "deepseek_v3", **_WIDE_LATENT, "hidden_size": 7168},
    "glm-layers": {
        "model_type": "glm_moe_dsa", **_WIDE_LATENT, "hidden_size": 6144, "num_attention_heads": 64,
        "num_key_value_heads": 64, "index_topk": 256, "indexer_types": ["full", "shared"],
    },
    "nemotron-h-layers": {
        "model_type": "nemotron_h", "hybrid_override_pattern": "ME*M", "num_hidden_layers": 4, "hidden_size": 4096,
        "num_attention_heads": 32, "n_routed_experts": 64, "num_experts_per_tok": 22, "moe_latent_size": 1024,
        "moe_intermediate_size": 2688, "moe_shared_expert_intermediate_size": 5376,
    },
    "qwen3.5-layers": {
        "model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_attention_heads": 16, "num_hidden_layers": 3,
        "layer_types": DELTA_NET["layer_types"], "num_experts": 64,
    },
    "qwen3.5-9b-layers": {
        "model_type": "qwen3_5_text", "hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16,
        "num_key_value_heads": 4, "num_hidden_layers": 3, "layer_types": DELTA_NET["layer_types"],
    },
    "gpt-oss-layers": {
        "model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64,
        "num_key_value_heads": 8, "num_local_experts": 32,
    },
    "gemma4-layers": GEMMA4_MOE | {
        "hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8,
        "head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "sliding_window": 100,
        "num_experts": 64, "top_k_experts": 8, "moe_intermediate_size": 704, "final_logit_softcapping": 30.0,
    },
    "gemma3-layers": GEMMA3 | {
        "hidden_size": 2560, "intermediate_size": 10240, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "query_pre_attn_scalar": 256, "sliding_window": 100,
    },
    "kimi-linear-layers": {
        "model_type": "kimi_linear", "pad_token_id": None, "hidden_size": 2304, "intermediate_size": 9216,
        "num_attention_heads": 32, "num_key_value_heads": 32, "num_experts": 32, "num_hidden_layers": 3,
        "layer_types": DELTA_NET["layer_types"],
    },
    "glm4-moe-layers": {"model_type": "glm4_moe", "hidden_size": 4096, "intermediate_size": 10944, "head_dim": 128,
        "num_attention_heads": 96, "num_key_value_heads": 8, "n_routed_experts": 32, "use_qk_norm": True,
    },
    "minimax-m2-layers": {
        "model_type": "minimax_m2", "hidden_size": 3072, "intermediate_size": 1536, "num_attention_heads": 48,
        "num_key_value_heads": 8, "rotary_dim": 64, "num_local_experts": 32,
    },
    "llama-1b-shape": {
        "model_type": "llama", "vocab_size": 32000, "hidden_size": 2048, "intermediate_size": 5632,
        "num_hidden_layers": 22, "num_attention_heads": 32, "num_key_value_heads": 4,
    },
    "qwen3-30b-layers": {
        "model_type": "qwen3_moe", "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "norm_topk_prob": True,
    },
}  # fmt: skip


def write_checkpoint(name, folder, seed=0, **changes):
    fields = _SMALL | (SMALL_MODELS | REAL_SHAPES)[name] | changes
    config = AutoConfig.for_model(**deepcopy(fields))
    torch.manual_seed(seed)
    with torch.device("cuda" if name in REAL_SHAPES else "cpu"), torch.no_grad():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        randomize(model, config.vocab_size)
    model.save_pretrained(folder, max_shard_size="200KB" if "sharded" in name else "5GB")
    if name == "kimi-k3":
        turn_into_k3(folder, fields)
    write_tokenizer(folder, TEMPLATE)


def randomize(model, vocab_size):
    """Weights keep each layer's output as large as its input, so a wrong layer changes the answer."""
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.1)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "dt_bias")):  # Some heads remember for hundreds of tokens.
            parameter.uniform_(-4, 0)
        elif name.endswith("sinks"):
            parameter.uniform_(0, 4)
        elif name.endswith(("router.scale", "per_expert_scale")):
            parameter.uniform_(1, 12)
        elif parameter.dim() == 1 or name.endswith("_bias"):
            parameter.normal_(1.0 if name.endswith("weight") else 0.0, 0.2)
        elif "pos" in name:
            parameter.normal_()
        else:
            parameter.normal_(0, (3 if len(parameter) == vocab_size else 1) / _inputs(name, parameter) ** 0.5)


def _inputs(name, parameter):
    return parameter.shape[-1] if ".experts." in name else parameter[0].numel()


def write_tokenizer(folder, template, specials=(), added=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    one_token_per_byte = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    one_token_per_byte.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    one_token_per_byte.decoder = decoders.ByteLevel()
    one_token_per_byte.add_special_tokens(["<|start|>", "<|end|>", *specials])
    one_token_per_byte.add_tokens(list(added))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=one_token_per_byte, eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def edit_checkpoint(source, folder, edit=lambda tensors: None, **config):
    """Copies a checkpoint into one file, with `edit` applied to its tensors and with these fields in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return folder


def overflow_at(token, projection):
    """An edit after which this token alone overflows float16 in a projection of the first layer."""

    def edit(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][token, 0] = 100
        tensors[f"model.layers.0.self_attn.{projection}.weight"][:, 0] = 60_000

    return edit


def load_reference(model, dtype=torch.float32, device="cpu"):
    if Checkpoint(str(model)).config["model_type"] == "kimi_k3":
        return MlxReference(model)
    reference = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device).eval()
    for name, module in reference.named_modules():
        if name.endswith("_a_layernorm"):  # transformers ignores the config here. docs/models.md says why we do not.
            module.variance_epsilon = reference.config.rms_norm_eps
    return reference


@torch.no_grad()
def reference_logprobs(reference, prompt, generated, **inputs):
    """[generated tokens, vocabulary]: transformers' log-probabilities at each position where a token was generated."""
    tokens = torch.tensor([prompt + generated[:-1]], device=reference.device)
    return reference(tokens, logits_to_keep=len(generated), **inputs).logits[0].float().log_softmax(dim=-1).cpu()


def assert_greedy_agrees(reference, prompt, generated, logprobs):
    expected = reference_logprobs(reference, prompt, generated)
    assert generated == expected.argmax(dim=-1).tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected.max(dim=-1).values, atol=1e-3, rtol=0)


def assert_float32_agrees(model, prompts, device, reference=None, **settings):
    greedy = SamplingParams(temperature=0, max_tokens=6, logprobs=0, ignore_eos=True)
    settings |= {"device": device, "dtype": "float32", "max_step_tokens": 100, "max_requests": 16}
    with LLM(model, memory=memory_for(model, 64, **settings), **settings) as llm:
        results = llm.generate(prompts, greedy, progress=False)
        assert not llm._engine.counts["matmul_fallbacks"]
    reference = reference or load_reference(model)
    assert any(entry.logprob < -0.01 for one in results for entry in one.outputs[0].logprobs), "it would hide a fault"
    for result in results:
        (output,) = result.outputs
        logprobs = [entry.logprob for entry in output.logprobs]
        assert_greedy_agrees(reference, result.prompt_token_ids, output.token_ids, logprobs)


def random_prompt(length, seed=None, vocab=256):
    """Without a seed, one that no cache has seen."""
    return random.Random(None if seed is None else f"{length} {seed}").choices(range(vocab), k=length)
