"""The flags that commands share. Each is also an EKIDEN_* variable."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import typer

from ekiden.cli.credentials import read_api_keys, read_client_key, read_lines, read_secret, read_tls_path
from ekiden.cli.model_source import ModelSource
from ekiden.core.errors import StartupError
from ekiden.core.logs import FORMAT_VARIABLE, LEVEL_VARIABLE, start_logging
from ekiden.core.network import NIXL_BACKEND_VARIABLE
from ekiden.core.settings import EngineSettings, parse_budgets
from ekiden.router.options import DEFAULT_QUEUE, parse_hosts

if TYPE_CHECKING:
    from ekiden.core.access import Access
    from ekiden.core.checkpoint import Checkpoint
    from ekiden.core.membership import Role


def flag(name: str, help: str, **options: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"EKIDEN_{name.upper().replace('-', '_')}", help=help, **options)


def drop_service_links() -> None:
    """Remove Kubernetes' service links from the environment.

    For a Service named ekiden, Kubernetes sets EKIDEN_PORT to a URL, which was never meant as the flag.
    """
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"EKIDEN_(\w+_)?PORT", name) and re.match(r"(tcp|udp|sctp)://", value):
            del os.environ[name]


def _engine_flag(name: str, help: str) -> Any:
    return flag(name, help, rich_help_panel="Engine")


def _export_nixl_backend(name: str) -> None:
    os.environ[NIXL_BACKEND_VARIABLE] = name


Model = Annotated[
    str, typer.Argument(envvar="EKIDEN_MODEL", help="A model's name on the Hugging Face hub, or a folder.")
]
Revision = Annotated[str | None, flag("revision", "A branch, tag or commit of a model on the hub.")]
# `ModelCommand` has read it before the other flags are parsed.
Config = Annotated[Path | None, flag("config", "A YAML file of flags. The command line wins.", expose_value=False)]
LOOPBACK = "127.0.0.1"
Json = Annotated[bool, flag("json", "Print JSON.")]
Host = Annotated[str, flag("host", "The server's address.")]
Port = Annotated[int, flag("port", "The HTTP port.", min=0, max=65535)]
GrpcPort = Annotated[int, flag("grpc-port", "The port of the public gRPC API.", min=0, max=65535)]
Redis = Annotated[str, flag("redis", "The Redis in which workers register, as redis://HOST:PORT or rediss://.")]
MaxQueue = Annotated[int, flag("max-queue", "Sequences that may wait for a first token. More get 429.", min=1)]
DrainSeconds = Annotated[int, flag("drain-seconds", "How long its work may go on after SIGTERM.", min=0, max=10**9)]
ApiKey = Annotated[str | None, flag("api-key", "The key to send.", callback=read_client_key)]
AdvertiseHost = Annotated[str | None, flag("advertise-host", "The name by which others reach it.")]
MetricsPort = Annotated[int | None, flag("metrics-port", "An HTTP port for metrics and probes.", min=1, max=65535)]
NixlBackend = Annotated[
    Literal["ucx", "libfabric"],
    flag(
        "nixl-backend",
        "What carries the KV cache between workers. EFA needs libfabric.",
        case_sensitive=False,
        callback=_export_nixl_backend,
        expose_value=False,
    ),
]
Tls = Annotated[bool, flag("tls", "Call it over HTTPS. SSL_CERT_FILE may name a private authority.")]


def _source(
    model: Model,
    revision: Revision = None,
    chat_template: Annotated[
        str | None, flag("chat-template", "A Jinja file that replaces the model's own. Give all services the same.")
    ] = None,
    config: Config = None,
) -> ModelSource:
    return ModelSource(model, revision, chat_template)


def _access(
    cluster_secret: Annotated[
        str | None, flag("cluster-secret", "What routers and workers show to call a worker.", callback=read_secret)
    ] = None,
    cluster_tls: Annotated[
        Path | None,
        flag("cluster-tls", "A folder with ca.crt, tls.crt and tls.key, for mutual TLS.", callback=read_tls_path),
    ] = None,
) -> "Access":
    from ekiden.core.access import Access, Identity

    identity = Identity.in_folder(cluster_tls.expanduser()).check("--cluster-tls") if cluster_tls else None
    return Access(cluster_secret or "", identity)


def _logging(
    log_format: Annotated[Literal["text", "json"], flag("log-format", "json writes an object on each line.")] = "text",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        flag("log-level", "debug adds a line for each request in each service.", case_sensitive=False),
    ] = "info",
) -> Callable[[str], None]:
    os.environ.update({FORMAT_VARIABLE: log_format, LEVEL_VARIABLE: log_level})
    return start_logging


def _gateway(
    host: Host = LOOPBACK,
    port: Port = 8000,
    grpc_port: GrpcPort = 50051,
    api_keys: Annotated[
        list[str] | None,
        flag("api-key", "A key that admits clients. Repeat it for each tenant.", callback=read_api_keys),
    ] = None,
    anonymous: Annotated[bool, flag("anonymous", "Serve beyond loopback without a key.")] = False,
    tls_cert: Annotated[
        Path | None, flag("tls-cert", "A certificate chain, with which both ports use TLS.", callback=read_tls_path)
    ] = None,
    tls_key: Annotated[Path | None, flag("tls-key", "Its key, unless that is in the same file.")] = None,
    served_model_names: Annotated[
        list[str] | None,
        flag("served-model-name", "The model's names for clients. Replies have the first.", callback=read_lines),
    ] = None,
    image_hosts: Annotated[
        str, flag("image-hosts", "Hosts from which image URLs may be fetched, such as example.com,*.cdn.example.com.")
    ] = "",
    chat_date: Annotated[
        datetime | None,
        flag("chat-date", "The day that chat templates print. By default, today in UTC.", formats=["%Y-%m-%d"]),
    ] = None,
    max_queue: MaxQueue = DEFAULT_QUEUE,
    handoff: Annotated[
        Literal["auto", "always"],
        flag("handoff", "auto lets decode compute a prompt when that costs less.", case_sensitive=False),
    ] = "auto",
) -> dict[str, Any]:
    """Return the gateways' fields of `RouterOptions`. It refuses now what would fail after the model has loaded."""
    from ekiden.core.access import Identity
    from ekiden.core.rpc import is_loopback, listen

    if tls_key and not tls_cert:
        raise StartupError("--tls-key needs --tls-cert")
    if not (api_keys or anonymous or is_loopback(host)):
        raise StartupError(
            f"--host is {host!r}, where other machines could use this router. "
            "Give --api-key, or --anonymous to serve whoever reaches it"
        )
    identity = Identity(tls_cert.expanduser(), (tls_key or tls_cert).expanduser()) if tls_cert else None
    with listen(host, port, "--port"), listen(host, grpc_port, "--grpc-port"):
        return {
            "host": host, "port": port, "grpc_port": grpc_port, "max_queue": max_queue,
            "api_keys": tuple(api_keys or ()), "anonymous": anonymous,
            "identity": identity and identity.check("--tls-cert and --tls-key"),
            "served_model_names": tuple(served_model_names or ()), "image_hosts": parse_hosts(image_hosts),
            "chat_date": chat_date and chat_date.date(), "always_hand_off": handoff == "always",
        }  # fmt: skip


def _engine_settings(
    device: Annotated[str, _engine_flag("device", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        str, _engine_flag("dtype", "auto, bfloat16, float16 or float32. auto is the model's own, or float32 on a CPU.")
    ] = "auto",
    kv_cache_dtype: Annotated[
        str, _engine_flag("kv-cache-dtype", "auto, which is --dtype, or fp8, which halves a 16-bit KV cache.")
    ] = "auto",
    memory: Annotated[
        str | None,
        _engine_flag("memory", "All that one worker may use: a size such as 2GiB, or a fraction of the device."),
    ] = None,
    gpu_memory_utilization: Annotated[
        float | None, _engine_flag("gpu-memory-utilization", "The fraction of a GPU that all its workers divide.")
    ] = None,
    host_cache: Annotated[
        str, _engine_flag("host-cache", "Host memory for evicted KV cache, such as 64GiB. For several workers, in all.")
    ] = "0",
    max_model_len: Annotated[int | None, _engine_flag("max-model-len", "Tokens of a prompt and its answer.")] = None,
    max_requests: Annotated[int | None, _engine_flag("max-requests", "Sequences that a worker runs at once.")] = None,
    max_step_tokens: Annotated[
        int | None,
        _engine_flag("max-step-tokens", "The most tokens in one step. Longer prompts get chunked prefill."),
    ] = None,
    eager: Annotated[bool, _engine_flag("eager", "Capture no CUDA graphs.")] = False,
    no_prefix_cache: Annotated[bool, _engine_flag("no-prefix-cache", "Reuse no KV cache between requests.")] = False,
    tp: Annotated[int, _engine_flag("tp", "Tensor parallelism: devices of each prefill or decode worker.")] = 1,
    prefill_tp: Annotated[int | None, _engine_flag("prefill-tp", "In place of --tp, for prefill.")] = None,
    decode_tp: Annotated[int | None, _engine_flag("decode-tp", "In place of --tp, for decode.")] = None,
    tp_slices: Annotated[
        int | None,
        _engine_flag("tp-slices", "Every TP size that divides this gives the same bits. By default, the TP size."),
    ] = None,
    enable_expert_parallel: Annotated[
        bool,
        _engine_flag(
            "enable-expert-parallel",
            "Give each rank whole experts. With MLA, also its own requests: more cache, slower prefill.",
        ),
    ] = False,
    draft: Annotated[
        str, _engine_flag("draft", "Speculative decoding: auto, none, ngram, mtp, a smaller model or an EAGLE-3 head.")
    ] = "auto",
    draft_tokens: Annotated[
        int | None, _engine_flag("draft-tokens", "Always draft this many, and not only as many as pay.")
    ] = None,
    max_image_tokens: Annotated[int | None, _engine_flag("max-image-tokens", "Larger images are scaled down.")] = None,
    max_video_tokens: Annotated[int | None, _engine_flag("max-video-tokens", "Larger videos are scaled down.")] = None,
    max_batch_images: Annotated[
        int | None, _engine_flag("max-batch-images", "Images that are encoded at once.")
    ] = None,
    image_budgets: Annotated[
        str, _engine_flag("image-budgets", "Tokens of the encoder's graphs, such as 256,1024.")
    ] = "",
) -> EngineSettings:
    return EngineSettings(
        device, dtype, memory, max_model_len, max_requests, max_step_tokens, eager, not no_prefix_cache, tp,
        max_image_tokens, max_batch_images, parse_budgets(image_budgets), host_cache, kv_cache_dtype,
        gpu_memory_utilization, max_video_tokens, draft, draft_tokens, tp_slices, enable_expert_parallel, prefill_tp,
        decode_tp,
    )  # fmt: skip


class Workers(NamedTuple):
    """The workers that one command starts."""

    encoder: int | None
    prefill: int
    decode: int

    def roles(self, checkpoint: "Checkpoint") -> "list[Role]":
        """Return the role of each."""
        encoders = checkpoint.has_vision if self.encoder is None else self.encoder
        if encoders and not checkpoint.has_vision:
            raise StartupError(f"--encoder is {encoders}, but {checkpoint.name} is a text model, and has no encoder")
        counts: dict[Role, int] = {"prefill": self.prefill, "decode": self.decode, "encoder": encoders}
        return [role for role, count in counts.items() for _ in range(count)]


def _workers(
    prefill: Annotated[
        int, flag("prefill", "Prefill workers. With 0, decode workers compute prompts.", min=0, max=64)
    ] = 1,
    decode: Annotated[int, flag("decode", "Decode workers.", min=1, max=64)] = 1,
    encoder: Annotated[
        int | None, flag("encoder", "Image encoders: 1 for a vision model, or else 0.", min=0, max=64)
    ] = None,
) -> Workers:
    return Workers(encoder, prefill, decode)


_GROUPS: dict[str, Callable[..., Any]] = {
    "log_as": _logging,
    "source": _source,
    "gateway": _gateway,
    "access": _access,
    "settings": _engine_settings,
    "wanted": _workers,
}


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command groups of flags. A parameter with a group's name stands for them, and gets what they make."""
    declared = inspect.signature(command).parameters
    groups = {name: inspect.signature(make).parameters for name, make in _GROUPS.items() if name in declared}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        made = {name: _GROUPS[name](**{key: arguments.pop(key) for key in flags}) for name, flags in groups.items()}
        command(**made, **arguments)

    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    parameters += [parameter for flags in groups.values() for parameter in flags.values()]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
