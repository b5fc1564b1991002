"""Where `ekiden serve` puts its workers, and the memory that each gets."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import torch
from rich.console import Console
from rich.table import Table

from ekiden.cache.layout import CacheKind
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.logs import logs_json
from ekiden.core.membership import Role
from ekiden.core.settings import EngineSettings, format_size
from ekiden.encoder_service.plan import EncoderPlan, plan_encoder
from ekiden.engine.devices import choose_device
from ekiden.engine.plan import Plan, add_host_cache, plan_workers

log = logging.getLogger(__name__)


class Placed(NamedTuple):
    role: Role
    plan: Plan | EncoderPlan


def lay_out(checkpoint: Checkpoint, settings: EngineSettings, roles: Sequence[Role]) -> list[Placed]:
    """Give each worker a device and a memory plan.

    Workers take the visible GPUs round-robin, unless `--device` names one. With `--tp`, each takes consecutive ones.
    """
    if settings.gpu_memory_utilization and choose_device(settings.device).type == "cpu":
        log.info("--gpu-memory-utilization has no effect on a CPU")
    any_gpu = choose_device(settings.device).type == "cuda" and ":" not in settings.device
    gpu_groups = torch.cuda.device_count() // settings.tp if any_gpu else 0
    devices = [
        f"cuda:{index % gpu_groups * settings.tp}" if gpu_groups else settings.device for index in range(len(roles))
    ]
    plans: dict[int, Plan | EncoderPlan] = {}
    for device in dict.fromkeys(devices):
        on_device = replace(settings, device=device)
        indices = [index for index, assigned in enumerate(devices) if assigned == device]
        encoders = {
            index: plan_encoder(checkpoint, on_device, len(indices) - 1)
            for index in indices
            if roles[index] == "encoder"
        }
        plans |= encoders
        if others := [index for index in indices if index not in encoders]:
            encoder_bytes = sum(plan.budget.memory_bytes for plan in encoders.values())
            samplers = [roles[index] == "decode" for index in others]
            plans |= zip(others, plan_workers(checkpoint, on_device, samplers, encoder_bytes), strict=True)
    # Decode has whole conversations, and prefill can pull from it, so a second copy there would be wasted.
    owners = [index for index, role in enumerate(roles) if role == ("decode" if "decode" in roles else "prefill")]
    for index in owners:
        plans[index] = add_host_cache(cast(Plan, plans[index]), settings.host_cache_bytes // len(owners))
    return [Placed(role, plans[index]) for index, role in enumerate(roles)]


def describe(plan: Plan | EncoderPlan) -> dict[str, int | str]:
    """Return a plan's figures, as `ekiden plan --json` prints them."""
    budget = plan.budget
    common: dict[str, int | str] = {
        "device": str(plan.device),
        "dtype": str(plan.dtype).removeprefix("torch."),
        "memory_bytes": budget.memory_bytes,
        "weights_bytes": budget.weights_bytes,
        "reserve_bytes": budget.reserve_bytes,
        "pool_bytes": budget.pool_bytes,
        "host_cache_bytes": 0 if isinstance(plan, EncoderPlan) else budget.host_cache_bytes * plan.tp,
    }
    if isinstance(plan, EncoderPlan):
        return common | {
            "embedding_pool_bytes": budget.pool_bytes,
            "kv_bytes_per_token": 0,
            "kv_tokens": 0,
            "max_model_len": budget.kv_tokens,
            "max_requests": plan.max_batch_images,
            "max_image_tokens": plan.max_image_tokens,
        }
    for group, blocks in zip(budget.layout.groups[1:], budget.side_blocks, strict=True):
        count = "state_slots" if group.kind is CacheKind.STATE else "window_blocks"
        common |= {f"{group.kind}_pool_bytes": (blocks + 1) * group.block_bytes, count: blocks}
    return common | {
        "embedding_pool_bytes": budget.embedding_pool_bytes,
        "tp": plan.tp,
        "draft": plan.draft,
        "draft_bytes": plan.draft_bytes,
        "kv_bytes_per_token": budget.layout.bytes_per_token,
        "kv_tokens": budget.kv_tokens,
        "max_model_len": plan.max_model_len,
        "max_requests": plan.shapes.max_requests,
    }


def memory_table(workers: Sequence[Placed]) -> Table:
    table = Table("", *(worker.role for worker in workers))
    columns = [describe(worker.plan) for worker in workers]
    for key in dict.fromkeys(key for column in columns for key in column):
        show = format_size if "bytes" in key else str
        cells = (show(cast(Any, column[key])) if key in column else "" for column in columns)
        table.add_row(key.replace("draft_bytes", "reserve for drafts").replace("_bytes", "").replace("_", " "), *cells)
    return table


def log_memory(workers: Sequence[Placed]) -> None:
    if logs_json():
        log.info("planned the memory", extra={"memory": [{"role": role, **describe(plan)} for role, plan in workers]})
    elif log.isEnabledFor(logging.INFO):
        Console(stderr=True).print(memory_table(workers))
