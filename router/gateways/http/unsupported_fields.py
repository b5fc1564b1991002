"""The top-level fields of OpenAI, Anthropic, vLLM and SGLang that would change an answer.

Each is refused on every route whose body does not declare it. A nested object has its table in its class.
"""

from ekiden.core.unsupported import EMPTY, FALSE, NULL, Unsupported

_KEEP_THINKING = ({"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"}))

# These change the prompt, so they are refused when its tokens are only counted, too.
PROMPT_FIELDS: Unsupported = {
    # Some of Ekiden's own routes honour these.
    "add_generation_prompt": (True,),
    "add_special_tokens": FALSE,
    "continue_final_message": FALSE,
    "instructions": EMPTY,
    "system": EMPTY,
    "tools": EMPTY,
    # OpenAI
    "conversation": EMPTY,
    "functions": EMPTY,
    "previous_response_id": EMPTY,
    "truncation": ("disabled",),
    # Anthropic
    "context_management": (*EMPTY, {"edits": []}, *_KEEP_THINKING),  # Claude Code always asks to keep it.
    "mcp_servers": EMPTY,
    "thread": NULL,
    # vLLM
    "chat_template": EMPTY,
    "documents": EMPTY,
    "media_io_kwargs": EMPTY,
    "multi_modal_data": EMPTY,
    "previous_input_messages": EMPTY,
    "prompt_embeds": EMPTY,
    "truncation_side": ("left",),
    # SGLang
    "audio_data": EMPTY,
    "doc_split_options": NULL,
    "image_data": EMPTY,
    "images": EMPTY,
    "images_config": EMPTY,
    "input_embeds": EMPTY,
    "input_ids": EMPTY,
    "max_dynamic_patch": NULL,
    "min_dynamic_patch": NULL,
    "session_params": EMPTY,
    "task": EMPTY,
    "video_data": EMPTY,
}

GENERATION_FIELDS: Unsupported = PROMPT_FIELDS | {
    # Some of Ekiden's own routes honour these.
    "echo": FALSE,
    "logprobs": FALSE,
    "output_config": EMPTY,
    "output_format": (*EMPTY, {"type": "text"}),
    "prompt_logprobs": NULL,
    "text": (*EMPTY, {"format": {"type": "text"}}),
    "thinking_token_budget": (-1,),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
    # OpenAI
    "audio": NULL,
    "background": FALSE,
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"], []),
    "moderation": NULL,
    "suffix": EMPTY,
    "verbosity": ("medium",),
    "web_search_options": NULL,  # Even an empty object turns the search on.
    # Anthropic
    "compaction": NULL,
    "container": EMPTY,
    "resumption": ({"type": "disabled"},),
    # vLLM
    "ec_transfer_params": EMPTY,
    "enable_response_messages": FALSE,
    "guided_whitespace_pattern": NULL,
    "include_reasoning": (True,),
    "kv_transfer_params": EMPTY,
    "logits_processors": EMPTY,
    "logprob_token_ids": EMPTY,
    "repetition_detection": (*EMPTY, {"max_pattern_size": 0, "min_pattern_size": 0, "min_count": 0}),
    "return_prompt_text": FALSE,
    "return_tokens_as_token_ids": FALSE,
    "return_weight_versions": FALSE,
    "structural_tag": EMPTY,
    "use_beam_search": FALSE,
    "vllm_xargs": EMPTY,
    "watermarking": FALSE,
    # SGLang
    "custom_logit_processor": EMPTY,
    "custom_params": EMPTY,
    "lora_path": (*EMPTY, [None]),
    "return_flat_raw_output_top_logprobs": FALSE,
    "return_flat_raw_sampling_mask": FALSE,
    "return_hidden_states": FALSE,
    "return_input_ids_in_sglext": FALSE,
    "return_meta_info": FALSE,
    "return_output_ids_in_sglext": FALSE,
    "return_prompt_token_ids": FALSE,
    "return_routed_experts": FALSE,
    "return_sampling_mask": FALSE,
    "sampling_params": EMPTY,
    "separate_reasoning": (True,),
    "stop_regex": EMPTY,
    "watermark": EMPTY,
}
