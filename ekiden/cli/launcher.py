"""What `ekiden serve` and `workers` check and prepare before their children start. They hold the shared weights."""

import logging
import secrets
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ekiden.cli.flags import LOOPBACK
from ekiden.cli.supervisor import Child
from ekiden.cli.worker_layout import Placed, lay_out, log_memory
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import ROLES, Directory, Role
from ekiden.core.settings import EngineSettings, format_size
from ekiden.engine.memory import check_free, check_host_free
from ekiden.engine.plan import DevicePlan, Plan
from ekiden.engine.shared_weights import SharedWeights
from ekiden.engine.time_slicer import make_slicer_rows
from ekiden.engine.tp_leader import host_devices
from ekiden.models.registry import build_model
from ekiden.models.tensor_files import digest_weights
from ekiden.models.weights import Weights
from ekiden.router.options import RouterOptions
from ekiden.worker.environment import check_allocator
from ekiden.worker.options import WorkerOptions

log = logging.getLogger(__name__)


class Launch(NamedTuple):
    """The workers of this machine, planned and checked."""

    checkpoint: Checkpoint
    placed: list[Placed]
    shards: dict[int, list[Weights]]  # By TP size: one for each rank.


def plan_launch(checkpoint: Checkpoint, settings: EngineSettings, roles: list[Role]) -> Launch:
    placed = lay_out(checkpoint, settings, roles)
    check_allocator(placed[0].plan.device)
    engines = [plan for _, plan, _ in placed if isinstance(plan, Plan)]
    for plan in engines:
        host_devices(plan.device, plan.tp)
    for plans in _by_device(placed).values():
        # On a CPU all ranks draw on the same memory. On GPUs each checks its own as it starts.
        check_free([plan for plan in plans for _ in range(_ranks_sharing_memory(plan))])
    check_host_free([plan for _, plan, _ in placed for _ in range(plan.tp if isinstance(plan, Plan) else 1)])
    log_memory(placed)
    shards = {
        tp: [build_model(checkpoint, Weights(plan.dtype, replace(plan.ranks, rank=rank))).weights for rank in range(tp)]
        for tp, plan in {plan.tp: plan for plan in engines}.items()
    }
    log.info("loading %s of weights", format_size(sum(shard.nbytes for shard in shards[engines[0].tp])))
    shards[engines[0].tp][0].locate(checkpoint)
    return Launch(checkpoint, placed, shards)


def assign_children(
    router: Child, workers: list[Child], launch: Launch, options: RouterOptions, folder: Path
) -> list[torch.Tensor]:
    """Send the router and the workers their options. Returns what `assign_workers` does."""
    roles = [worker.role for worker in launch.placed]
    # Without Redis, each worker has a socket that a restart can take over, and that no other program can.
    sockets = [None if options.directory else f"unix-abstract:ekiden-{role}-{secrets.token_hex(8)}" for role in roles]
    directory: Directory = options.directory or {
        role: [address for address, owner in zip(sockets, roles, strict=True) if address and owner == role]
        for role in ROLES
    }
    access = options.access
    if not (options.directory or access.secret):  # Other users of this machine can reach such sockets too.
        access = replace(access, secret=secrets.token_hex())
    options = replace(options, directory=directory, access=access, worker_metrics=True)
    router.assign(replace(options, expected=Counter(roles)), on_restart=options)

    host = options.host if isinstance(directory, str) else LOOPBACK
    common = partial(WorkerOptions, directory=directory, host=host, drain_seconds=options.drain_seconds, access=access)
    return assign_workers(workers, launch, [partial(common, socket_address=address) for address in sockets], folder)


def assign_workers(
    workers: list[Child], launch: Launch, make_options: Sequence[Callable[..., WorkerOptions]], folder: Path
) -> list[torch.Tensor]:
    """Send each worker its options, to which this adds the checkpoint, its plan and what it shares with the others.

    Returns the weights that workers share, which the caller must keep while they run.
    """
    checkpoint, placed, shards = launch
    sharers = Counter(
        (plan.device, plan.tp) for _, plan, _ in placed if isinstance(plan, Plan) and plan.device.type == "cuda"
    )
    shared_weights = {
        first: [shard.load(checkpoint, gpu) for shard, gpu in zip(shards[tp], host_devices(first, tp), strict=True)]
        for (first, tp), count in sharers.items()
        if count > 1
    }
    digest = digest_weights(checkpoint) if shared_weights else ""
    time_sliced = {device: len(plans) for device, plans in _by_device(placed).items() if len(plans) > 1}
    slicer_rows = {
        device: make_slicer_rows(folder / f"time-slicer-{device}", count) for device, count in time_sliced.items()
    }
    for child, (role, plan, _), make in zip(workers, placed, make_options, strict=True):
        shared = tuple(map(SharedWeights.offer, shared_weights.get(plan.device, ()) if role != "encoder" else ()))
        slicer_row = slicer_rows[plan.device].pop() if plan.device in slicer_rows else None
        child.assign(
            make(checkpoint, plan, shared=shared, shared_digest=digest if shared else "", slicer_row=slicer_row)
        )
    return [memory for by_rank in shared_weights.values() for memory in by_rank]


def _ranks_sharing_memory(plan: DevicePlan) -> int:
    return plan.tp if isinstance(plan, Plan) and plan.device.type == "cpu" else 1


def _by_device(placed: list[Placed]) -> dict[torch.device, list[DevicePlan]]:
    plans: dict[torch.device, list[DevicePlan]] = defaultdict(list)
    for _, plan, _ in placed:
        plans[plan.device].append(plan)
    return plans
