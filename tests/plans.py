from dataclasses import replace

from ekiden.core.checkpoint import Checkpoint
from ekiden.core.settings import EngineSettings
from ekiden.encoder_service.plan import plan_encoder
from ekiden.engine.plan import plan_workers


def plan_for(model, samples=True, **settings):
    return plan_workers(Checkpoint(str(model)), EngineSettings(**settings), [samples])[0]


def encoder_plan_for(checkpoint, device):
    """With a small pool. The default one takes a second to fill with zeros."""
    plan = plan_encoder(checkpoint, EngineSettings(device), neighbours=1)
    memory = plan.budget.memory_for(max(1024, plan.max_image_tokens, plan.max_video_tokens))
    return replace(plan, budget=replace(plan.budget, memory_bytes=memory))


def memory_for(model, blocks, samples=True, **settings):
    """The `--memory` that gives a worker exactly this many blocks. A hybrid model gives some to its other groups."""
    budget = plan_for(model, samples, **settings | {"memory": "64GiB"}).budget
    budget = replace(budget, side_blocks=[min(count, 8) for count in budget.side_blocks])
    return budget.memory_for(0) + blocks * budget.layout.block_bytes
