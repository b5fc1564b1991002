"""Every limit and size of an encoder, worked out from the config and the flags alone."""

import os
from dataclasses import dataclass, replace

from ekiden.cache.budget import Budget
from ekiden.cache.layout import round_up
from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.picture_header import DECODING_BYTES
from ekiden.core.settings import EngineSettings, format_size
from ekiden.encoder_service.packing import default_budgets
from ekiden.engine.devices import choose_device
from ekiden.engine.plan import CPU_CACHE_BYTES, RUNTIME_BYTES, DevicePlan, choose_dtype, given_memory, usable_memory
from ekiden.engine.shapes import SLACK_BYTES
from ekiden.models.model import embedding_layout
from ekiden.models.registry import build_tower
from ekiden.models.vision.tower import Tower
from ekiden.models.weights import Weights

_MAX_DECODING_THREADS = {"cuda": 16, "cpu": 2}
# For all the pictures that are being decoded. On a CPU, a small one fits beside the largest.
_DECODING_BYTES = {"cuda": 4 * DECODING_BYTES, "cpu": DECODING_BYTES + 2**26}
_RESIZING_BYTES = 16  # For each pixel that results, as a small picture may be scaled up.
_BATCH_IMAGES = {"cuda": 32, "cpu": 8}
# On a shared GPU a batch takes about as long as a prefill step, for which decoding pauses too. Larger ones are faster.
# A CPU computes each image by itself, so a larger batch would only take memory.
_BATCH_PATCHES, _BATCH_PATCHES_ALONE = {"cuda": 8192, "cpu": 1024}, 32768
# Beside other workers on a GPU.
_SHARED_CACHE_BYTES = 2 * 2**30


@dataclass(frozen=True)
class EncoderPlan(DevicePlan):
    max_image_tokens: int
    max_batch_images: int
    graph_budgets: tuple[int, ...]
    eager: bool
    batch_tokens: int  # A larger image goes alone.
    max_video_tokens: int  # 0 if the model takes none.

    @property
    def max_videos(self) -> int:
        """Videos that may be decoded and not yet encoded. They take long, so they leave threads to pictures."""
        return max(1, self.decoding_threads // 4)

    @property
    def decoding_threads(self) -> int:
        return min(_MAX_DECODING_THREADS[self.device.type], max(2, len(os.sched_getaffinity(0))))

    @property
    def decoding_bytes(self) -> int:
        return _DECODING_BYTES[self.device.type]

    @property
    def max_prepared(self) -> int:
        """Images that may be decoded and not yet encoded: a batch that runs, and the next."""
        return 2 * self.max_batch_images


def plan_encoder(checkpoint: Checkpoint, settings: EngineSettings, neighbours: int = 0) -> EncoderPlan:
    """Plan an encoder that shares its device with `neighbours` other workers."""
    device = choose_device(settings.device)
    weights = Weights(choose_dtype(checkpoint, settings, device))
    tower = build_tower(checkpoint, weights, settings.max_image_tokens, settings.max_video_tokens)
    dtype, max_image_tokens = tower.weights.dtype, tower.resizer.max_tokens
    alone = device.type == "cuda" and not neighbours
    least, batch_tokens = tower.budget_range(_BATCH_PATCHES_ALONE if alone else _BATCH_PATCHES[device.type])
    largest_graph = min(max_image_tokens, tower.budget_range(_BATCH_PATCHES_ALONE)[1]) if device.type == "cuda" else 0
    plan = EncoderPlan(
        device,
        dtype,
        Budget(embedding_layout(tower.embedding_size, dtype), 0, tower.weights.nbytes, 0),
        max_image_tokens,
        settings.max_batch_images or _BATCH_IMAGES[device.type],
        tuple(sorted(set(settings.image_budgets))) or default_budgets(least, max(batch_tokens, largest_graph)),
        settings.eager or device.type == "cpu",
        max(settings.image_budgets, default=batch_tokens),
        tower.video_resizer.max_tokens if tower.video_resizer else 0,
    )
    most_tokens = max(max_image_tokens, plan.max_video_tokens)
    reserve = round_up(RUNTIME_BYTES[device.type] + _working_bytes(tower, plan), 2**20)
    budget = replace(plan.budget, reserve_bytes=reserve)
    min_memory, fixed = budget.memory_for(most_tokens), budget.weights_bytes + reserve
    if settings.memory is not None:
        memory = given_memory(settings.memory, device)
    elif alone:
        memory = usable_memory(device, settings)
    else:
        cache = _SHARED_CACHE_BYTES if device.type == "cuda" else CPU_CACHE_BYTES
        memory = max(fixed + cache, budget.memory_for(2 * most_tokens))
    if memory < min_memory:
        # No flag lowers the memory for the runtime or for decoding.
        least = (
            budget.weights_bytes
            + RUNTIME_BYTES[device.type]
            + SLACK_BYTES
            + plan.decoding_bytes * (device.type == "cpu")
        )
        raise StartupError(
            f"an encoder has {format_size(memory)} of memory and needs {format_size(min_memory)}: "
            f"{format_size(budget.weights_bytes)} of weights, a reserve of {format_size(reserve)} and "
            f"{format_size(min_memory - fixed)} of cache for an image or a video of {most_tokens} tokens. "
            f"Raise {settings.memory_flag}"
            + ", or lower --max-image-tokens, --max-video-tokens or --image-budgets"
            * (memory > least)
        )
    return replace(plan, budget=replace(budget, memory_bytes=memory))


def plan_local_encoder(checkpoint: Checkpoint, settings: EngineSettings) -> EncoderPlan:
    """Plan a tower that takes turns with an engine in one process. Its cache holds one image."""
    plan = plan_encoder(checkpoint, replace(settings, memory=None), neighbours=1)
    # A video's embedding is made outside the cache, in parts and then whole. The reserve covers an image's.
    beyond = 2 * max(0, plan.max_video_tokens - plan.max_image_tokens) * plan.budget.layout.bytes_per_token
    budget = replace(plan.budget, reserve_bytes=plan.budget.reserve_bytes + beyond)
    return replace(plan, budget=replace(budget, memory_bytes=budget.memory_for(plan.max_image_tokens)))


def _working_bytes(tower: Tower, plan: EncoderPlan) -> int:
    """An upper bound on all memory but the weights and the pool."""
    on_gpu, shape, max_budget = plan.device.type == "cuda", tower.shape, plan.graph_budgets[-1]
    item_bytes, pixels = plan.dtype.itemsize if on_gpu else 4, 3 * shape.size**2
    inner = len(tower.blocks[0].up.weight)
    # The CPU's kernels also keep each result beside its target, and copy attention's inputs.
    widths = 6 * tower.hidden_size + inner if on_gpu else 10 * tower.hidden_size + 2 * inner
    patch_bytes = (widths + tower.stem.weight.shape[1]) * item_bytes + (9 + tower.frames) * pixels + 1024
    token_bytes = shape.per_token * patch_bytes + 2 * tower.embedding_size * item_bytes
    # Graphs keep their memory and their buffers while a larger image runs eagerly.
    working = (max_budget + max(max_budget, plan.max_image_tokens)) * token_bytes + SLACK_BYTES
    if on_gpu:
        return working
    prepared = plan.max_prepared * plan.max_image_tokens * shape.per_token * (pixels + 48)
    prepared += plan.max_videos * plan.max_video_tokens * shape.per_token * (tower.frames * pixels + 48)
    prepared += plan.decoding_threads * plan.max_image_tokens * shape.token_pixels * _RESIZING_BYTES
    widened = max(layer.weight.numel() for _, merger in tower.mergers for layer in merger.layers) * 8
    return working - max_budget * token_bytes + prepared + widened + plan.decoding_bytes
