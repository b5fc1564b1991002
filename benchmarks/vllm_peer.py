"""Starts vLLM with its defaults, and compiles its models ahead of the measurements."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from servers import ServerProcess

# vLLM logs this when its processes have done their imports, and before any of them uses the GPU.
BEFORE_GPU_USE = "Initializing a V1 LLM engine"
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_KERNELS = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache")
# With a KV cache of one byte, vLLM exits as soon as it has compiled the model. None of these is in its cache's key.
_COMPILE_ONLY = "--load-format", "dummy", "--gpu-memory-utilization", "0.01", "--kv-cache-memory-bytes", "1"
_COMPILE_SECONDS = 180


def launch(command: Sequence[str], model: Path, log: Path, *flags: str) -> ServerProcess:
    arguments = [*command, str(model), "--host", "127.0.0.1", "--disable-uvicorn-access-log", *flags]
    return ServerProcess(arguments, log, _OFFLINE | {"TRITON_CACHE_DIR": str(_KERNELS)})


def count_kernels() -> int:
    """Count what Triton has compiled. vLLM compiles some kernels only when a step first needs them."""
    return sum(1 for _ in _KERNELS.glob("*/*.cubin"))


def compile_side_by_side(command: Sequence[str], models: Sequence[tuple[Path, Sequence[str]]], logs: Path) -> None:
    """Fill vLLM's compile cache for models, with their flags, that fit the GPU together. Failures are harmless."""
    deadline = time.monotonic() + _COMPILE_SECONDS
    with ExitStack() as stack:
        processes = [
            stack.enter_context(launch(command, model, logs / f"compile-{index}.log", *flags, *_COMPILE_ONLY))
            for index, (model, flags) in enumerate(models)
        ]
        for process in processes:
            process.wait_for_exit(max(0, deadline - time.monotonic()))


def version(process: ServerProcess) -> str:
    return re.search(rf"{BEFORE_GPU_USE} \(v(.*?)\)", process.log.read_text(errors="replace"))[1]
