"""What `ekiden serve` checks and prepares before its children start to work. It also holds the shared weights."""

import logging
import secrets
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import torch

from ekiden.cli.flags import LOOPBACK
from ekiden.cli.supervisor import Child
from ekiden.cli.worker_layout import Placed, lay_out, log_memory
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
from ekiden.parallel.ranks import Ranks
from ekiden.router.options import RouterOptions
from ekiden.worker.environment import check_allocator
from ekiden.worker.options import WorkerOptions

log = logging.getLogger(__name__)


def assign_children(
    router: Child,
    workers: list[Child],
    roles: list[Role],
    settings: EngineSettings,
    options: RouterOptions,
    folder: Path,
) -> list[torch.Tensor]:
    """Plan the workers, and send each child its options.

    Returns the weights that workers share, which the caller must keep while they run.
    """
    checkpoint = options.checkpoint
    placed = lay_out(checkpoint, settings, roles)
    check_allocator(placed[0].plan.device)
    host_devices(placed[0].plan.device, settings.tp)
    plans_by_device = _by_device(placed)
    for plans in plans_by_device.values():
        # On a CPU all ranks draw on the same memory. On GPUs each checks its own as it starts.
        check_free([plan for plan in plans for _ in range(_ranks_sharing_memory(plan))])
    check_host_free([plan for _, plan in placed for _ in range(settings.tp if isinstance(plan, Plan) else 1)])
    log_memory(placed)
    dtype = placed[0].plan.dtype
    shards = [build_model(checkpoint, Weights(dtype, Ranks(rank, settings.tp))).weights for rank in range(settings.tp)]
    log.info("loading %s of weights", format_size(sum(shard.nbytes for shard in shards)))
    shards[0].locate(checkpoint)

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

    sharers = Counter(plan.device for role, plan in placed if role != "encoder" and plan.device.type == "cuda")
    shared_weights = {
        first: [
            shard.load(checkpoint, gpu) for shard, gpu in zip(shards, host_devices(first, settings.tp), strict=True)
        ]
        for first, count in sharers.items()
        if count > 1
    }
    digest = digest_weights(checkpoint) if shared_weights else ""
    time_sliced = {device: len(plans) for device, plans in plans_by_device.items() if len(plans) > 1}
    slicer_rows = {
        device: make_slicer_rows(folder / f"time-slicer-{device}", count) for device, count in time_sliced.items()
    }
    host = options.host if isinstance(directory, str) else LOOPBACK
    for child, (role, plan), address in zip(workers, placed, sockets, strict=True):
        shared = tuple(map(SharedWeights.offer, shared_weights.get(plan.device, ()) if role != "encoder" else ()))
        slicer_row = slicer_rows[plan.device].pop() if plan.device in slicer_rows else None
        child.assign(
            WorkerOptions(
                checkpoint,
                plan,
                directory,
                host,
                socket_address=address,
                shared=shared,
                shared_digest=digest if shared else "",
                slicer_row=slicer_row,
                drain_seconds=options.drain_seconds,
                access=options.access,
            )
        )
    return [memory for by_rank in shared_weights.values() for memory in by_rank]


def _ranks_sharing_memory(plan: DevicePlan) -> int:
    return plan.tp if isinstance(plan, Plan) and plan.device.type == "cpu" else 1


def _by_device(placed: list[Placed]) -> dict[torch.device, list[DevicePlan]]:
    plans: dict[torch.device, list[DevicePlan]] = defaultdict(list)
    for _, plan in placed:
        plans[plan.device].append(plan)
    return plans
