"""The model shapes of the comparison with vLLM, and the workloads that each is measured on."""

from typing import Any, NamedTuple

Config = dict[str, Any]


class Shape(NamedTuple):
    workloads: tuple[str, ...]
    config: Config  # The language model's config.json.
    vision_config: Config | None = None
    flags: tuple[str, ...] = ()  # For both engines.
    further: dict[str, tuple[str, ...]] | None = None  # Workloads outside the main table, by engine and its flags.
    gibibytes: int = 77  # Each server's memory beside others: enough for its workloads, and at most an H100's.

    def has_weights_of(self, other: "Shape") -> bool:
        return (self.config, self.vision_config) == (other.config, other.vision_config)


_COMMON = {
    "vocab_size": 151_936, "max_position_embeddings": 40_960, "rope_theta": 1e6, "rms_norm_eps": 1e-6,
    "hidden_act": "silu", "attention_bias": False, "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 1,
    "torch_dtype": "bfloat16",
}  # fmt: skip
_QWEN3_8B = _COMMON | {
    "model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36, "hidden_size": 4096,
    "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
}  # fmt: skip
# This and the next have half the published layers, so that they leave one GPU room for a KV cache.
_QWEN3_30B_A3B = _COMMON | {
    "model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 24, "hidden_size": 2048,
    "intermediate_size": 6144, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True,
    "decoder_sparse_step": 1, "mlp_only_layers": [],
}  # fmt: skip
_MOONLIGHT_16B_A3B = _COMMON | {
    "model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "num_hidden_layers": 14,
    "hidden_size": 2048, "intermediate_size": 11264, "num_attention_heads": 16, "num_key_value_heads": 16,
    "q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1, "moe_layer_freq": 1, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc",
    "scoring_func": "sigmoid", "norm_topk_prob": True, "routed_scaling_factor": 2.446, "num_nextn_predict_layers": 0,
}  # fmt: skip
_QWEN3_5 = {
    "vocab_size": 248_320, "max_position_embeddings": 40_960, "bos_token_id": 0, "eos_token_id": 1, "head_dim": 256,
    "num_attention_heads": 16, "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "mamba_ssm_dtype": "float32",
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}  # fmt: skip
_QWEN3_5_9B = _QWEN3_5 | {
    "model_type": "qwen3_5", "architectures": ["Qwen3_5ForConditionalGeneration"], "num_hidden_layers": 32,
    "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4,
}  # fmt: skip
_QWEN3_5_35B_A3B = _QWEN3_5 | {
    "model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"], "num_hidden_layers": 40,
    "hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 256, "num_experts_per_tok": 8,
    "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
}  # fmt: skip
_GPT_OSS_20B = _COMMON | {
    "model_type": "gpt_oss", "architectures": ["GptOssForCausalLM"], "vocab_size": 201_088, "num_hidden_layers": 24,
    "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
    "num_local_experts": 32, "num_experts_per_tok": 4, "sliding_window": 128, "attention_bias": True,
    "swiglu_limit": 7.0, "max_position_embeddings": 131_072, "rope_theta": 150_000,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    },
}  # fmt: skip
_QWEN3_VL_8B = _QWEN3_8B | {
    "model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"],
    "rope_parameters": {
        "rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True,
    },
}  # fmt: skip
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_FP8_DYNAMIC = {
    "quant_method": "compressed-tensors", "format": "float-quantized", "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {
        "targets": ["Linear"], "weights": _FP8 | {"strategy": "channel", "dynamic": False},
        "input_activations": _FP8 | {"strategy": "token", "dynamic": True},
    }},
}  # fmt: skip
_FP8_BLOCKS = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_INT4 = {
    "quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed",
    "ignore": ["lm_head"],
    "config_groups": {"group_0": {
        "targets": ["Linear"],
        "weights": {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128},
    }},
}  # fmt: skip
_QWEN3_VL_TOWER = {
    "depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16,
    "num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24], "out_hidden_size": 4096,
}  # fmt: skip
_QWEN3_5_TOWER = _QWEN3_VL_TOWER | {"deepstack_visual_indexes": []}
_FIVE = "single", "chat", "saturate", "long", "agent"
_DENSE = "single", "chat", "saturate", "decode", "long", "document", "agent"
_PLACEMENT = dict.fromkeys(
    ("ekiden", "vllm", "ekiden --handoff always"), ("chat", "saturate", "long", "agent", "mixed")
)
_HOST_CACHE = dict.fromkeys(("ekiden --host-cache 64GiB", "vllm", "vllm --kv-offloading-size 64"), ("recall",))
_HOST_CACHE_BY_HAND_OFF = dict.fromkeys(("ekiden --host-cache 64GiB --handoff always", "vllm"), ("recall",))
_PREFIX_CACHE = {"vllm --enable-prefix-caching": ("agent",)}  # By default it has none for recurrent layers.
_USELESS_DRAFTS = dict.fromkeys(("ekiden", "ekiden --draft auto"), _DENSE)
_EAGLE = dict.fromkeys(("ekiden", "ekiden --draft EAGLE3", "vllm --speculative-config EAGLE3"), ("single", "chat"))
DRAFTING_SHAPES = "dense-drafts", "dense-eagle"

SHAPES = {
    "dense": Shape(_DENSE, _QWEN3_8B),
    "dense-placement": Shape((), _QWEN3_8B, further=_PLACEMENT),
    "dense-recall": Shape((), _QWEN3_8B, further=_HOST_CACHE),
    "dense-recall-handoff": Shape((), _QWEN3_8B, further=_HOST_CACHE_BY_HAND_OFF),
    "dense-drafts": Shape((), _QWEN3_8B, further=_USELESS_DRAFTS),
    "dense-eagle": Shape((), _QWEN3_8B, further=_EAGLE, gibibytes=48),
    "dense-fp8": Shape(("single", "chat", "saturate"), _QWEN3_8B | {"quantization_config": _FP8_DYNAMIC}, gibibytes=68),
    "dense-int4": Shape(("single", "chat"), _QWEN3_8B | {"quantization_config": _INT4}, gibibytes=33),
    "dense-fp8-cache": Shape(("long",), _QWEN3_8B, flags=("--kv-cache-dtype", "fp8"), gibibytes=40),
    "moe": Shape(("single", "chat", "saturate"), _QWEN3_30B_A3B, gibibytes=60),
    "moe-fp8": Shape(("chat", "saturate"), _QWEN3_30B_A3B | {"quantization_config": _FP8_BLOCKS}, gibibytes=44),
    "mla": Shape(("single", "chat", "long"), _MOONLIGHT_16B_A3B, gibibytes=33),
    "vision": Shape(
        ("picture", "photos", "pages"), _QWEN3_VL_8B, _QWEN3_VL_TOWER,
        further=dict.fromkeys(("ekiden", "vllm"), ("screens",)), gibibytes=54,
    ),
    "hybrid": Shape(_FIVE, _QWEN3_5_9B, _QWEN3_5_TOWER, further=_PREFIX_CACHE, gibibytes=67),
    "hybrid-moe-fp8": Shape(
        _FIVE, _QWEN3_5_35B_A3B | {"quantization_config": _FP8_BLOCKS}, _QWEN3_5_TOWER | {"out_hidden_size": 2048},
        further=_PREFIX_CACHE,
    ),
    "gpt-oss": Shape(_FIVE, _GPT_OSS_20B, gibibytes=40),
}  # fmt: skip

_TINY = {
    "vocab_size": 1024, "num_hidden_layers": 4, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2,
    "num_key_value_heads": 2, "num_experts": 16, "n_routed_experts": 8, "moe_intermediate_size": 128,
    "kv_lora_rank": 64, "num_local_experts": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
}  # fmt: skip
_TINY_TOWER = {
    "depth": 3, "hidden_size": 144, "intermediate_size": 208, "num_heads": 2, "out_hidden_size": 128,
}  # fmt: skip


def tiny(shape: Shape) -> Shape:
    """Return the same architecture at a size for a CPU."""
    config = {key: _TINY.get(key, value) for key, value in shape.config.items()}
    if shape.further is _EAGLE:  # An EAGLE-3 head reads three different layers.
        config["num_hidden_layers"] = 7
    if tower := shape.vision_config:
        tower = tower | _TINY_TOWER | {"deepstack_visual_indexes": [0, 1] if tower["deepstack_visual_indexes"] else []}
    further = {label.replace("GiB", "MiB"): workloads for label, workloads in (shape.further or {}).items()}
    return shape._replace(config=config, vision_config=tower, further=further)
