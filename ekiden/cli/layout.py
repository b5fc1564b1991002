"""Where `ekiden serve` puts its workers, and the memory that each gets."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from rich.table import Table

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.membership import Role
from ekiden.core.settings import EngineSettings, format_size
from ekiden.engine.devices import choose_device
from ekiden.engine.plan import Plan, plan_workers


class Placed(NamedTuple):
    role: Role
    plan: Plan


def lay_out(checkpoint: Checkpoint, settings: EngineSettings, roles: Sequence[Role]) -> list[Placed]:
    """Workers take the visible GPUs in turn, unless `--device` names one."""
    any_gpu = choose_device(settings.device).type == "cuda" and ":" not in settings.device
    gpus = torch.cuda.device_count() if any_gpu else 0
    devices = [f"cuda:{index % gpus}" if gpus else settings.device for index in range(len(roles))]
    plans = {}
    for device in dict.fromkeys(devices):
        samplers = [role == "decode" for role, home in zip(roles, devices, strict=True) if home == device]
        plans[device] = iter(plan_workers(checkpoint, replace(settings, device=device), samplers))
    return [Placed(role, next(plans[device])) for role, device in zip(roles, devices, strict=True)]


def describe(plan: Plan) -> dict[str, int | str]:
    budget = plan.budget
    return {
        "device": str(plan.device),
        "dtype": str(plan.dtype).removeprefix("torch."),
        "memory_bytes": budget.memory_bytes,
        "weights_bytes": budget.weights_bytes,
        "reserve_bytes": budget.reserve_bytes,
        "pool_bytes": budget.pool_bytes,
        "embedding_pool_bytes": budget.embedding_pool_bytes,
        "kv_bytes_per_token": budget.layout.bytes_per_token,
        "kv_tokens": budget.kv_tokens,
        "max_model_len": plan.max_model_len,
        "max_requests": plan.shapes.max_requests,
    }


def memory_table(workers: Sequence[Placed]) -> Table:
    table = Table("", *(worker.role for worker in workers))
    columns = [describe(worker.plan) for worker in workers]
    for key in columns[0]:
        cells = (format_size(int(column[key])) if "bytes" in key else str(column[key]) for column in columns)
        table.add_row(key.replace("_bytes", "").replace("_", " "), *cells)
    return table
