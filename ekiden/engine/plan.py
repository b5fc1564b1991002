"""Every limit and size of one worker, worked out from the config and the flags alone."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch

from ekiden.cache.budget import TYPICAL_TOKENS, Budget, admission_cap, side_blocks_for
from ekiden.cache.layout import CacheKind, round_up
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.settings import DTYPES, MAX_RANKS, EngineSettings, format_size, parse_memory
from ekiden.engine.devices import choose_device, device_memory
from ekiden.engine.draft_plan import Models, locate_drafter, most_drafts, with_drafter
from ekiden.engine.shapes import StepShapes
from ekiden.models.drafters.registry import has_mtp
from ekiden.models.model import Model
from ekiden.models.registry import build_model, find_family
from ekiden.models.weights import SizedWeights
from ekiden.parallel.ranks import IndivisibleError, Ranks
from ekiden.scheduler.limits import DraftLimits, GroupLimits, SchedulerLimits

log = logging.getLogger(__name__)

# What a process takes beside its tensors: the CUDA context with its kernels and graphs, or Python with its libraries.
RUNTIME_BYTES = {"cuda": 1280 * 2**20, "cpu": 448 * 2**20}
_NCCL_BYTES = 2**30
_GRAMMAR_BYTES_PER_1024_TOKENS = 3 * 2**19  # The tokenizer that llguidance needs, in host memory.
_DEFAULT_REQUESTS = {"cuda": 512, "cpu": 64}
_DEFAULT_STEP_TOKENS = {"cuda": 2048, "cpu": 512}
_DEFAULT_GPU_PREFILL_TOKENS = 4096
CPU_CACHE_BYTES = 2**30
USABLE_SHARE_OF_GPU = 0.98
# Beside a decode worker, prefill keeps little more than the prompts in flight.
_PREFILL_SHARE = 1 / 7


@dataclass(frozen=True)
class DevicePlan:
    """What the plans of all roles have."""

    device: torch.device
    dtype: torch.dtype
    budget: Budget

    @property
    def bytes_without_weights(self) -> int:
        return self.budget.reserve_bytes + self.budget.pool_bytes


@dataclass(frozen=True)
class Plan(DevicePlan):
    shapes: StepShapes
    prefix_cache: bool
    ranks: Ranks = Ranks()  # noqa: RUF009 (The first's place. The budget is each rank's.)
    draft: str = "none"  # As --draft, but never auto.
    draft_bytes: int = 0  # The drafter's share of the reserve,
    draft_weights_bytes: int = 0  # and how much of that its weights are.
    draft_has_windows: bool = False

    @property
    def tp(self) -> int:
        return self.ranks.size

    @property
    def shards(self) -> int:
        """How many ranks have a KV cache of their own."""
        return self.tp if self.budget.layout.by_request else 1

    @property
    def fp8_cache(self) -> bool:
        return any(spec.item_bytes == 1 for spec in self.budget.layout.specs)

    @property
    def max_model_len(self) -> int:
        return self.shapes.max_length if self.budget.holds(self.shapes.max_length) else self.budget.kv_tokens

    @property
    def scheduler_limits(self) -> SchedulerLimits:
        layout, shapes = self.budget.layout, self.shapes
        sizes = zip_longest(layout.groups, self.budget.group_blocks, self.budget.host_blocks)
        first, *others = (
            GroupLimits(group.kind, blocks, group.window, on_host or 0) for group, blocks, on_host in sizes
        )
        groups = first._replace(shards=self.shards), *others
        overlap = first.kind is CacheKind.FULL and not (others or layout.by_request or self.draft_has_windows)
        drafts = DraftLimits(
            shapes.max_drafts, shapes.max_samples, shapes.always_drafts, self.draft == "ngram", overlap
        )
        return SchedulerLimits(
            groups, layout.page_tokens, shapes.max_requests, shapes.max_step_tokens, self.prefix_cache, drafts=drafts,
            whole_tokens=layout.whole_tokens,
        )  # fmt: skip


def plan_workers(
    checkpoint: Checkpoint, settings: EngineSettings, samplers: Sequence[bool], encoder_bytes: int = 0
) -> list[Plan]:
    """Plan the workers on one device. `samplers` says for each whether it samples, or only computes KV cache.

    `encoder_bytes` is the memory that encoders will use there.
    """
    if settings.draft != "auto":
        return _checked_plan(checkpoint, settings, samplers, encoder_bytes)
    plans = _checked_plan(checkpoint, replace(settings, draft="ngram"), samplers, encoder_bytes)
    if has_mtp(checkpoint):
        # The model's whole context is as good as asked for, if it fits without.
        is_whole = all(plan.max_model_len == plan.shapes.max_length for plan in plans)
        try:
            with_mtp = _checked_plan(checkpoint, replace(settings, draft="mtp"), samplers, encoder_bytes)
            if not is_whole or all(plan.max_model_len == plan.shapes.max_length for plan in with_mtp):
                return with_mtp
            problem = "the model's context would no longer fit"
        except StartupError as error:
            problem = str(error)
        log.warning("drafting by n-grams, and not by the MTP layer: %s", problem)
    return plans


def working_tp_sizes(checkpoint: Checkpoint, settings: EngineSettings) -> list[int]:
    """The TP sizes that divide the model, whether or not it then fits."""
    heads = find_family(checkpoint)[1].num_attention_heads
    sizes = (tp for tp in range(1, MAX_RANKS + 1) if settings.enable_expert_parallel or heads % tp == 0)
    return [tp for tp in sizes if _divides(checkpoint, replace(settings, tp=tp, tp_slices=None))]


def add_host_cache(plan: Plan, size: int) -> Plan:
    """Give a worker a host cache of this size, which its TP ranks divide."""
    if not size:
        return plan
    if not all((budget := plan.budget.with_host_cache(size // plan.tp)).host_blocks):
        raise StartupError(
            f"--host-cache gives a worker {format_size(size)}, which is too little for a block. Raise it"
        )
    return replace(plan, budget=budget)


def _checked_plan(
    checkpoint: Checkpoint, settings: EngineSettings, samplers: Sequence[bool], encoder_bytes: int
) -> list[Plan]:
    try:
        plans = _plan(checkpoint, settings, samplers, encoder_bytes)
    except IndivisibleError as error:
        raise StartupError(f"{error}. {_list_tp_sizes(checkpoint, settings)}") from None
    for plan in plans:
        if problem := _kv_cache_shortfall(plan, settings):
            raise StartupError(problem + _suggest_tp(checkpoint, settings, samplers, encoder_bytes))
    if plans[0].draft_weights_bytes:  # Only now, as it may download them.
        locate_drafter(
            build_model(checkpoint, SizedWeights(plans[0].dtype, plans[0].ranks)), checkpoint, settings.draft
        )
    return plans


def _divides(checkpoint: Checkpoint, settings: EngineSettings) -> bool:
    with suppress(StartupError):
        _sized_model(checkpoint, settings)
        return True
    return False


def _list_tp_sizes(checkpoint: Checkpoint, settings: EngineSettings) -> str:
    def working(settings: EngineSettings) -> list[int]:
        sizes = working_tp_sizes(checkpoint, settings)
        if not is_sliced:
            return sizes
        multiples = (slices for slices in sizes if slices % settings.tp == 0)
        return [slices for slices in multiples if _divides(checkpoint, replace(settings, tp_slices=slices))]

    is_sliced = (settings.tp_slices or 0) > settings.tp and _divides(checkpoint, replace(settings, tp_slices=None))
    sizes, whole = working(settings), working(replace(settings, enable_expert_parallel=True))
    more = ", ".join(str(tp) for tp in whole if tp not in sizes)
    what = f"--tp-slices is by default the greater role's size. At size {settings.tp}, these values"
    return (
        f"{what if is_sliced else 'These TP sizes'} work: {', '.join(map(str, sizes))}"
        + f"; with --enable-expert-parallel, also {more}" * bool(more)
    )


def _suggest_tp(checkpoint: Checkpoint, settings: EngineSettings, samplers: Sequence[bool], encoder_bytes: int) -> str:
    if choose_device(settings.device).type != "cuda":
        return ""
    for whole in sorted({settings.enable_expert_parallel, True}):
        own = replace(settings, enable_expert_parallel=whole, tp_slices=None)
        for tp in working_tp_sizes(checkpoint, own):
            with suppress(StartupError):
                plans = _plan(checkpoint, replace(own, tp=tp), samplers, encoder_bytes) if tp >= settings.tp else []
                if plans and not any(_kv_cache_shortfall(plan, settings) for plan in plans):
                    flag = ", with --enable-expert-parallel" * (whole != settings.enable_expert_parallel)
                    return f". The least --tp at which it fits is {tp}{flag}"
    return ""


def _sized_model(checkpoint: Checkpoint, settings: EngineSettings) -> Model:
    ranks = Ranks(0, settings.tp, None, settings.tp_slices or 0, settings.enable_expert_parallel)
    weights = SizedWeights(choose_dtype(checkpoint, settings, choose_device(settings.device)), ranks)
    return build_model(checkpoint, weights, fp8_cache=settings.kv_cache_dtype != "auto")


def _plan(checkpoint: Checkpoint, settings: EngineSettings, samplers: Sequence[bool], encoder_bytes: int) -> list[Plan]:
    device = choose_device(settings.device)
    model = _sized_model(checkpoint, settings)
    if model.most_keys and model.weights.dtype is torch.float16:
        raise StartupError("in float16, sparse attention's indexer could overflow unnoticed. Give --dtype bfloat16")
    models = with_drafter(model, checkpoint, settings.draft)
    plans = [_plan_without_cache(models, settings, device, samples) for samples in samplers]
    return [
        _balance_groups(replace(plan, budget=replace(plan.budget, memory_bytes=memory)), settings)
        for plan, memory in zip(plans, _divide_memory(plans, settings, encoder_bytes), strict=True)
    ]


def _balance_groups(plan: Plan, settings: EngineSettings) -> Plan:
    """Divide a hybrid model's cache memory between its groups, and cap its requests at what any SSM slots hold.

    What no request uses of a window's blocks or of slots serves the prefix cache, so it is of no use without one.
    """
    if not plan.budget.side_blocks:
        return plan
    shapes = plan.shapes
    # Unless a length is asked for, the longest sequence may have up to half of the cache.
    half = max(TYPICAL_TOKENS, plan.budget.kv_tokens // 2)
    longest = settings.max_model_len or min(shapes.max_length, half)
    budget = plan.budget.balanced(
        longest, plan.prefix_cache, None if plan.prefix_cache else shapes.max_requests, plan.shards
    )
    if budget.slots:
        # In a crowd a stream keeps one slot, though it begins with two.
        cap = budget.slots - plan.prefix_cache if shapes.samples else admission_cap(budget.slots, plan.prefix_cache)
        shapes = replace(shapes, max_requests=min(shapes.max_requests, cap))
    return replace(plan, budget=budget, shapes=shapes)


def choose_dtype(checkpoint: Checkpoint, settings: EngineSettings, device: torch.device) -> torch.dtype:
    configs = checkpoint.config, checkpoint.config.get("text_config") or {}
    stored = next(filter(None, (config.get(key) for config in configs for key in ("dtype", "torch_dtype"))), None)
    auto = stored if device.type == "cuda" and stored in DTYPES[1:] else "float32"
    return getattr(torch, auto if settings.dtype == "auto" else settings.dtype)


def _plan_without_cache(models: Models, settings: EngineSettings, device: torch.device, samples: bool) -> Plan:
    model, drafter = models
    longest = model.max_positions
    if (settings.max_model_len or 0) > longest:
        raise StartupError(f"--max-model-len is {settings.max_model_len}, but the model has only {longest} positions")
    prefills_on_gpu = device.type == "cuda" and not samples
    step_tokens = _DEFAULT_GPU_PREFILL_TOKENS if prefills_on_gpu else _DEFAULT_STEP_TOKENS[device.type]
    if (settings.max_step_tokens or math.inf) < (image := model.layout.whole_tokens):
        raise StartupError(f"--max-step-tokens must be at least {image}, as this model takes each image in one step")
    shapes = StepShapes(
        on_gpu=device.type == "cuda",
        max_length=settings.max_model_len or longest,
        max_requests=settings.max_requests or _DEFAULT_REQUESTS[device.type],
        max_step_tokens=settings.max_step_tokens or max(step_tokens, image),
        samples=samples,
        eager=settings.eager,
        max_drafts=most_drafts(settings) * samples,
        always_drafts=bool(settings.draft_tokens),
    )
    nccl = _NCCL_BYTES if shapes.on_gpu and settings.tp > 1 else 0
    grammars = model.vocab_size // 1024 * _GRAMMAR_BYTES_PER_1024_TOKENS if samples and not shapes.on_gpu else 0
    drafting = models.draft_bytes(shapes)
    reserve = round_up(RUNTIME_BYTES[device.type] + nccl + grammars + drafting + shapes.working_bytes(model), 2**20)
    layout = model.embedding_layout
    embeddings = layout.blocks_for(shapes.max_step_tokens) * layout.block_bytes if layout else 0
    weights = model.weights.nbytes
    side_blocks = side_blocks_for(model.layout, shapes.max_length, settings.prefix_cache)
    budget = Budget(models.layout, weights + reserve + embeddings, weights, reserve, embeddings, side_blocks)
    return Plan(
        device, model.weights.dtype, budget, shapes, settings.prefix_cache, model.weights.ranks, settings.draft,
        drafting, drafter.weights.nbytes if drafter else 0, bool(drafter and any(drafter.part_tokens)),
    )  # fmt: skip


def given_memory(memory: str | float, device: torch.device) -> int:
    """The bytes that `--memory` means."""
    size = parse_memory(memory)
    return size if isinstance(size, int) else int(size * device_memory(device).total)


def usable_memory(gpu: torch.device, settings: EngineSettings) -> int:
    """The bytes that all the workers on a GPU divide."""
    memory, share = device_memory(gpu), settings.gpu_memory_utilization
    return int(memory.total * share if share else memory.free * USABLE_SHARE_OF_GPU)


def _divide_memory(plans: Sequence[Plan], settings: EngineSettings, encoder_bytes: int) -> list[int]:
    """Each worker's memory, weights included. On a GPU, decode workers get most of the KV cache."""
    device = plans[0].device
    if settings.memory is not None:
        return [given_memory(settings.memory, device)] * len(plans)
    if device.type == "cpu":
        asked = settings.max_model_len or 0
        return [max(plan.budget.memory_bytes + CPU_CACHE_BYTES, plan.budget.memory_for(asked)) for plan in plans]

    fixed = sum(plan.budget.reserve_bytes + plan.budget.embedding_pool_bytes for plan in plans)
    kv_bytes = usable_memory(device, settings) - encoder_bytes - plans[0].budget.weights_bytes - fixed
    num_decode = sum(plan.shapes.samples for plan in plans)
    num_prefill, even_bytes = len(plans) - num_decode, kv_bytes // len(plans)
    prompt_bytes = plans[0].budget.memory_for(plans[0].shapes.max_length) - plans[0].budget.memory_bytes
    prefill_bytes = (
        min(even_bytes, max(prompt_bytes, int(kv_bytes * _PREFILL_SHARE / max(num_prefill, 1))))
        if num_decode
        else even_bytes
    )
    decode_bytes = (kv_bytes - num_prefill * prefill_bytes) // max(num_decode, 1)
    return [plan.budget.memory_bytes + (decode_bytes if plan.shapes.samples else prefill_bytes) for plan in plans]


def _kv_cache_shortfall(plan: Plan, settings: EngineSettings) -> str | None:
    """The error message if the KV cache cannot hold one sequence."""
    budget, tokens = plan.budget, settings.max_model_len or plan.budget.layout.page_tokens
    if not budget.holds(tokens):
        cache = budget.memory_for(tokens) - budget.weights_bytes - budget.reserve_bytes
        return (
            f"a worker has {format_size(budget.memory_bytes)} of memory and needs "
            f"{format_size(budget.memory_for(tokens))}: "
            f"{format_size(budget.weights_bytes)} of weights, a reserve of {format_size(budget.reserve_bytes)} and "
            f"{format_size(cache)} of cache for {tokens} tokens. "
            f"Raise {settings.memory_flag}, or lower --max-model-len, --max-requests or --max-step-tokens"
            + f". The drafter takes {format_size(plan.draft_bytes)} of the reserve"
            * bool(plan.draft_bytes)
        )
    return None
