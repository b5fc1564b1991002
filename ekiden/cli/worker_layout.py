"""Where `ekiden serve` puts its workers, and the memory that each gets."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple, cast

import torch
from rich.console import Console
from rich.table import Table

from ekiden.cache.layout import CacheKind
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.logs import logs_json
from ekiden.core.membership import Role
from ekiden.core.settings import EngineSettings, format_size
from ekiden.encoder_service.plan import EncoderPlan, plan_encoder
from ekiden.engine.devices import choose_device
from ekiden.engine.plan import Plan, add_host_cache, plan_workers

log = logging.getLogger(__name__)
_LAST_TORCH_INDEX = 127


class Placed(NamedTuple):
    role: Role
    plan: Plan | EncoderPlan
    gpus: range  # A planned cluster may have more than a torch.device can number.


def lay_out(
    checkpoint: Checkpoint, settings: EngineSettings, roles: Sequence[Role], any_number_of_gpus: bool = False
) -> list[Placed]:
    """Give each worker a device and a memory plan. A worker of several ranks takes the next GPUs too."""
    if settings.gpu_memory_utilization and choose_device(settings.device).type == "cpu":
        log.info("--gpu-memory-utilization has no effect on a CPU")
    on_device: dict[str, list[int]] = defaultdict(list)
    devices = _assign_devices(settings, roles, any_number_of_gpus)
    for index, device in enumerate(devices):
        on_device[device].append(index)

    @cache
    def plan_together(role: Role, samplers: tuple[bool, ...], encoder_bytes: int, device: str) -> list[Plan]:
        return plan_workers(checkpoint, replace(settings.for_role(role), device=device), samplers, encoder_bytes)

    plans: dict[int, Plan | EncoderPlan] = {}
    for device, indices in on_device.items():
        # With a size for --memory, no plan depends on which GPU it is for.
        like = "cuda" if any_number_of_gpus or int(device.partition(":")[2] or 0) > _LAST_TORCH_INDEX else device
        encoders = {
            index: plan_encoder(checkpoint, replace(settings, device=like), len(indices) - 1)
            for index in indices
            if roles[index] == "encoder"
        }
        plans |= encoders
        encoder_bytes = sum(plan.budget.memory_bytes for plan in encoders.values())
        others = (index for index in indices if index not in encoders)
        for _, (*alike,) in groupby(others, lambda index: settings.for_role(roles[index]).tp):
            samplers = tuple(roles[index] == "decode" for index in alike)
            own = plan_together(roles[alike[0]], samplers, encoder_bytes, like)
            plans |= zip(alike, own, strict=True)
    drafts = {roles[index]: plan.draft for index, plan in plans.items() if isinstance(plan, Plan)}
    if drafts == {"prefill": "mtp", "decode": "ngram"}:  # Prefill would fill a drafter's cache that nobody reads.
        return lay_out(checkpoint, replace(settings, draft="ngram"), roles, any_number_of_gpus)
    # Decode has whole conversations, and prefill can pull from it, so a second copy there would be wasted.
    owners = [index for index, role in enumerate(roles) if role == ("decode" if "decode" in roles else "prefill")]
    for index in owners:
        plans[index] = add_host_cache(cast(Plan, plans[index]), settings.host_cache_bytes // len(owners))
    return [Placed(role, plans[index], _gpus(plans[index], devices[index])) for index, role in enumerate(roles)]


def _assign_devices(settings: EngineSettings, roles: Sequence[Role], any_number: bool) -> list[str]:
    """Each worker's first device. Workers of one size take the GPUs round-robin, unless `--device` names one."""
    if choose_device(settings.device).type == "cpu":
        return [settings.device] * len(roles)
    sizes = [settings.for_role(role).tp for role in roles]
    engine_sizes = [size for size, role in zip(sizes, roles, strict=True) if role != "encoder"]
    gpus, is_named = 0 if any_number else torch.cuda.device_count(), ":" in settings.device
    if len(set(engine_sizes)) <= 1 and (gpus or is_named):
        tp = max(sizes)
        groups = 0 if is_named else gpus // tp
        return [f"cuda:{index % groups * tp}" if groups else settings.device for index in range(len(roles))]
    if is_named or 0 < gpus < sum(engine_sizes):
        raise StartupError(
            f"workers of different TP sizes cannot share GPUs, so these need {sum(engine_sizes)}, and "
            + ("--device names one" if is_named else f"PyTorch sees {gpus}")
        )
    firsts = list(accumulate(sizes, initial=0))  # An encoder that finds no GPU left joins a worker.
    return [
        f"cuda:{firsts[index % len(engine_sizes)] if 0 < gpus <= first else first}"
        for index, first in enumerate(firsts[:-1])
    ]


def _gpus(plan: Plan | EncoderPlan, device: str) -> range:
    if plan.device.type != "cuda":
        return range(0)
    first = int(device.partition(":")[2] or plan.device.index)
    return range(first, first + (plan.tp if isinstance(plan, Plan) else 1))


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
        "tp_slices": plan.ranks.slices,
        "draft": plan.draft,
        "draft_bytes": plan.draft_bytes,
        "kv_bytes_per_token": budget.layout.bytes_per_token,
        "kv_tokens": budget.kv_tokens * plan.shards,
        "max_model_len": plan.max_model_len,
        "max_requests": plan.shapes.max_requests,
    }


def memory_table(workers: Sequence[Placed]) -> Table:
    """Neighbours that differ only in their GPUs share a column."""
    table, columns = Table(""), []
    for (role, figures), alike in groupby(
        workers, lambda one: (one.role, describe(one.plan) | {"device": one.plan.device.type})
    ):
        runs = [worker.gpus for worker in alike]
        table.add_column(f"{len(runs)} {role}" if len(runs) > 1 else role)
        listed = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs if run]
        listed[3:-1] = ["..."] * (len(listed) > 4)
        columns.append(({"gpus": ", ".join(listed)} if listed else {}) | figures)
    if total := len({gpu for worker in workers for gpu in worker.gpus}):
        table.caption = f"{total} GPU{'s' * (total > 1)} in all"
    for key in dict.fromkeys(key for column in columns for key in column):
        show = format_size if "bytes" in key else str
        cells = (show(cast(Any, column[key])) if key in column else "" for column in columns)
        table.add_row(key.replace("draft_bytes", "reserve for drafts").replace("_bytes", "").replace("_", " "), *cells)
    return table


def log_memory(workers: Sequence[Placed]) -> None:
    if logs_json():
        log.info("planned the memory", extra={"memory": [{"role": one.role, **describe(one.plan)} for one in workers]})
    elif log.isEnabledFor(logging.INFO):
        Console(stderr=True).print(memory_table(workers))
