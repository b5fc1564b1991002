"""What `ekiden doctor` checks of this machine."""

import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator

import redis
import torch

from ekiden.cli.fabric_checks import check_fabric
from ekiden.cli.finding import Finding
from ekiden.core.access import Access
from ekiden.core.errors import StartupError
from ekiden.core.membership import ROLES, open_membership, registry_key
from ekiden.core.network import nixl_backend
from ekiden.core.settings import format_size
from ekiden.kv_transfer.backend import variable_prefix
from ekiden.kv_transfer.link import SLOW_FOR_GPUS
from ekiden.worker import environment

TRANSFER_SECONDS = 120
_SCRATCH_BYTES = 2 * 2**30


def examine(redis_url: str) -> Iterator[Finding]:
    yield from check_gpus()
    yield from check_fabric()
    yield check_memlock()
    yield check_shared_memory()
    yield check_redis(redis_url)
    gpus_with_room = [
        f"cuda:{index}" for index in range(torch.cuda.device_count()) if _free_bytes(index) > _SCRATCH_BYTES
    ]
    if torch.cuda.is_available() and not gpus_with_room:
        found = f"none has {format_size(_SCRATCH_BYTES)} free, so only the CPU's transfer is tried"
        yield Finding("GPUs", "warning", found, "Run this again while no worker is running.")
    devices = gpus_with_room or ["cpu"]
    yield from check_transfer(devices[0], devices[-1])


def _free_bytes(gpu: int) -> int:
    try:
        return torch.cuda.mem_get_info(gpu)[0]
    except RuntimeError:  # It is full, or another process has it to itself.
        return 0


def check_gpus() -> Iterator[Finding]:
    if not torch.cuda.is_available():
        if not shutil.which("nvidia-smi"):
            yield Finding("GPUs", "note", "none, so workers will use the CPU")
        elif not torch.version.cuda:
            yield Finding("GPUs", "failed", "PyTorch is its CPU build", "Install a CUDA build of torch.")
        else:
            remedy = f"Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows a driver for CUDA {torch.version.cuda}."
            yield Finding("GPUs", "failed", "PyTorch sees none", remedy)
        return
    for index in range(torch.cuda.device_count()):
        free, total = map(format_size, (_free_bytes(index), torch.cuda.get_device_properties(index).total_memory))
        found = f"{torch.cuda.get_device_name(index)}, {free} of {total} free"
        is_old = torch.cuda.get_device_capability(index) < (8, 0)
        remedy = "Use a GPU of compute capability 8.0 or more, which bfloat16 needs." if is_old else ""
        yield Finding(f"cuda:{index}", "failed" if is_old else "ok", found, remedy)
    if not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        yield Finding("C compiler", "failed", "none", "Install gcc, with which Triton builds its launchers.")
    try:
        environment.check_allocator(torch.device("cuda"))
    except StartupError as error:
        yield Finding("allocator", "failed", "cannot share memory", f"{error}.")


def check_memlock() -> Finding:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if hard_limit == resource.RLIM_INFINITY or environment.may_lock_any_memory():
        return Finding("memlock", "ok", "unlimited")
    if not any(environment.RDMA_DEVICES.glob("uverbs*")):
        return Finding("memlock", "ok", f"{format_size(hard_limit)}, which only RDMA would mind")
    return Finding(
        "memlock", "warning", format_size(hard_limit), "Set `ulimit -l unlimited`, or add the capability IPC_LOCK."
    )


def check_shared_memory() -> Finding:
    try:
        return Finding("/dev/shm", "ok", f"{format_size(environment.check_shared_memory())} free")
    except StartupError as error:
        return Finding("/dev/shm", "failed", "too small", f"{error}.")


def check_redis(url: str) -> Finding:
    if not url:
        return Finding("Redis", "note", "not checked, as there is no --redis")
    open_membership(url, Access())
    try:
        with redis.Redis.from_url(url, socket_timeout=2, socket_connect_timeout=2) as client:
            now = client.time()[0]
            counts = (f"{client.zcount(registry_key(role), now, '+inf')} {role}" for role in ROLES)
            return Finding("Redis", "ok", f"answers, and knows these workers: {', '.join(counts)}")
    except redis.AuthenticationError as error:
        return Finding("Redis", "failed", str(error), "Give redis://:PASSWORD@HOST, with the password percent-encoded.")
    except redis.RedisError as error:
        remedy = "Check that it runs and can be reached. With TLS, give rediss:// and perhaps ?ssl_ca_certs=FILE."
        return Finding("Redis", "failed", str(error), remedy)


def check_transfer(target: str, source: str) -> Iterator[Finding]:
    output, subject = _run_transfer(target, source), f"{source} to {target}"
    is_ucx, prefix = nixl_backend() == "ucx", variable_prefix()
    settings = ", ".join(name for name in sorted(os.environ) if name.startswith(prefix))
    remedy = f"Try without {settings}." if settings else f"{prefix}LOG_LEVEL=debug ekiden serve shows what it tries."
    if not is_ucx:
        remedy += " This transfer needs EFA, as libfabric's TCP does not work on loopback."
    # UCX logs each connection's lanes, as in rma(sysv/memory tcp/eth0).
    lanes = " ".join(re.findall(r"\w\(([\w/:. -]+)\)", "\n".join(re.findall(r"cfg#\d+ .*", output))))
    transports = sorted({lane.partition("/")[0] for lane in lanes.split() if "/" in lane} - {"self"})
    if not (rate := re.search(r"^rate (\S+)", output, re.MULTILINE)):
        problems = re.findall(r"^problem (.*)", output, re.MULTILINE) or output.strip().splitlines()[-1:]
        yield Finding(subject, "failed", "".join(problems[:1]) or "the transfer crashed", remedy)
        return
    if is_ucx:
        yield Finding("UCX transports", "ok", ", ".join(transports) or "UCX did not say")
    is_slow = target != "cpu" and float(rate[1]) < SLOW_FOR_GPUS
    found = f"{float(rate[1]) / 1e9:.1f} GB/s between two processes"
    needs = " Both must see both GPUs and share an IPC namespace." if is_ucx else ""
    remedy = f"That is TCP's speed.{needs} {remedy}" if is_slow else ""
    yield Finding(subject, "warning" if is_slow else "ok", found, remedy)


def _run_transfer(*devices: str) -> str:
    command = [sys.executable, "-P", "-m", "ekiden.cli.trial_transfer", *devices]
    variables = os.environ | {"UCX_LOG_LEVEL": "info", "UCX_LOG_FILE": "stderr"}
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, process_group=0
    ) as process:
        try:
            return process.communicate(timeout=TRANSFER_SECONDS)[0]
        except subprocess.TimeoutExpired:
            return f"problem the transfer did not end within {TRANSFER_SECONDS} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
