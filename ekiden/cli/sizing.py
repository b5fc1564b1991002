"""How many prefill and decode workers a load needs, and at which TP sizes, by estimate."""

import math
import re
from bisect import bisect_right
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.errors import StartupError
from ekiden.core.settings import EngineSettings, parse_memory
from ekiden.engine.plan import USABLE_SHARE_OF_GPU, Plan, plan_workers, working_tp_sizes
from ekiden.engine.roofline import CARDS, NETWORK_BYTES_PER_SECOND, Card, Roofline
from ekiden.models.registry import build_model
from ekiden.models.weights import SizedWeights

_MOST_BUSY = 0.8  # The rest is for bursts.
REQUEST_SECONDS = 0.010  # For the router, the messages and the step that draws the first token.
_MOST_WORKERS = 4096


class Load(NamedTuple):
    """Requests that arrive at random, and the targets for their mean latencies in seconds."""

    rate: float
    prompt_tokens: int
    output_tokens: int
    ttft: float
    itl: float


class Pool(NamedTuple):
    """The workers of one role, and the latency that they give: TTFT for prefill, and ITL for decode."""

    workers: int
    tp: int
    slices: int
    seconds: float

    @property
    def gpus(self) -> int:
        return self.workers * self.tp


def find_card(name: str) -> Card:
    """Look a card up by its short name, in any case, also within the name that nvidia-smi gives."""
    words = set(re.split(r"[\s_-]+", name.upper()))
    if not (found := [key for key in CARDS if set(key.upper().split("-")) <= words]):
        raise StartupError(f"--card is {name!r}, and must be one of {', '.join(CARDS)}")
    return CARDS[max(found, key=len)]


def on_card(settings: EngineSettings, card: Card) -> EngineSettings:
    """The settings of a worker that has such cards to itself."""
    size = parse_memory(settings.memory or settings.gpu_memory_utilization or USABLE_SHARE_OF_GPU)
    gibibytes = size / 2**30 if isinstance(size, int) else size * card.gibibytes
    if gibibytes > math.ceil(card.gibibytes):
        raise StartupError(f"--memory is {settings.memory}, and this card has {card.gibibytes:g} GiB")
    if settings.kv_cache_dtype != "auto" and not card.has_fp8:
        raise StartupError("--kv-cache-dtype fp8 needs compute capability 8.9 or more, which this card lacks")
    return replace(settings, device="cuda", memory=f"{gibibytes:.2f}GiB", gpu_memory_utilization=None)


def size_cluster(checkpoint: Checkpoint, settings: EngineSettings, card: Card, load: Load) -> tuple[Pool, Pool]:
    """Return the prefill and the decode workers that meet the targets with the fewest GPUs.

    A TP size or `--tp-slices` that the settings give is kept.
    """
    length = max(settings.max_model_len or 0, load.prompt_tokens + load.output_tokens)
    settings = replace(on_card(settings, card), max_model_len=length)
    prefills = [_prefill_pool(*one, load) for one in _candidates(checkpoint, settings, card, "prefill")]
    decodes = [_decode_pool(*one, load) for one in _candidates(checkpoint, settings, card, "decode")]
    for pools, target, flag in (prefills, load.ttft, "--ttft-ms"), (decodes, load.itl, "--itl-ms"):
        if (best := min(pools, key=lambda pool: pool.seconds)).seconds > target:
            raise StartupError(
                f"{flag} is {target * 1e3:g}, and the least on this card is about {best.seconds * 1e3:.1f}, with "
                f"--tp {best.tp}"
            )
    pairs = [
        (prefill, decode)
        for prefill, decode in product(prefills, decodes)
        if prefill.seconds <= load.ttft and decode.seconds <= load.itl
        if prefill.slices == decode.slices == (settings.tp_slices or max(prefill.tp, decode.tp))
    ]
    if not pairs:
        raise StartupError("the TP sizes that meet --ttft-ms and --itl-ms cannot pair. Raise one of them")
    prefill, decode = min(pairs, key=lambda pair: (pair[0].gpus + pair[1].gpus, pair[0].tp + pair[1].tp))
    if (workers := prefill.workers + decode.workers) > _MOST_WORKERS:
        raise StartupError(f"that load needs {workers} workers, and a plan has at most {_MOST_WORKERS}")
    return prefill, decode


def _candidates(checkpoint: Checkpoint, settings: EngineSettings, card: Card, role: str) -> list[tuple[Plan, Roofline]]:
    """A role's plan for each TP size and count of slices at which the model fits."""
    sizes, candidates, errors = working_tp_sizes(checkpoint, settings), [], []
    given = (settings.prefill_tp if role == "prefill" else settings.decode_tp) or (settings.tp > 1 and settings.tp)
    for tp in [given] if given else [tp for tp in sizes if (settings.tp_slices or tp) % tp == 0] or [1]:
        for slices in [settings.tp_slices] if settings.tp_slices else sorted({tp, *(n for n in sizes if n % tp == 0)}):
            try:
                own = replace(settings, tp=tp, tp_slices=slices)
                (plan,) = plan_workers(checkpoint, own, [role == "decode"])
            except StartupError as error:
                errors.append(error)
                break  # More slices would not help.
            model = build_model(checkpoint, SizedWeights(plan.dtype, plan.ranks), plan.fp8_cache)
            candidates.append((plan, Roofline(card, model)))
    if not candidates:
        raise errors[-1]
    return candidates


def _prefill_pool(plan: Plan, roofline: Roofline, load: Load) -> Pool:
    """A worker is a queue with a fixed time of service, in which the mean wait is busy / (1 - busy) / 2 of that."""
    service, layout = roofline.prefill_seconds(load.prompt_tokens, plan.shapes.max_step_tokens), plan.budget.layout
    cache = sum(layout.blocks_held(group, load.prompt_tokens) * group.block_bytes for group in layout.groups)
    least = REQUEST_SECONDS + service + cache / NETWORK_BYTES_PER_SECOND
    if (slack := load.ttft - least) <= 0:
        return Pool(0, plan.tp, plan.ranks.slices, least)
    workers = math.ceil(load.rate * service / min(_MOST_BUSY, 2 * slack / (2 * slack + service)))
    busy = load.rate * service / workers
    return Pool(workers, plan.tp, plan.ranks.slices, least + service * busy / (1 - busy) / 2)


def _decode_pool(plan: Plan, roofline: Roofline, load: Load) -> Pool:
    """A worker runs as many streams as its cache and the target allow."""

    def step(streams: int) -> float:
        return roofline.decode_seconds(streams, load.prompt_tokens + load.output_tokens / 2)

    def rate(streams: int) -> float:
        return streams / step(streams) / load.output_tokens

    layout, length = plan.budget.layout, load.prompt_tokens + load.output_tokens
    pools = zip(layout.groups, (plan.budget.blocks * plan.shards, *plan.budget.side_blocks), strict=True)
    counts = range(
        1, 1 + min(plan.shapes.max_requests, *(own // layout.blocks_held(one, length) for one, own in pools))
    )
    if not (most := bisect_right(counts, load.itl, key=step)):
        return Pool(0, plan.tp, plan.ranks.slices, step(1))
    workers = math.ceil(load.rate / rate(most) / _MOST_BUSY)
    return Pool(
        workers, plan.tp, plan.ranks.slices, step(min(most, 1 + bisect_right(counts, load.rate / workers, key=rate)))
    )
