"""Translates the names of vLLM's arguments, for the command line and for `LLM`. Nothing below them knows these."""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from ekiden.core.errors import StartupError
from ekiden.core.sampling import MAX_LOGPROBS

# What follows the flag. A switch takes nothing, and also has a form with --no-.
Takes = Literal["switch", "value", "values"]


class Renamed(NamedTuple):
    """Ekiden has this setting, under another name or with other values. None leaves it at its default."""

    setting: str
    convert: Callable[[Any], Any] = lambda value: value
    takes: Takes = "value"


class Expanded(NamedTuple):
    """It gives any number of Ekiden's settings."""

    convert: Callable[[Any], dict[str, Any]]
    takes: Takes = "value"


class Variable(NamedTuple):
    """The hub's library takes this from an environment variable."""

    variable: str
    takes: Takes = "value"


class Unneeded(NamedTuple):
    """No answer depends on it, so it gets a log line."""

    reason: str
    takes: Takes = "value"


class Unsupported(NamedTuple):
    """It is refused, unless its value asks for nothing."""

    reason: str
    neutral: tuple[str, ...] = ()
    takes: Takes = "value"


Row = Renamed | Expanded | Variable | Unneeded | Unsupported
_NOTHING = "", "none", "null", "{}", "[]", "false"


def parse_switch(value: object) -> bool:
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise ValueError("must be true or false") from None


def _count(value: object) -> int:
    """Parse a count in which, as in vLLM, k is 1,000 and K is 1,024."""
    if not (found := re.fullmatch(r"([+-]?[\d_]{1,15}|\d{1,15}\.\d{1,9}(?=[kmg]))([kKmMgG]?)", str(value).strip())):
        raise ValueError("must be a count such as 32768, 32K or 25.6k")
    power = "kmg".index(found[2].lower()) + 1 if found[2] else 0
    return int(Decimal(found[1]) * (1024 if found[2].isupper() else 1000) ** power)


def _length(value: object) -> int | None:
    return None if str(value).strip().lower() in ("auto", "-1") else _count(value)


def _dtype(value: object) -> str:
    name = str(value).removeprefix("torch.")
    return {"half": "float16", "float": "float32"}.get(name, name)


def _gibibytes(value: object) -> str:
    if not re.fullmatch(r"\d+(\.\d*)?|\.\d+", text := str(value).strip()):
        raise ValueError("must be a number of GiB")
    return f"{text}GiB"


def _hosts(value: object) -> str:
    hosts = [value] if isinstance(value, str) else value
    if not (isinstance(hosts, list | tuple | set) and all(isinstance(host, str) for host in hosts)):
        raise ValueError("must be a list of hosts")
    return ",".join(hosts)


def _draft_method(method: object) -> dict[str, Any]:
    if method in ("eagle3", "draft_model"):  # The model tells which.
        return {}
    if not (found := re.fullmatch(r"(ngram)(?:_gpu)?|(?:\w+_)?(mtp)", str(method))):
        raise ValueError("must have the method ngram, mtp, eagle3 or draft_model")
    return {"draft": found[1] or found[2]}


def _speculation(value: object) -> dict[str, Any]:
    """Read a speculative config. Its other keys tune vLLM's drafters, and no answer depends on them."""
    try:
        config = value if isinstance(value, dict) else json.loads(str(value))
    except ValueError:
        config = None
    if not isinstance(config, dict):
        raise ValueError("must be a JSON object")
    if config.get("rejection_sample_method") == "synthetic" or config.get("revision") or config.get("subfolder"):
        raise ValueError("must have no revision, subfolder or synthetic acceptance")
    method = _draft_method(config["method"]) if config.get("method") else {}
    if "assistant" in str(config.get("model")).lower():  # Gemma 4's MTP layers are a checkpoint of their own.
        method = {}
    if not (draft := method.get("draft") or config.get("model")) and config.get("method"):
        raise ValueError("must name the drafter's model")
    settings = {"draft": draft, "draft_tokens": config.get("num_speculative_tokens")}
    return {name: value for name, value in settings.items() if value is not None}


def _rows(row: Row, values: str = "", switches: str = "", lists: str = "") -> dict[str, Row]:
    """Give these names one row, apart from what follows them."""
    names: dict[Takes, str] = {"value": values, "switch": switches, "values": lists}
    return {name: row._replace(takes=takes) for takes, text in names.items() for name in text.split()}


_QUANTISED = "awq", "awq_marlin", "compressed-tensors", "modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp4"
_IN_A_COPY = "serve a copy of the model's folder that has the change"
TABLE: dict[str, Row] = {
    "tensor_parallel_size": Renamed("tp"),
    "enable_expert_parallel": Renamed("enable_expert_parallel", parse_switch, "switch"),
    "max_num_seqs": Renamed("max_requests"),
    "max_num_batched_tokens": Renamed("max_step_tokens", _count),
    "max_model_len": Renamed("max_model_len", _length),
    "dtype": Renamed("dtype", _dtype),
    "device_memory_utilization": Renamed("gpu_memory_utilization"),
    "enforce_eager": Renamed("eager", parse_switch, "switch"),
    "enable_prefix_caching": Renamed("prefix_cache", parse_switch, "switch"),
    "kv_offloading_size": Renamed("host_cache", _gibibytes),
    "language_model_only": Renamed("encoder", lambda value: 0 if parse_switch(value) else None, "switch"),
    "allowed_media_domains": Renamed("image_hosts", _hosts, "values"),
    "max_num_queued_reqs": Renamed("max_queue", _count),
    "shutdown_timeout": Renamed("drain_seconds"),
    "ssl_certfile": Renamed("tls_cert"),
    "ssl_keyfile": Renamed("tls_key"),
    "speculative_config": Expanded(_speculation),
    "spec_method": Expanded(_draft_method),
    "spec_model": Renamed("draft"),
    "spec_tokens": Renamed("draft_tokens"),
    "download_dir": Variable("HF_HUB_CACHE"),
    "hf_token": Variable("HF_TOKEN"),
    **_rows(
        Unneeded("tool calls, reasoning and the form of content are detected from the chat template"),
        "tool_call_parser reasoning_parser chat_template_content_format",
        "enable_auto_tool_choice enable_reasoning",
    ),
    **_rows(Unneeded("no code from a checkpoint is run"), "code_revision", "trust_remote_code"),
    **_rows(Unneeded("each request takes its own seed"), "seed"),
    **_rows(
        Unneeded("chunked prefill, priorities and overlapped steps are always on"),
        "scheduling_policy long_prefill_token_threshold max_num_partial_prefills max_long_partial_prefills "
        "num_scheduler_steps stream_interval swap_space preemption_mode",
        "enable_chunked_prefill async_scheduling disable_chunked_mm_input disable_async_output_proc",
    ),
    **_rows(
        Unneeded("Ekiden lays out its own caches"),
        "block_size prefix_caching_hash_algo kv_offloading_backend mamba_cache_mode mamba_block_size "
        "mamba_cache_dtype mamba_ssm_cache_dtype mm_processor_cache_gb mm_processor_cache_type",
        "disable_hybrid_kv_cache_manager disable_mm_preprocessor_cache skip_mm_profiling use_v2_block_manager",
    ),
    **_rows(
        Unneeded("Ekiden chooses its own kernels and CUDA graphs"),
        "attention_backend attention_config moe_backend linear_backend mamba_backend kernel_config compilation_config "
        "optimization_level performance_mode max_cudagraph_capture_size max_seq_len_to_capture "
        "guided_decoding_backend mm_encoder_attn_backend mm_encoder_tp_mode",
        "disable_custom_all_reduce disable_cascade_attn enable_flashinfer_autotune",
        "cudagraph_capture_sizes cuda_graph_sizes",
    ),
    **_rows(
        Unneeded("Ekiden starts its own processes, and loads its own way"),
        "distributed_executor_backend api_server_count renderer_num_workers max_parallel_loading_workers "
        "safetensors_load_strategy model_loader_extra_config data_parallel_backend",
        "use_tqdm_on_load disable_frontend_multiprocessing worker_use_ray",
        "ignore_patterns",
    ),
    **_rows(
        Unneeded("`--log-level` sets what is logged, and metrics are always served"),
        "uvicorn_log_level max_log_len disable_access_log_for_endpoints",
        "disable_log_stats disable_log_requests enable_log_requests enable_log_outputs disable_uvicorn_access_log "
        "log_error_stack enable_server_load_tracking aggregate_engine_logging enable_metrics",
    ),
    **_rows(
        Unneeded("the router always does that"),
        "sse_keep_alive_interval",
        "enable_prompt_tokens_details enable_request_id_headers enable_tokenizer_info_endpoint",
    ),
    **_rows(Unneeded("only the context limits a request's images"), "limit_mm_per_prompt"),
    "max_logprobs": Unsupported(
        f"a request may ask for up to {MAX_LOGPROBS}", tuple(map(str, range(MAX_LOGPROBS + 1)))
    ),
    **_rows(
        Unsupported("there is no LoRA. Merge the adapter into the weights"),
        "max_loras max_lora_rank max_cpu_loras lora_dtype",
        "enable_lora fully_sharded_loras",
        "lora_modules",
    ),
    **_rows(
        Unsupported("a model is split only by `--tp`", ("1",)),
        "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size",
    ),
    **_rows(
        Unsupported("experts stay where they are loaded, and tokens meet them by an all-reduce"),
        "all2all_backend",
        "enable_eplb",
    ),
    **_rows(
        Unsupported("`--prefill` and `--decode` count the workers", ("1",)),
        "data_parallel_size data_parallel_size_local",
    ),
    **_rows(Unsupported("a worker spans hosts by `--tp-hosts`", ("1",)), "nnodes"),
    **_rows(Unsupported("a worker spans hosts by `--tp-hosts`", ("0",)), "node_rank", "headless"),
    **_rows(Unsupported("prefill and decode hand over KV cache by themselves"), "kv_transfer_config kv_events_config"),
    "quantization": Unsupported(
        "the format is read from the checkpoint, so leave it out. `ekiden quantize` writes a copy in FP8", _QUANTISED
    ),
    **_rows(Unsupported("`--memory` sets a worker's memory"), "kv_cache_memory_bytes num_gpu_blocks_override"),
    "cpu_offload_gb": Unsupported("weights stay on the device", ("0", "0.0")),
    **_rows(
        Unsupported(_IN_A_COPY),
        "tokenizer tokenizer_revision hf_config_path hf_overrides rope_scaling rope_theta override_generation_config",
        "disable_sliding_window skip_tokenizer_init",
    ),
    "generation_config": Unsupported("the checkpoint gives the defaults of sampling", ("auto",)),
    **_rows(
        Unsupported(
            "only transformers' files are read", ("auto", "hf", "safetensors", "fastsafetensors", "deepseek_v32")
        ),
        "load_format config_format tokenizer_mode",
    ),
    **_rows(
        Unsupported("Ekiden's own models run, and only generate text", ("auto", "generate", "vllm")),
        "task runner convert model_impl pooler_config",
    ),
    "logprobs_mode": Unsupported("logprobs are those of the raw logits", ("raw_logprobs",)),
    "structured_outputs_config": Unsupported("grammars have one back end, and no settings"),
    "allowed_local_media_path": Unsupported("images come as data, or from `--image-hosts`"),
    **_rows(
        Unsupported("give that in each request"),
        "default_chat_template_kwargs mm_processor_kwargs",
        "return_tokens_as_token_ids enable_force_include_usage",
    ),
    **_rows(
        Unsupported("there are no plugins"),
        "tool_parser_plugin reasoning_parser_plugin tool_server middleware worker_cls worker_extension_cls",
        lists="logits_processors",
    ),
    **_rows(Unsupported("there is no such mode"), switches="enable_sleep_mode enable_prompt_embeds enable_mm_embeds"),
    **_rows(
        Unsupported("put a proxy in front for that", ("0",)),
        "uds root_path allowed_origins allowed_methods allowed_headers ssl_ca_certs ssl_cert_reqs ssl_ciphers",
        "allow_credentials",
    ),
    "response_role": Unsupported("the assistant answers", ("assistant",)),
    "otlp_traces_endpoint": Unsupported("set `OTEL_EXPORTER_OTLP_ENDPOINT`"),
}
SHORT_FLAGS = {
    "-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-dp": "data_parallel_size",
    "-dcp": "decode_context_parallel_size", "-pcp": "prefill_context_parallel_size", "-ep": "enable_expert_parallel",
    "-q": "quantization", "-cc": "compilation_config", "-ac": "attention_config", "-sc": "speculative_config",
    "-O": "optimization_level", "-asc": "api_server_count", "-dpl": "data_parallel_size_local",
}  # fmt: skip


class Translation(NamedTuple):
    settings: dict[str, Any]  # By Ekiden's names.
    variables: dict[str, str]  # For the environment.
    notes: list[str]  # A log line for each argument that has no effect.


def translate(arguments: Mapping[str, Any], spell: Callable[[str], str] = str) -> Translation:
    """Translate keyword arguments. Those that are not in the table stay, and of two for one setting the later wins.

    `spell` gives a name as the user wrote it. No message has a value that could be a secret.
    """
    translation = Translation({}, {}, [])
    if arguments.get("spec_method") in ("eagle3", "draft_model") and not arguments.get("spec_model"):
        raise StartupError(f"{spell('spec_method')} {arguments['spec_method']} needs {spell('spec_model')}")
    for name, value in arguments.items():
        match TABLE.get(name):
            case None:
                translation.settings[name] = value
            case _ if value is None:
                pass
            case Renamed() | Expanded() as row:
                try:
                    converted = row.convert(value)
                    translation.settings.update({row.setting: converted} if isinstance(row, Renamed) else converted)
                except ValueError as error:
                    raise StartupError(f"{spell(name)} is {value!r}, and {error}") from None
            case Variable(variable):
                translation.variables[variable] = str(value)
            case Unsupported(reason, neutral) if str(value).strip().lower() not in (*neutral, *_NOTHING):
                given = f" {value!s:.40}" if neutral and not isinstance(value, bool) else ""
                raise StartupError(f"{spell(name)}{given} is not supported: {reason}")
            case Unsupported():
                translation.notes.append(f"{spell(name)} has no effect with this value")
            case Unneeded(reason):
                translation.notes.append(f"{spell(name)} has no effect: {reason}")
    return translation
