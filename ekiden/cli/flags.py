"""The flags that commands share. Each is also an EKIDEN_* variable."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from ekiden.core.settings import EngineSettings, parse_budgets


def flag(name: str, help: str, **options: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"EKIDEN_{name.upper().replace('-', '_')}", help=help, **options)


def drop_service_links() -> None:
    """For a Service named ekiden, Kubernetes sets EKIDEN_PORT to a URL, which was never meant as the flag."""
    for name, value in list(os.environ.items()):
        if re.fullmatch(r"EKIDEN_(\w+_)?PORT", name) and re.match(r"(tcp|udp|sctp)://", value):
            del os.environ[name]


def _engine_flag(name: str, help: str) -> Any:
    return flag(name, help, rich_help_panel="Engine")


Model = Annotated[
    str, typer.Argument(envvar="EKIDEN_MODEL", help="A model's name on the Hugging Face hub, or a folder.")
]
LOOPBACK = "127.0.0.1"
Json = Annotated[bool, flag("json", "Print JSON.")]
Host = Annotated[str, flag("host", "The server's address.")]
Port = Annotated[int, flag("port", "The HTTP port.", min=0, max=65535)]
GrpcPort = Annotated[int, flag("grpc-port", "The port of the public gRPC API.", min=0, max=65535)]
Redis = Annotated[str, flag("redis", "The Redis in which workers register, as redis://HOST:PORT or rediss://.")]
MaxQueue = Annotated[int, flag("max-queue", "Sequences that may wait for a first token. More get 429.", min=1)]
DrainSeconds = Annotated[int, flag("drain-seconds", "How long its work may go on after SIGTERM.", min=0, max=10**9)]
ApiKey = Annotated[str | None, flag("api-key", "The key that clients must send.")]
ImageHosts = Annotated[
    str, flag("image-hosts", "Hosts from which image URLs may be fetched, such as example.com,*.cdn.example.com.")
]


def _engine_settings(
    device: Annotated[str, _engine_flag("device", "auto, cpu, cuda or cuda:N.")] = "auto",
    dtype: Annotated[
        str, _engine_flag("dtype", "auto, bfloat16, float16 or float32. auto is the model's own, or float32 on a CPU.")
    ] = "auto",
    memory: Annotated[
        str | None,
        _engine_flag("memory", "All that one worker may use: a size such as 2GiB, or a fraction of the device."),
    ] = None,
    max_model_len: Annotated[int | None, _engine_flag("max-model-len", "Tokens of a prompt and its answer.")] = None,
    max_requests: Annotated[int | None, _engine_flag("max-requests", "Sequences that a worker runs at once.")] = None,
    max_step_tokens: Annotated[int | None, _engine_flag("max-step-tokens", "Tokens that one step computes.")] = None,
    eager: Annotated[bool, _engine_flag("eager", "Capture no CUDA graphs.")] = False,
    no_prefix_cache: Annotated[bool, _engine_flag("no-prefix-cache", "Reuse no cache between requests.")] = False,
    tp: Annotated[int, _engine_flag("tp", "Devices over which each prefill or decode worker is split.")] = 1,
    max_image_tokens: Annotated[int | None, _engine_flag("max-image-tokens", "Larger images are scaled down.")] = None,
    max_batch_images: Annotated[
        int | None, _engine_flag("max-batch-images", "Images that are encoded at once.")
    ] = None,
    image_budgets: Annotated[
        str, _engine_flag("image-budgets", "Tokens of the encoder's graphs, such as 256,1024.")
    ] = "",
) -> EngineSettings:
    return EngineSettings(
        device, dtype, memory, max_model_len, max_requests, max_step_tokens, eager, not no_prefix_cache, tp,
        max_image_tokens, max_batch_images, parse_budgets(image_budgets),
    )  # fmt: skip


def with_engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the engine's flags, which reach it as its first argument."""
    flags = inspect.signature(_engine_settings).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        command(_engine_settings(**{name: arguments.pop(name) for name in flags}), **arguments)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *flags.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
