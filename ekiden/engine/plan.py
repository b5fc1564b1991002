"""Every limit and size of one worker, worked out from the config and the flags alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ekiden.cache.budget import Budget
from ekiden.cache.layout import round_up
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.settings import DTYPES, EngineSettings, format_size, parse_memory
from ekiden.engine.devices import choose_device, device_memory
from ekiden.engine.shapes import StepShapes
from ekiden.models.model import Model
from ekiden.models.registry import build_model
from ekiden.models.weights import Weights

# What a process takes beside its tensors: the CUDA context with its kernels and graphs, or Python with its libraries.
RUNTIME_BYTES = {"cuda": 1280 * 2**20, "cpu": 448 * 2**20}
_DEFAULT_REQUESTS = {"cuda": 512, "cpu": 64}
_DEFAULT_STEP_TOKENS = {"cuda": 2048, "cpu": 512}
# Where prefill and decode take turns on a GPU, every stream pauses for a whole prefill step.
_STEP_TOKENS_IN_TURNS = 1024
_CPU_CACHE_BYTES = 2**30
_USABLE_SHARE_OF_GPU = 0.98
# Beside a decode worker, prefill keeps little more than the prompts in flight.
_PREFILL_SHARE = 1 / 7


@dataclass(frozen=True)
class Plan:
    device: torch.device
    dtype: torch.dtype
    shapes: StepShapes
    prefix_cache: bool
    budget: Budget

    @property
    def max_model_len(self) -> int:
        return min(self.shapes.max_length, self.budget.kv_tokens)

    @property
    def own_bytes(self) -> int:
        """What the worker takes beside the weights."""
        return self.budget.reserve_bytes + self.budget.pool_bytes


def plan_workers(checkpoint: Checkpoint, settings: EngineSettings, samplers: Sequence[bool]) -> list[Plan]:
    """Plans for workers on one device. `samplers` says for each whether it samples tokens, or only makes cache."""
    device = choose_device(settings.device)
    model = build_model(checkpoint, Weights(_choose_dtype(checkpoint, settings, device)))
    if device.type == "cuda" and len(set(samplers)) > 1 and not settings.max_step_tokens:
        settings = replace(settings, max_step_tokens=_STEP_TOKENS_IN_TURNS)
    plans = [_plan_without_cache(model, settings, device, samples) for samples in samplers]
    plans = [
        replace(plan, budget=replace(plan.budget, memory_bytes=memory))
        for plan, memory in zip(plans, _share_memory(plans, settings), strict=True)
    ]
    for plan in plans:
        _check_cache(plan.budget, settings)
    return plans


def check_free(plans: Sequence[Plan], weights_held: bool = False, runtime_held: bool = False) -> None:
    """Refuse plans for one device that its free memory does not hold."""
    device, weights = plans[0].device, plans[0].budget.weights_bytes
    copies = 0 if weights_held else 1 if device.type == "cuda" else len(plans)
    needed = sum(plan.own_bytes for plan in plans) + copies * weights - runtime_held * RUNTIME_BYTES[device.type]
    if needed > (free := device_memory(device).free):
        raise StartupError(
            f"{format_size(needed)} of memory is needed on {device}, and {format_size(free)} is free. "
            f"Lower --memory, which gives a worker {format_size(max(plan.budget.memory_bytes for plan in plans))}, "
            "or start fewer workers"
        )


def check_reserve(plan: Plan, used: int) -> None:
    """`used` is what the largest step took. On a CPU that includes what the libraries took for themselves."""
    allowed = plan.budget.reserve_bytes - (RUNTIME_BYTES["cuda"] if plan.shapes.on_gpu else 0)
    if used > allowed:
        raise StartupError(
            f"the largest step took {format_size(used)}, and the reserve allows {format_size(allowed)}. "
            "Lower --max-step-tokens or --max-requests"
        )


def _choose_dtype(checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> torch.dtype:
    stored = checkpoint.config.get("dtype") or checkpoint.config.get("torch_dtype")
    auto = stored if device.type == "cuda" and stored in DTYPES[1:] else "float32"
    return getattr(torch, auto if settings.dtype == "auto" else settings.dtype)


def _plan_without_cache(model: Model, settings: EngineSettings, device: torch.device, samples: bool) -> Plan:
    longest = model.rotary.max_positions
    if (settings.max_model_len or 0) > longest:
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the model has only {longest} positions")
    shapes = StepShapes(
        on_gpu=device.type == "cuda",
        max_length=settings.max_model_len or longest,
        max_requests=settings.max_requests or _DEFAULT_REQUESTS[device.type],
        max_step_tokens=settings.max_step_tokens or _DEFAULT_STEP_TOKENS[device.type],
        samples=samples,
        eager=settings.eager,
    )
    reserve = round_up(RUNTIME_BYTES[device.type] + shapes.working_bytes(model), 2**20)
    budget = Budget(model.layout, model.weights.nbytes + reserve, model.weights.nbytes, reserve)
    return Plan(device, model.weights.dtype, shapes, settings.prefix_cache, budget)


def _share_memory(plans: Sequence[Plan], settings: EngineSettings) -> list[int]:
    device = plans[0].device
    if settings.memory is not None:
        memory = parse_memory(settings.memory)
        return [memory if isinstance(memory, int) else int(memory * device_memory(device).total)] * len(plans)
    if device.type == "cpu":
        asked = settings.max_model_len or 0
        return [max(plan.budget.memory_bytes + _CPU_CACHE_BYTES, plan.budget.memory_for(asked)) for plan in plans]

    usable = int(device_memory(device).free * _USABLE_SHARE_OF_GPU)
    cache = usable - plans[0].budget.weights_bytes - sum(plan.budget.reserve_bytes for plan in plans)
    samplers = sum(plan.shapes.samples for plan in plans)
    others, even = len(plans) - samplers, cache // len(plans)
    one_prompt = plans[0].budget.memory_for(plans[0].shapes.max_length) - plans[0].budget.memory_bytes
    small = min(even, max(one_prompt, int(cache * _PREFILL_SHARE / max(others, 1)))) if samplers else even
    large = (cache - others * small) // max(samplers, 1)
    return [plan.budget.memory_bytes + (large if plan.shapes.samples else small) for plan in plans]


def _check_cache(budget: Budget, settings: EngineSettings) -> None:
    tokens = settings.max_model_len or budget.layout.page_tokens
    if budget.kv_tokens < tokens:
        cache = budget.memory_for(tokens) - budget.weights_bytes - budget.reserve_bytes
        raise StartupError(
            f"a worker has {format_size(budget.memory_bytes)} of memory and needs "
            f"{format_size(budget.memory_for(tokens))}: "
            f"{format_size(budget.weights_bytes)} of weights, a reserve of {format_size(budget.reserve_bytes)} and "
            f"{format_size(cache)} of cache for {tokens} tokens. "
            "Raise --memory, or lower --max-model-len, --max-requests or --max-step-tokens"
        )
